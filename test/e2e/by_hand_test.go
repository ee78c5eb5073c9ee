package e2e

import (
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/admin"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

const (
	secretKey  = "sk-live-0123456789abcdefghijklmnop"
	withSecret = "Authorization: Bearer " + secretKey
	abuser     = "Client-Ip: 203.0.113.7"

	twoRules = `
		ratelimit_engine /api 3 366d {
			name api
			key bearer
			ban 1h
		}
		ratelimit_engine /page 1000000 366d {
			name pages
		}`
)

// run runs a command that must succeed, and returns its output with single spaces.
func run(t *testing.T, n *node, args ...string) string {
	t.Helper()
	output, err := n.CLI(args...)
	testenv.Equal(t, output, err, nil)
	testenv.Equal(t, "the secret is shown", strings.Contains(output, secretKey), false)
	return regexp.MustCompile(` +`).ReplaceAllString(output, " ")
}

func soon(t *testing.T, n *node, status int, request string, headers ...string) {
	t.Helper()
	testenv.Within(t, 2*time.Second, fmt.Sprint(request, " gets ", status), func() bool { return n.Do(request, headers...).Status == status })
}

var anID = regexp.MustCompile(`id:[\w-]+`)

func TestBansAreListedAndLiftedFromAnyNode(t *testing.T) {
	onEachBackend(t, func(t *testing.T, start func(string) fleet) {
		f := start(twoRules)
		contains(t, run(t, f.b, "bans"), "Nobody is banned.")
		f.a.Expect("200 200 200 429", "/api", withSecret)
		contains(t, run(t, f.a, "ban", "203.0.113.0/24", "1d"), "* 203.0.113.0/24 - ", " hand")
		soon(t, f.b, 429, "/page", abuser)
		f.b.Expect("429", "/api", abuser, "Authorization: Bearer fresh")

		listed := run(t, f.b, "bans")
		contains(t, listed, "api sk-l***mnop id:", " rule", "* 203.0.113.0/24")
		id := anID.FindString(listed)
		contains(t, run(t, f.a, "top"), "sk-l***mnop "+id+" 3 ████████████████ 1 █")
		contains(t, run(t, f.b, "inspect", "api", id), " 3 3 0 ")
		contains(t, run(t, f.b, "unban", id), "Lifted:")
		f.a.Expect("200", "/api", withSecret)

		contains(t, run(t, f.b, "unban", "203.0.113.7"), "no such ban", "still under the ban of 203.0.113.0/24")
		contains(t, run(t, f.b, "unban", "203.0.113.0/24"), "Lifted:")
		soon(t, f.a, 200, "/page", abuser)
		testenv.Equal(t, "bans", len(decode[admin.Listing](t, run(t, f.a, "bans", "--json")).Bans), 0)
		testenv.Equal(t, "lines", len(f.a.Logged("ban started")), 2)
		testenv.Equal(t, "lines with the secret", len(f.a.Logged(secretKey)), 0)
	})
}

func TestKeysAreBannedAndOverriddenOnAllNodes(t *testing.T) {
	onEachBackend(t, func(t *testing.T, start func(string) fleet) {
		f := start(twoRules)
		id := anID.FindString(run(t, f.a, "ban", secretKey, "1h", "--rule", "api"))
		testenv.Within(t, 2*time.Second, "the ban arrives", func() bool { return f.b.Metric(`by_hand{kind="ban"}`) == 1 })
		f.b.Expect("429", "/api", withSecret)
		contains(t, run(t, f.b, "inspect", secretKey), "api bearer sk-l***mnop 3 0 0 ", "(by hand)")
		contains(t, run(t, f.b, "override", "api", id, "5", "1d"), "sk-l***mnop")
		run(t, f.b, "unban", secretKey)
		soon(t, f.a, 200, "/api", withSecret)
		contains(t, run(t, f.a, "overrides"), id+" 5 ")
		testenv.Equal(t, "the limit", f.a.Expect("200", "/api", withSecret).Field("X-RateLimit-Limit"), "5")
		contains(t, run(t, f.a, "inspect", "api", secretKey), "5 (override) 2 3")
		contains(t, run(t, f.a, "override", "api", secretKey, "--remove"), "Removed:")
		testenv.Equal(t, "the limit afterwards", f.a.Do("/api", withSecret).Field("X-RateLimit-Limit"), "3")
	})
}

func persisting(t *testing.T) (file, option string) {
	file = filepath.Join(t.TempDir(), "counters")
	return file, "backend memory {\npersist " + file + "\n}\n"
}

func TestChangesByHandOutliveARestartInMemory(t *testing.T) {
	t.Parallel()
	file, option := persisting(t)
	c := config{Global: "ratelimit_engine {\n" + option + "}", Site: twoRules}
	n := testcaddy.Start(t, c)
	n.Expect("200 200 200 429", "/api", withSecret)
	run(t, n, "ban", "203.0.113.7", "1d")
	before := decode[admin.Listing](t, run(t, n, "bans", "--json")).Bans
	n.Kill()

	n = testcaddy.Start(t, c)
	n.Expect("429", "/page", abuser)
	run(t, n, "override", "pages", "198.51.100.1", "1", "1d")
	n.Stop()

	n = testcaddy.Start(t, c)
	n.Expect("200 429", "/page", "Client-Ip: 198.51.100.1")
	after := decode[admin.Listing](t, run(t, n, "bans", "--json")).Bans
	testenv.Equal(t, "bans", fmt.Sprint(len(before), len(after)), "2 2")
	for i := range after {
		after[i].Left = before[i].Left
		testenv.Equal(t, "a ban", after[i], before[i])
	}
	saved, err := os.ReadFile(file)
	testenv.Check(t, err)
	testenv.Equal(t, "the secret is saved", strings.Contains(string(saved), secretKey), false)
}

func TestChangesByHandOutliveRedis(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	_, option := persisting(t)
	plain := config{Global: testcaddy.Redis("url "+server.Addr, "timeout 1s"), Site: twoRules}
	keeps := config{Global: strings.Replace(plain.Global, "backend redis", option+"backend redis", 1), Site: twoRules}
	a := testcaddy.Start(t, keeps)
	run(t, a, "ban", secretKey, "1h")
	for _, key := range server.Keys("*manual*") {
		testenv.Equal(t, "the secret is stored", strings.Contains(fmt.Sprint(server.Do("get", key).Val()), secretKey), false)
	}

	server.Kill()
	a.Stop()
	a = testcaddy.Start(t, keeps)
	a.Expect("429", "/api", withSecret)
	contains(t, run(t, a, "ban", "203.0.113.7", "1h"), "Warning:", "stay on the node")
	a.Expect("429", "/page", abuser)

	server.Restart()
	server.Do("flushall")
	b := testcaddy.Start(t, plain)
	testenv.Eventually(t, "a new node has both bans", func() bool { return b.Metric(`by_hand{kind="ban"}`) == 2 })
	calls := server.Info("cmdstat_evalsha")
	b.Expect(strings.Repeat("429 ", 100)+"429", "/page", abuser)
	testenv.Equal(t, "the banned requests have made few calls, if any: "+calls, callsOf(server.Info("cmdstat_evalsha"))-callsOf(calls) < 50, true)
}

func callsOf(stats string) (calls int) {
	_, _ = fmt.Sscanf(stats, "calls=%d", &calls) // a command that has not run has no line
	return calls
}

func TestTheReleasedACLKeepsLimiting(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, "user limiter on >user-secret ~ratelimit:* +eval +evalsha +time +mget +set +hget +hset +hdel +pexpireat +unlink +select")
	c := config{Global: testcaddy.Redis("url "+server.Addr, "username limiter", "password user-secret"), Site: twoRules}
	a, b := testcaddy.Start(t, c), testcaddy.Start(t, c)
	a.Expect("200 200 200 429", "/api", withSecret)
	testenv.Equal(t, "the status", a.Admin(http.MethodPost, admin.BanPath, `{"key": "203.0.113.7", "duration": "1h"}`).Status, http.StatusOK)
	soon(t, b, 429, "/page", abuser)
	output, err := b.CLI("bans")
	contains(t, fmt.Sprint(output, err), "203.0.113.7", "NOPERM", "scan", "exit status 1")
	b.Expect("429", "/api", withSecret)
	testenv.Equal(t, "failures", a.Metric("evaluation_failures_total")+b.Metric("evaluation_failures_total"), 0)
}

