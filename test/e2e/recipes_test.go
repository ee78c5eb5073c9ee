package e2e

import (
	"fmt"
	"net/http"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/llmtest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

const (
	mainSite = "Host: example.com"
	outsider = "X-Forwarded-For: 203.0.113.7"
	pageSize = 100_000 // of index.php
)

// admits sends a request to the main site until it is refused, and checks how often it passed.
func admits(t *testing.T, n *node, want int, request string, headers ...string) {
	t.Helper()
	n.Expect(strings.Repeat("200 ", want)+"429", request, append([]string{mainSite}, headers...)...)
}

func guessPasswords(t *testing.T, n *node, paths ...string) {
	t.Helper()
	n.Expect("200 200 200 200 200 200", "POST /login", mainSite, rightPassword)
	statuses := testcaddy.Flood(60, 60, func(i int) response { return n.Do("POST "+paths[i%len(paths)], mainSite, wrongPassword) })
	testenv.Equal(t, "guesses", fmt.Sprint(statuses), "map[401:5 429:55]")
	n.Expect("429", "POST /login", mainSite, rightPassword)
	n.Expect("200", "/", mainSite)
}

func byUser(t *testing.T, start func() *node) {
	n := start()
	for _, header := range []string{wrongPassword, "Remote-User: alice"} {
		testenv.Equal(t, "the page stays protected", n.Expect("401", "/", mainSite, header).Body, "")
	}
	admits(t, n, 30, "/", rightPassword)
	admits(t, n, 0, "/", rightPassword, outsider, "Remote-User: bob")
}

// recipes are the checks for the manual's recipes, by heading.
var recipes = map[string]func(t *testing.T, start func() *node){
	"Behind a CDN or proxy": func(t *testing.T, start func() *node) {
		n := start()
		admits(t, n, 100, "/", outsider)
		admits(t, n, 0, "/", "X-Forwarded-For: 198.51.100.1, 203.0.113.7")
		n.Expect("200", "/", mainSite, "X-Forwarded-For: 203.0.113.8")
	},
	"Exempting the LAN": func(t *testing.T, start func() *node) {
		n := start()
		admits(t, n, 100, "/", outsider)
		n.Expect(strings.Repeat("200 ", 101)+"200", "/", mainSite, "X-Forwarded-For: 192.168.1.5")
	},
	"One snippet over many sites": func(t *testing.T, start func() *node) {
		n := start()
		admits(t, n, 100, "/")
		n.Expect(strings.Repeat("200 ", 50)+"429", "/", "Host: api.example.com")
	},
	"An LLM gateway": func(t *testing.T, start func() *node) {
		n := start()
		call := func(key, body string) int {
			return n.Post("/v1/chat/completions", body, mainSite, "Authorization: Bearer "+key).Status
		}
		testenv.Equal(t, "unknown keys", fmt.Sprint(call("invented", `{"model":"a"}`), n.Do("/v1/models", mainSite).Status), "400 400")
		statuses := testcaddy.Flood(70, 20, func(int) response { return response{Status: call("k-7f3a", `{"model":"a","stream":true}`)} })
		testenv.Equal(t, "calls to one model", fmt.Sprint(statuses), "map[200:60 429:10]")
		testenv.Equal(t, "another model", call("k-7f3a", `{"model":"b"}`), 200)
		testenv.Eventually(t, "the bill is whole", func() bool {
			return strings.Contains(n.Do("/v1/usage", mainSite, "Authorization: Bearer k-7f3a").Body, fmt.Sprintf(`"used":%d,`, 61*llmtest.Total)) &&
				len(n.Logged(`"tokens":165,"model":"a","customer":"acme"`)) == 60
		})
		testenv.Equal(t, "a small budget", fmt.Sprint(call("k-c04d", `{"model":"a"}`), call("k-c04d", `{"model":"b","max_tokens":1900}`)), "200 429")
	},
	"Download quotas": func(t *testing.T, start func() *node) {
		n := start()
		testenv.Equal(t, "the limit", n.Expect("200", "/index.php", mainSite).Field("X-RateLimit-Limit"), "8")
		n.Expect("200", "HEAD /index.php", mainSite)
		n.Expect("206", "/index.php", mainSite, "Range: bytes=0-999")
		awaitUsed(t, n, "download", pageSize+1000)
	},
	"Logins limited by account": func(t *testing.T, start func() *node) {
		n := start()
		statuses := testcaddy.Flood(30, 4, func(i int) response {
			body := []string{"email=ann%40x.test", `{"email":"Ann@X.test"}`}[i%2]
			return n.Post("/login", body, mainSite, wrongPassword, fmt.Sprint("X-Forwarded-For: 203.0.113.", i))
		})
		testenv.Equal(t, "guesses from many addresses", fmt.Sprint(statuses), "map[401:20 429:10]")
		testenv.Equal(t, "another account", n.Post("/login", "email=bob%40x.test", mainSite, rightPassword).Status, 200)
	},
	"By API key": func(t *testing.T, start func() *node) {
		n := start()
		admits(t, n, 60, "/", "X-Api-Key: real")
		invented := testcaddy.Flood(300, 4, func(i int) response { return n.Do("/", mainSite, fmt.Sprint("X-Api-Key: ", i)) })
		testenv.Equal(t, "invented keys", fmt.Sprint(invented), "map[200:240 429:60]")
	},
	"By tenant across nodes": func(t *testing.T, start func() *node) {
		f, token := fleet{a: start(), b: start()}, bearer(hs256(t, jwt.MapClaims{"tenant": "one"}))
		statuses := testcaddy.Flood(250, 1, func(i int) response { return f.node(i).Do("/", mainSite, token) })
		testenv.Equal(t, "statuses", fmt.Sprint(statuses), "map[200:200 429:50]")
		f.a.Expect("200", "/", mainSite, bearer(hs256(t, jwt.MapClaims{"tenant": "two"})))
	},
	"Plans with weighted endpoints": func(t *testing.T, start func() *node) {
		n := start()
		admits(t, n, 2, "/export", bearer(hs256(t, jwt.MapClaims{"sub": "alice", "plan": "free"})))
		admits(t, n, 198, "/export", bearer(hs256(t, jwt.MapClaims{"sub": "alice", "plan": "pro"})))
		admits(t, n, 4, "/search")
	},
	"A monthly plan in local time": func(t *testing.T, start func() *node) {
		n, zone := start(), time.FixedZone("", 9*3600)
		alice := bearer(hs256(t, jwt.MapClaims{"sub": "alice", "plan": "free", "zoneinfo": "Asia/Tokyo", "billing_day": 15}))
		admits(t, n, 100, "/", alice)
		usage := decode[map[string][]struct {
			Used       int
			ResetAfter time.Duration `json:"reset_after"`
		}](t, n.Expect("200", "/v1/usage", mainSite, alice).Body)["rules"][0]
		end := time.Now().Add(usage.ResetAfter * time.Second).Round(time.Minute).In(zone)
		testenv.Equal(t, "used, and the end in Tokyo", fmt.Sprint(usage.Used, end.Format(" 2 15:04")), "100 15 00:00")
		n.Expect(strings.Repeat("200 ", 149)+"200", "/", mainSite, bearer(hs256(t, jwt.MapClaims{"sub": "bob", "plan": "enterprise"})))
	},
	"A queue for a slow upstream": func(t *testing.T, start func() *node) {
		n := start()
		testenv.Equal(t, "admitted", testcaddy.Flood(200, 5, func(int) response { return n.Do("/", mainSite) })[200], 200)
		testenv.Equal(t, "it has a queue", len(n.Series(`caddy_ratelimit_requests_waiting{rule="upstream"}`)), 1)
	},
	"By user after basic_auth":   byUser,
	"By user after forward_auth": byUser,
	"Login protection":           func(t *testing.T, start func() *node) { guessPasswords(t, start(), "/login", "/login/", "/login.json") },
	"Login protection beside try_files": func(t *testing.T, start func() *node) {
		n := start()
		testenv.Equal(t, "the path is rewritten", n.Do("/page", mainSite).Body, "/index.php")
		guessPasswords(t, n, "/login", "//login", "/LOGIN", "/x/../login", "/login/", "/login.json", "/index.php/login")
	},
	"API keys mapped to plans": func(t *testing.T, start func() *node) {
		n := start()
		admits(t, n, 300, "/", "X-Api-Key: k-7f3a")
		admits(t, n, 0, "/", "X-Api-Key: k-91bc")
		admits(t, n, 60, "/", "X-Api-Key: k-c04d")
		admits(t, n, 10, "/", "X-Api-Key: invented")
		admits(t, n, 0, "/", "X-Api-Key: another")
	},
	"A site-wide ban after failed logins": func(t *testing.T, start func() *node) {
		n := start()
		n.Expect("200 200 200 200 200 200", "POST /login", mainSite, rightPassword)
		for range 5 {
			n.Expect("200 200 200 200 200 200", "/", mainSite)
			n.Expect("401", "POST /login/", mainSite, wrongPassword)
		}
		testenv.Eventually(t, "the whole site refuses", func() bool { return n.Do("/", mainSite).Status == http.StatusTooManyRequests })
		n.Expect("200", "/", mainSite, outsider)
	},
	"Banning scanners that make 404s": func(t *testing.T, start func() *node) {
		n := start()
		n.Expect(strings.Repeat("404 ", 18)+"404", "/missing", mainSite)
		n.Expect(strings.Repeat("200 ", 50)+"200", "/", mainSite)
		n.Expect("404", "/missing", mainSite)
		testenv.Eventually(t, "it is banned", func() bool { return inspect(t, n, "scanners", "127.0.0.1").BannedFor > 3000 })
		n.Expect("429", "/", mainSite)
		n.Expect("200", "/", mainSite, outsider)
	},
	"Crawlers by user agent or network": func(t *testing.T, start func() *node) {
		n := start()
		admits(t, n, 30, "/", "User-Agent: Mozilla/5.0 (compatible; GPTBot/1.2)")
		admits(t, n, 0, "/", "User-Agent: gptbot", outsider)
		n.Expect("200", "/", mainSite, "User-Agent: Amazonbot")
		spread := testcaddy.Flood(700, 4, func(i int) response { return n.Do("/", mainSite, fmt.Sprint("X-Forwarded-For: 198.51.100.", i%256)) })
		testenv.Equal(t, "one network", fmt.Sprint(spread), "map[200:600 429:100]")
	},
	"The rule in access logs": func(t *testing.T, start func() *node) {
		n := start()
		admits(t, n, 10, "/")
		testenv.Eventually(t, "all are logged", func() bool { return len(n.Logged(`"ratelimit_rule":"pages"`)) == 11 })
		contains(t, n.Logged(`"status":429`)[0], `"ratelimit_outcome":"rejected"`)
	},
	"A browser app with CORS": func(t *testing.T, start func() *node) {
		n := start()
		admits(t, n, 60, "/", "X-Api-Key: k")
		for status, key := range map[string]string{"429": "k", "200": "other"} {
			r := n.Expect(status, "/", mainSite, "X-Api-Key: "+key)
			testenv.Equal(t, "origin", r.Field("Access-Control-Allow-Origin"), "https://app.example.com")
			contains(t, r.Field("Access-Control-Expose-Headers"), "Retry-After")
		}
		testenv.Equal(t, "origin of a 400", n.Expect("400", "/", mainSite, "X-Api-Key: a", "X-Api-Key: b").Field("Access-Control-Allow-Origin"), "https://app.example.com")
		n.Expect(strings.Repeat("200 ", 61)+"200", "OPTIONS /", mainSite, "Origin: https://app.example.com", "Access-Control-Request-Method: GET")
	},
	"A custom 429 page": func(t *testing.T, start func() *node) {
		n := start()
		admits(t, n, 10, "/")
		r := n.Expect("429", "/", mainSite)
		contains(t, r.Body, "Try again in "+r.Field("Retry-After")+" seconds")
	},
	"Trying a limit first": func(t *testing.T, start func() *node) {
		n := start()
		admits(t, n, 100, "/")
		testenv.Equal(t, "would be refused", n.Metric(`requests_dry_run_total{rule="proposed"}`), 61)
	},
}

// recipeApp is both the application and the service behind forward_auth.
func recipeApp(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/v1/chat/completions" {
		llmtest.Upstream(w, r)
		return
	}
	w.Header().Set("Access-Control-Allow-Origin", "https://app.example.com")
	if _, password, _ := r.BasicAuth(); password != "right" && (r.Method == http.MethodPost || r.URL.Path == "/verify") {
		w.WriteHeader(http.StatusUnauthorized)
		return
	}
	if r.URL.Path == "/missing" {
		w.WriteHeader(http.StatusNotFound)
	}
	w.Header().Set("Remote-User", "alice")
	_, _ = fmt.Fprint(w, r.URL.Path)
}

