package e2e

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

const closedLimit = "ratelimit_engine 2 366d {\nname api\non_failure closed\n}"

func awaitHealth(t *testing.T, n *node, up int) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint("backend_up is ", up), func() bool { return n.Metric(`backend_up{backend="redis"}`) == up })
}

func TestFailurePolicies(t *testing.T) {
	server := redistest.Start(t)
	server.Kill()
	c := config{Global: testcaddy.Redis("url redis://:hunter2@" + server.Addr), Site: `
		ratelimit_engine /open 1 366d {
			on_failure open
		}
		ratelimit_engine /closed 1 366d {
			on_failure FailClosed
		}
		ratelimit_engine /local 1 366d {
			name local
		}
		ratelimit_engine /problem 1 366d {
			on_failure closed
			reject_body problem
		}
		ratelimit_engine /trial 1 366d {
			on_failure closed
			dry_run
		}
		route /twice {
			ratelimit_engine {
				name twice
				on_failure open
			}
			ratelimit_engine {
				name twice
				on_failure closed
			}
		}
		respond {http.ratelimit.outcome}`}
	n := testcaddy.Start(t, c)
	awaitHealth(t, n, 0)

	open := n.Expect("200 200", "/open")
	testenv.Equal(t, "open", open.Body+xFields(open), "failed//")
	n.Expect("503 503", "/closed")
	n.Expect("503", "/twice")
	n.Expect("200 429", "/local")
	output, _ := n.CLI("reset", "local", "127.0.0.1")
	contains(t, output, "Error", "counted locally was cleared")
	n.Expect("200", "/local")
	n.Expect("200 200", "/trial")
	testenv.Equal(t, "problem", n.Expect("503", "/problem").Body, `{"type":"about:blank","title":"Service Unavailable","status":503}`+"\n")
	testenv.Equal(t, "failures", n.Metric("evaluation_failures_total"), 12)
	testenv.Equal(t, "error lines", len(n.Logged(`"level":"error"`))-len(n.Logged(`"msg":"request error"`)), 1)
	contains(t, n.Logged("backend is down")[0], server.Addr, "connection refused")

	c.Site += "\nhandle_errors {\nrespond \"styled {http.ratelimit.outcome}\"\n}"
	n.Reload(c)
	testenv.Equal(t, "error page", n.Expect("503", "/closed").Body, "styled failed")

	server.Restart()
	testenv.Within(t, 2*time.Second, "limiting resumes", func() bool { return n.Do("/closed").Status == http.StatusOK })
	n.Expect("200 429", "/open")
	testenv.Equal(t, "lines on the recovery", len(n.Logged("backend is back up")), 1)
	testenv.Equal(t, "lines with the password", len(n.Logged("hunter2")), 0)
}

func TestHangUpIsNoBackendFailure(t *testing.T) {
	t.Parallel()
	proxy := redistest.StartProxy(t, redistest.Start(t).Addr)
	n := testcaddy.Start(t, config{Global: testcaddy.Redis("url "+proxy.Addr, "pool_size 1"), Site: "ratelimit_engine 100 366d\nlog"})
	n.Expect("200", "/")
	proxy.SetDelay(300 * time.Millisecond)
	for range 10 {
		conn, err := net.Dial("tcp", n.Addr)
		testenv.Check(t, err)
		_, err = fmt.Fprint(conn, "GET /gone HTTP/1.1\r\nHost: test\r\n\r\n")
		testenv.Check(t, err)
		testenv.Check(t, conn.Close())
	}
	testenv.Eventually(t, "all have ended", func() bool { return len(n.Logged("/gone")) == 10 })
	testenv.Equal(t, "some were dropped unsent", len(n.Logged(`"status":499`)) > 0, true)
	testenv.Equal(t, "failures", n.Metric("evaluation_failures_total"), 0)
}

func TestLoginsAndDatabases(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, "requirepass first-secret", "user limiter on >user-secret "+aclRules(t))
	secret := testenv.WriteFile(t, "password", "first-secret\n")
	c := config{Env: []string{"REDIS_URL=valkey://limiter:user-secret@" + server.Addr + "/2"}, Global: fmt.Sprintf(`
		ratelimit_engine {
			backend redis {
				url %s
				db 1
				password {file.%s}
				timeout 30s
			}
			backend redis other {
				url {env.REDIS_URL}
				timeout 30s
			}
		}`, server.Addr, secret)}
	site := func(backend string) string {
		return fmt.Sprintf("ratelimit_engine /%s 2 366d {\nbackend %[1]s\non_failure closed\n}\n", backend)
	}
	c.Site = site("redis") + site("other")
	n := testcaddy.Start(t, c)
	n.Expect("200", "/redis")
	n.Expect("200 200 429", "/other")
	testenv.Equal(t, "databases in use", server.Info("db0") == "" && server.Info("db1") != "" && server.Info("db2") != "", true)

	// The config is the same, and only the file has changed.
	testenv.Check(t, os.WriteFile(secret, []byte("second-secret"), 0o600))
	n.Reload(c)
	awaitHealth(t, n, 0)
	n.Expect("503 503", "/redis")
	testenv.Equal(t, "error lines", len(n.Logged(`"level":"error"`)), 1)
	contains(t, n.Logged("backend is down")[0], "WRONGPASS")

	server.Do("config", "set", "requirepass", "second-secret")
	awaitHealth(t, n, 1)
	n.Expect("200 429", "/redis")
	testenv.Equal(t, "lines with a secret", len(n.Logged("-secret")), 0)
}

// aclRules returns the rules that the manual gives for an ACL user.
func aclRules(t *testing.T) string {
	_, rest, _ := strings.Cut(readDoc(t, "docs/redis.md"), "ACL SETUSER limiter on >PASSWORD ")
	rules, _, _ := strings.Cut(rest, "\n")
	return rules
}