func TestWhichKeysAreShown(t *testing.T) {
	t.Parallel()
	const sent, masked = "0123456789abcdef", "01***ef"
	shown := map[string]string{
		"key {query.k}": masked, "key {cookie.k}": masked, "key {path}": "/0***ef", "key {copied}": masked, "key {customer}": "acme",
		"key {host}": "127.0.0.1", "key header Key\nlog_key": sent, "key {query.escape}\nlog_key": `"\x1b[2J\tx"`,
		"key jwt sub\njwt {\nsecret `" + jwtSecret + "`\n}": sent, "key jwt sub\njwt {\nunverified\n}": masked,
	}
	directives := "map {query.k} {customer} {\n" + sent + " acme\n}\nmap {query.k} {copied} {\n~(.+) ${1}\n}\n"
	names := slices.Sorted(maps.Keys(shown))
	for i, options := range names {
		directives += fmt.Sprintf("ratelimit_engine {\nname r%d\n%s\n}\n", i, options)
	}
	n := site(t, directives)
	token, err := jwt.NewWithClaims(jwt.SigningMethodHS256, jwt.MapClaims{"sub": sent}).SignedString([]byte(jwtSecret))
	testenv.Check(t, err)
	n.Expect("200", "/"+sent+"?k="+sent+"&escape=%1b[2J%09x", "Cookie: k="+sent, "Key: "+sent, "Authorization: Bearer "+token)
	for i, rule := range decode[admin.Top](t, run(t, n, "top", "--json")).Rules {
		testenv.Equal(t, names[i], rule.Clients[0].Client, shown[names[i]])
	}
	testenv.Equal(t, "the table has an escape", strings.Contains(run(t, n, "top"), "\x1b"), false)
}