// localize points a recipe at this machine, and stretches its windows so that none ends during the test.
func localize(t *testing.T, recipe string, n *node) string {
	app, port := upstream(t, recipeApp), n.Addr[strings.IndexByte(n.Addr, ':'):]
	recipe = regexp.MustCompile(`(?m)^(\S*example.com) \{`).ReplaceAllString(recipe, "http://${1}"+port+" {")
	recipe = strings.NewReplacer(" 1m", " 366d", " 1d", " 366d", "app:8080", app, "auth:9091", app,
		"192.0.2.0/24", "127.0.0.1", "/srv", filepath.Dir(testenv.WriteFile(t, "index.php", strings.Repeat("x", pageSize)))).Replace(recipe)
	global := "{\ndefault_bind 127.0.0.1\n"
	if !strings.Contains(recipe, "servers {") {
		global += "servers {\ntrusted_proxies static 127.0.0.1\n}\n"
	}
	if rest, hasGlobal := strings.CutPrefix(recipe, "{\n"); hasGlobal {
		return global + rest
	}
	return global + "}\n" + recipe
}

func TestRecipes(t *testing.T) {
	t.Parallel()
	sections := strings.Split(readDoc(t, "docs/recipes.md"), "\n## ")[1:]
	testenv.Equal(t, "recipes", len(sections), len(recipes))
	env := docEnv(redistest.Start(t).Addr)
	for _, section := range sections {
		heading, _, _ := strings.Cut(section, "\n")
		t.Run(heading, func(t *testing.T) {
			t.Parallel()
			testenv.Equal(t, "it has a check", recipes[heading] != nil, true)
			recipes[heading](t, func() *node {
				n := testcaddy.New(t)
				n.Run("Caddyfile", localize(t, codeBlocks(section, "caddyfile")[0], n), env...)
				return n
			})
		})
	}
}
