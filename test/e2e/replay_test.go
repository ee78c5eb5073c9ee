package e2e

import (
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/admin"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/replay"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func TestReplayGivesTheRefusalsOfALiveRun(t *testing.T) {
	t.Parallel()
	app := upstream(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cost", fmt.Sprint(len(r.URL.RawQuery)))
		if r.URL.Query().Has("wrong") {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
	global := testcaddy.Redis("url " + redistest.Start(t).Addr)
	logs, nodes := []string{filepath.Join(t.TempDir(), "a.log"), filepath.Join(t.TempDir(), "b.log")}, []*node{}
	configOf := func(log, format string) config {
		return config{Global: global, Site: fmt.Sprintf(`
			log {
				output file %s
				format json {
					%s
				}
			}
			map {header.X-Key} {quota} {
				k0 25
			}
			rewrite /signin /login
			ratelimit_engine /login 4 366d {
				name login
				algorithm sliding_window
				response_cost 1 401
				ban 1h
			}
			ratelimit_engine /api/* {
				window 366d
				rule plan {
					key header X-Key
					limit {quota} 12
					cost /api/export 3
				}
				rule work {
					limit 40
					response_cost {http.response.header.Cost}
				}
				rule proposed {
					limit 8
					dry_run
				}
			}
			ratelimit_engine 55 366d {
				name all
				algorithm gcra
				exempt 10.0.0.0
				ban 1h
				ban_after 3
			}
			reverse_proxy %s`, log, format, app)}
	}
	for i, format := range []string{"", "time_format rfc3339_nano\nduration_format string"} {
		nodes = append(nodes, testcaddy.Start(t, configOf(logs[i], format)))
	}
	const requests = 900
	random := rand.New(rand.NewPCG(1, 2))
	for i := range requests {
		path := []string{"/", "/", "/signin?wrong", "/login", "/api/a?123", "/api/export?1234567"}[random.IntN(6)]
		nodes[i%2].Do(path, fmt.Sprint("Client-Ip: 10.0.0.", random.IntN(1+random.IntN(16))), fmt.Sprint("X-Key: k", random.IntN(12)))
		// Each request is logged before the next begins, so that the log's clock can tell their order.
		for logged := 0; logged <= i/2; runtime.Gosched() {
			text, _ := os.ReadFile(logs[i%2]) // it is made for the first line
			logged = strings.Count(string(text), "\n")
		}
	}

	live := map[string]admin.Totals{}
	for _, n := range nodes {
		for _, rule := range decode[admin.Rules](t, n.Admin(http.MethodGet, admin.RulesPath, "").Body).Rules {
			sum := live[rule.Name]
			live[rule.Name] = admin.Totals{Allowed: sum.Allowed + rule.Totals.Allowed, Rejected: sum.Rejected + rule.Totals.Rejected, DryRun: sum.DryRun + rule.Totals.DryRun}
		}
	}
	output, err := testcaddy.Command(t, "ratelimit", "replay", "--json", "--config", testenv.WriteFile(t, "Caddyfile", nodes[0].Caddyfile(configOf(logs[0], ""))), logs[0], logs[1]).Output()
	testenv.Check(t, err)
	report := decode[replay.Report](t, string(output))
	testenv.Equal(t, "requests, skipped lines and rules", fmt.Sprint(report.Requests, report.Skipped, len(report.Rules)), fmt.Sprint(requests, 0, 5))
	testenv.Equal(t, "the same requests are refused", fmt.Sprint(report.Refused, report.RefusedAgain), fmt.Sprint(report.Logged429, report.Logged429))
	for _, rule := range report.Rules {
		testenv.Equal(t, rule.Name, admin.Totals{Allowed: uint64(rule.Allowed), Rejected: uint64(rule.Rejected), DryRun: uint64(rule.DryRun)}, live[rule.Name])
		testenv.Equal(t, rule.Name+" has refused", rule.Rejected+rule.DryRun > 0, true)
		bans := fmt.Sprintf("bans_started_total{rule=%q}", rule.Name)
		testenv.Equal(t, bans, int(rule.Bans), nodes[0].Metric(bans)+nodes[1].Metric(bans))
	}
}

func TestReplayReachesNothingAndNeedsNoSecret(t *testing.T) {
	t.Parallel()
	// Everything that the config names is this listener, which also has the site's own address.
	listener, err := net.Listen("tcp", testenv.FreeAddr(t))
	testenv.Check(t, err)
	defer listener.Close() //nolint:errcheck // the test is over
	var connections atomic.Int64
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			connections.Add(1)
			_ = conn.Close()
		}
	}()
	folder := t.TempDir()
	caddyfile := testenv.WriteFile(t, "Caddyfile", strings.NewReplacer("ADDRESS", listener.Addr().String(), "FOLDER", folder).Replace(`
		{
			admin ADDRESS
			acme_ca http://ADDRESS/directory
			log {
				output file FOLDER/main.log
			}
			ratelimit_engine {
				backend memory {
					persist FOLDER/counters
				}
				backend redis {
					url ADDRESS
					password {env.REPLAY_TEST_PASSWORD}
				}
			}
		}
		https://ADDRESS {
			log {
				output file FOLDER/access.log
			}
			tls FOLDER/absent.pem FOLDER/absent.key
			ratelimit_engine 1 1d {
				jwt {
					jwks_url http://ADDRESS/keys
				}
			}
			ratelimit_engine {
				backend memory
				jwt {
					secret {$REPLAY_TEST_SECRET}
				}
			}
			reverse_proxy ADDRESS {
				health_uri /health
			}
		}`))
	for bound, fails := range map[string]bool{"49.9": true, "50%": false} {
		cmd := testcaddy.Command(t, "ratelimit", "replay", "--config", caddyfile, "--max-refused", bound)
		cmd.Env = append(cmd.Env, "XDG_DATA_HOME="+folder, "XDG_CONFIG_HOME="+folder, "TMPDIR="+folder)
		cmd.Stdin = strings.NewReader(strings.Repeat(`192.0.2.1 - - [02/Jan/2027:07:42:02 +0000] "GET / HTTP/1.1" 200 5`+"\n", 2))
		output, err := cmd.CombinedOutput()
		contains(t, string(output), "The config refuses 1 (50.00%)", "REPLAY_TEST_SECRET is not set")
		testenv.Equal(t, "it fails at "+bound, err != nil, fails)
	}
	files, err := os.ReadDir(folder)
	testenv.Check(t, err)
	testenv.Equal(t, "files and connections", fmt.Sprint(files, connections.Load()), "[] 0")
}

func TestReplayMistakes(t *testing.T) {
	t.Parallel()
	const line = `192.0.2.1 - - [02/Jan/2027:07:42:02 +0000] "GET / HTTP/1.1" 200 5`
	caddyfile, log := testenv.WriteFile(t, "Caddyfile", "http://a.test {\nratelimit_engine 1 1m\n}"), testenv.WriteFile(t, "a.log", line)
	for want, args := range map[string][]string{
		"would overwrite": {"--html", log, log}, "nothing was checked": {"--max-refused", "0", "--host", "b.test", log}, "takes a percentage": {"--max-refused", "many", log},
		"no such file": {log + ".absent"}, "line 1: it is neither": {caddyfile}, "no rate limits": {"--config", testenv.WriteFile(t, "Caddyfile", "http://a.test"), log},
	} {
		output, err := testcaddy.Command(t, append([]string{"ratelimit", "replay", "--config", caddyfile}, args...)...).CombinedOutput()
		contains(t, fmt.Sprint(string(output), err), want, "exit status 1")
	}
}