func TestInspectDoesNotCallACustomerBlocked(t *testing.T) {
	t.Parallel()
	n := site(t, "ratelimit_engine {\nname plan\nwindow 366d\nlimit {header.Plan} 0\n}")
	n.Expect("200 200", "/", "Plan: 5")
	contains(t, run(t, n, "inspect", "127.0.0.1"), "plan ip 127.0.0.1 0 (fallback) 2 ? ? ", "--limit")
	contains(t, run(t, n, "inspect", "127.0.0.1", "--limit", "5"), "127.0.0.1 5 2 3 - ")
	contains(t, run(t, n, "inspect", "127.0.0.1", "--limit", "unlimited"), "127.0.0.1 unlimited 2 - - ")
}

func TestMistakesByHand(t *testing.T) {
	t.Parallel()
	n := site(t, "ratelimit_engine {\nname api\nexempt 10.0.0.0/8\n}\nratelimit_engine {\nname dry\ndry_run\n}")
	for command, want := range map[string]string{
		"ban 203.0.113.7": "give a client and a duration", "ban 203.0.113.7 60": "has no unit", "ban 203.0.113.7 400d": "from 1ms to 366d",
		"ban 203.0.113.0/33 1h": "is not an address or a network", "ban 203.0.113.999 1h": "is not an address", "ban alice 1h": "fits no key source",
		"ban id:dAues25CfoIDfFyWLwWhT 1h": "cut short", "inspect " + secretKey + " api": `"sk-l***mnop"`, "ban 203.0.113.7 1h --rule apo": `no rule is named "apo"`,
		"ban 203.0.113.7 1h --rule dry": "is a dry run", "override api 203.0.113.7 many 1h": "is not a whole number", "top apo": `no rule is named "apo"`,
		"unban 203.0.113.7 --rule apo": `no rule is named "apo"`,
	} {
		output, err := n.CLI(strings.Fields(command)...)
		contains(t, fmt.Sprint(output, err), want, "exit status 1")
	}
	contains(t, run(t, n, "ban", "10.1.2.3", "1h"), `is exempt from rule "api"`)
	contains(t, run(t, n, "ban", "2001:DB8::7", "1h"), "2001:db8::/64")
	n.Expect("429", "/", "Client-Ip: 2001:db8::8")
}

func TestOneKeyOnSeveralBackends(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	n := testcaddy.Start(t, config{
		Global: testcaddy.Redis("url "+server.Addr, "timeout 1s"),
		Site:   twoRules + "\nratelimit_engine /local {\nname local\nbackend memory\nkey bearer\n}",
	})
	n.Expect("200 200 200 429", "/api", withSecret)
	id := anID.FindString(run(t, n, "top", "api"))
	run(t, n, "ban", secretKey, "1h")
	run(t, n, "unban", id)
	n.Expect("200", "/local", withSecret)
	contains(t, run(t, n, "ban", id, "1ms"), `another backend than that of rule "local"`)

	// A ban that the node remembers through an outage can be lifted, and one from the outage has the same id.
	n.Expect("200 200 200 429", "/api", withSecret)
	server.Kill()
	awaitHealth(t, n, 0)
	contains(t, run(t, n, "unban", id), "stays in its backend")
	n.Expect("200 200 200 429", "/api", withSecret)
	listed, _ := n.CLI("bans")
	contains(t, listed, id)
	contains(t, run(t, n, "unban", id), "Lifted:")
	n.Expect("200", "/api", withSecret)
}

func TestBansOfAnAddressAreFoundHoweverItIsNamed(t *testing.T) {
	t.Parallel()
	n := site(t, twoRules)
	run(t, n, "ban", "203.0.113.7", "1h")
	n.Expect("429", "/page", abuser)
	contains(t, run(t, n, "inspect", "pages", anID.FindString(run(t, n, "top"))), "(by hand)")
	contains(t, run(t, n, "ban", "2001:db8::5/128", "1h"), "2001:db8::5/128")
	contains(t, run(t, n, "inspect", "pages", "2001:db8::5"), "(by hand)")
	contains(t, run(t, n, "unban", "2001:db8::5"), "still under the ban of 2001:db8::5/128")
}