func TestACLOfTheManualIsEnough(t *testing.T) {
	t.Parallel()
	user := "user limiter on >user-secret " + aclRules(t)
	for name, servers := range map[string]func(*testing.T) []*redistest.Server{
		"db 1":    func(t *testing.T) []*redistest.Server { return []*redistest.Server{redistest.Start(t, user)} },
		"cluster": func(t *testing.T) []*redistest.Server { return redistest.StartCluster(t, user) },
	} {
		t.Run(name, func(t *testing.T) {
			servers := servers(t)
			n := testcaddy.Start(t, config{
				Global: testcaddy.Redis("url "+servers[0].Addr, name, "username limiter", "password user-secret"),
				Site:   "ratelimit_engine 100000 300ms {\nname api\nalgorithm sliding_window\nresponse_cost 2\nban 1s\non_failure closed\n}\nratelimit_engine /banning 1 366d {\nban 1h\n}",
			})
			testenv.Eventually(t, "a log has been paged and trimmed", func() bool {
				n.Expect("200", "/")
				return servers[0].Info("cmdstat_hdel")+servers[len(servers)/2].Info("cmdstat_hdel")+servers[len(servers)-1].Info("cmdstat_hdel") != ""
			})
			n.Expect("200 429", "/banning")
			run(t, n, "ban", "203.0.113.7", "1h")
			contains(t, run(t, n, "bans"), "203.0.113.7", "127.0.0.1")
			run(t, n, "reset", "api", "127.0.0.1")
			testenv.Equal(t, "failures", n.Metric("evaluation_failures_total"), 0)
			for _, server := range servers {
				testenv.Equal(t, "denied commands", fmt.Sprint(server.Do("acl", "log").Val()), "[]")
			}
		})
	}
}

func TestUnixSocket(t *testing.T) {
	t.Parallel()
	socket := filepath.Join(t.TempDir(), "s")
	redistest.Start(t, "unixsocket "+socket)
	testcaddy.Start(t, config{Global: testcaddy.Redis("url unix://" + socket), Site: closedLimit}).Expect("200 200 429", "/")
}

func TestSentinelWithLogins(t *testing.T) {
	t.Parallel()
	primary, _ := redistest.StartPair(t, "requirepass data-secret", "masterauth data-secret")
	sentinels := redistest.StartSentinels(t, "main", primary, "sentinel auth-pass main data-secret", "requirepass sentinel-secret")
	n := testcaddy.Start(t, config{Site: closedLimit, Global: testcaddy.Redis(
		"url "+strings.Join(redistest.Addrs(sentinels), " "), "sentinel main", "password data-secret", "sentinel_password sentinel-secret", "key_prefix mine")})
	n.Expect("200 200 429", "/")
	testenv.Equal(t, "keys", len(primary.Keys("mine:v1:*:api:*")), 1)
}

func TestTLS(t *testing.T) {
	t.Parallel()
	cert, key := testenv.Certificate(t)
	addr := testenv.FreeAddr(t)
	server := redistest.Start(t, "tls-port "+addr[len("127.0.0.1:"):], "tls-cert-file "+cert, "tls-key-file "+key, "tls-ca-cert-file "+cert)
	with := func(url string, tls ...string) config {
		return config{Global: testcaddy.Redis("url "+url, "tls {\n"+strings.Join(tls, "\n")+"\n}"), Site: closedLimit}
	}
	n := testcaddy.Start(t, with(addr, "ca_file "+cert, "cert_file "+cert, "key_file "+key))
	n.Expect("200", "/")

	for i, wrong := range []config{with("rediss://" + addr), with(addr, "ca_file "+cert), with(addr, "ca_file "+cert, "server_name other.test")} {
		n.Reload(wrong)
		testenv.Eventually(t, "the outage is logged", func() bool { return len(n.Logged("backend is down")) == i+1 })
		n.Expect("503", "/")
	}
	contains(t, n.Log(), "unknown authority", "not other.test")

	server.Do("config", "set", "tls-auth-clients", "no")
	n.Reload(with("Valkeys://"+addr, "ca_file "+cert, "server_name redis.test"))
	n.Expect("200 429", "/")
}

func TestSubroutesErrorRoutesStyleTheFailure(t *testing.T) {
	t.Parallel()
	n := testcaddy.New(t)
	n.Run("caddy.json", fmt.Sprintf(`{"apps": {
		"ratelimit_engine": {"backends": {"redis": {"url": %q}}},
		"http": {"servers": {"s": {"listen": [%q], "routes": [{"handle": [{"handler": "subroute",
			"routes": [{"handle": [{"handler": "ratelimit_engine", "on_failure": "closed", "rules": [{"name": "api"}]}]}],
			"errors": {"routes": [{"handle": [{"handler": "static_response", "body": "styled"}]}]}
		}]}]}}}}}`, testenv.FreeAddr(t), n.Addr))
	testenv.Equal(t, "body", n.Expect("503", "/").Body, "styled")
}

func TestPrefetchedUnitsComeBack(t *testing.T) {
	t.Parallel()
	c := config{Global: testcaddy.Redis("url " + redistest.Start(t).Addr), Site: "ratelimit_engine 1000000 366d {\nname api\nprefetch\n}"}
	a, b := testcaddy.Start(t, c), testcaddy.Start(t, c)
	send := func() {
		testenv.Equal(t, "admitted", testcaddy.Flood(500, 4, func(int) response { return a.Do("/") })[200], 500)
	}
	send()
	awaitUsed(t, b, "api", 500)
	send()
	a.Stop()
	testenv.Equal(t, "used after a stop", inspect(t, b, "api", "127.0.0.1").Used, 1000)
}
