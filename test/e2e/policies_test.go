package e2e

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/golang-jwt/jwt/v5"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func TestPlans(t *testing.T) {
	onEachBackend(t, func(t *testing.T, start func(string) fleet) {
		f := start(`
			map {jwt.plan} {quota} {peak} {
				free    2    2
				pro     5    4
				blocked 0    0
				odd     many many
			}
			ratelimit_engine {
				name plans
				jwt {
					secret "` + jwtSecret + `"
				}
				key jwt sub
				algorithm gcra
				limit {quota} 1
				burst {peak} 1
				window 366d
			}`)
		token := func(user, plan string) string { return bearer(hs256(t, jwt.MapClaims{"sub": user, "plan": plan})) }
		f.a.Expect("200 200 429", "/", token("alice", "free"))
		testenv.Equal(t, "limit", f.b.Expect("200 200 429", "/", token("alice", "pro")).Field("X-RateLimit-Limit"), "4")
		testenv.Equal(t, "Retry-After", f.a.Expect("429", "/", token("bob", "blocked")).Field("Retry-After"), "")
		f.a.Expect("200 429", "/", token("bob", "odd"))
		f.a.Expect("200 429", "/", token("carol", "unheard of"))
		testenv.Equal(t, "used", inspect(t, f.b, "plans", "alice").Used, 4)
	})
}

func TestFailedLogins(t *testing.T) {
	onEachBackend(t, func(t *testing.T, start func(string) fleet) {
		f := start(`
			ratelimit_engine /login {
				name login
				limit 5
				window 366d
				cost 1
				response_cost 1 401 403
				ban 15m
			}
			ratelimit_engine /page {
				name login
				limit 5
				window 366d
				cost 0
				ban 15m
			}
			basic_auth /login {
				` + account + `
			}`)
		const honest, guesser = "Client-Ip: 203.0.113.1", "Client-Ip: 203.0.113.2"
		statuses := testcaddy.Flood(50, 50, func(i int) response { return f.node(i).Do("/login", honest, rightPassword) })
		testenv.Equal(t, "honest logins", statuses[http.StatusOK] >= 5 && statuses[http.StatusOK]+statuses[http.StatusTooManyRequests] == 50, true)
		state := inspect(t, f.a, "login", "203.0.113.1")
		testenv.Equal(t, "used and banned", state.Used+state.BannedFor, 0)

		statuses = testcaddy.Flood(200, 200, func(i int) response { return f.node(i).Do("/login", guesser, wrongPassword) })
		testenv.Equal(t, "guesses", fmt.Sprint(statuses), "map[401:5 429:195]")
		for _, n := range []*node{f.a, f.b} {
			wait, _ := strconv.Atoi(n.Expect("429", "/page", guesser).Field("Retry-After"))
			testenv.Equal(t, "the ban has about 15 minutes left", wait > 800 && wait <= 900, true)
			n.Expect("429", "/login", guesser, rightPassword)
			n.Expect("200", "/page", honest)
		}
	})
}

func TestOnlyFailuresCount(t *testing.T) {
	t.Parallel()
	n := site(t, `
		ratelimit_engine 2 366d {
			cost 0
			response_cost 1 4xx
			ban 1h
		}
		root `+t.TempDir()+`
		respond /asset ok
		file_server`)
	testenv.Equal(t, "assets", fmt.Sprint(testcaddy.Flood(50, 50, func(int) response { return n.Do("/asset") })), "map[200:50]")
	n.Expect("404 404 429", "/missing")
	n.Expect("429", "/asset")
}

func TestHalfClosedGuessesCount(t *testing.T) {
	t.Parallel()
	// The hash is slow enough for Caddy to see the close before it answers.
	hash, err := testcaddy.Command(t, "hash-password", "--plaintext", "right", "--bcrypt-cost", "8").Output()
	testenv.Check(t, err)
	n := site(t, "ratelimit_engine 3 366d {\ncost 0\nresponse_cost 1 401\n}\nbasic_auth {\nalice "+string(hash)+"}")
	for i := range 3 {
		conn, err := net.Dial("tcp", n.Addr)
		testenv.Check(t, err)
		guess := base64.StdEncoding.EncodeToString(fmt.Append(nil, "alice:", i))
		_, _ = fmt.Fprintf(conn, "GET / HTTP/1.1\r\nHost: test\r\nAuthorization: Basic %s\r\n\r\n", guess)
		testenv.Check(t, conn.(*net.TCPConn).CloseWrite())
		answer, _ := io.ReadAll(conn)
		contains(t, string(answer), "401 Unauthorized")
		testenv.Check(t, conn.Close())
	}
	n.Expect("429", "/", rightPassword)
}

func meteredApp(t *testing.T, arrived chan<- struct{}) string {
	return upstream(t, func(w http.ResponseWriter, r *http.Request) {
		used, body := r.URL.Query().Get("used"), func() {
			_, _ = fmt.Fprint(w, "body")
			w.(http.Flusher).Flush()
		}
		switch r.URL.Path {
		case "/header":
			w.Header().Set("Used", used)
		case "/trailer":
			w.Header().Set("Trailer", "Used")
			body()
			w.Header().Set("Used", used)
		case "/unannounced":
			body()
			w.Header().Set(http.TrailerPrefix+"Used", used)
		case "/abort":
			w.Header().Set("Used", used)
			body()
			panic(http.ErrAbortHandler) // which makes reverse_proxy panic too
		case "/slow":
			arrived <- struct{}{}
			<-r.Context().Done()
		}
	})
}

// hangUp leaves once the request has reached the application.
func hangUp(t *testing.T, n *node, arrived <-chan struct{}) {
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		<-arrived
		cancel()
	}()
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+n.Addr+"/slow", nil)
	_, err := http.DefaultClient.Do(request)
	testenv.Equal(t, "the request was cut short", err != nil, true)
}

func TestMeteredWork(t *testing.T) {
	onEachBackend(t, func(t *testing.T, start func(string) fleet) {
		arrived := make(chan struct{})
		f := start(`
			header -Used
			ratelimit_engine {
				rule tokens {
					algorithm sliding_window
					limit 100000
					window 1h
					cost 1000
					response_cost {http.response.header.Used} 2xx
				}
				rule slots {
					algorithm concurrency
				}
			}
			reverse_proxy ` + meteredApp(t, arrived))
		var total int64
		expect := func(cost int64) {
			t.Helper()
			awaitUsed(t, f.b, "slots", 0)
			total += cost
			awaitUsed(t, f.b, "tokens", total)
		}
		for _, path := range []string{"/header", "/trailer", "/unannounced"} {
			for used, cost := range map[string]int64{"7": 7, "2500": 2500, "0": 0, "": 1000, "-5": 1000} {
				f.a.Expect("200", path+"?used="+used)
				expect(cost)
			}
		}
		_, err := f.a.Try("POST /abort?used=1")
		testenv.Equal(t, "the stream broke", err != nil, true)
		expect(1000)
		hangUp(t, f.a, arrived)
		expect(1000)

		f.a.Expect("200", "/header?used=200000")
		expect(200_000)
		f.b.Expect("429", "/header?used=0")
	})
}

const oneSlot = `
	ratelimit_engine {
		name slots
		algorithm concurrency
		limit 1
	}
	error /error 500
	reverse_proxy `

func TestSlotsComeBack(t *testing.T) {
	onEachBackend(t, func(t *testing.T, start func(string) fleet) {
		f := start(oneSlot + streamingApp(t))
		f.a.Expect("200 200", "/")
		awaitUsed(t, f.b, "slots", 0)
		f.b.Expect("500 500", "/error")

		stream := openStream(t, http.DefaultClient, f.a)
		testenv.Equal(t, "Retry-After", f.b.Expect("429", "/").Field("Retry-After"), "1")
		testenv.Check(t, stream.Body.Close())
		released := func() bool { return inspect(t, f.b, "slots", "127.0.0.1").Used == 0 }
		testenv.Within(t, 10*time.Second, "released after a hang-up", released)

		socket, _ := openSocket(t, f.a)
		f.b.Expect("429", "/")
		testenv.Check(t, socket.Close(websocket.StatusNormalClosure, ""))
		testenv.Within(t, 10*time.Second, "released after a WebSocket", released)
	})
}

func TestSlotsOfDeadAndLiveNodes(t *testing.T) {
	t.Parallel()
	addr, site := redistest.Start(t).Addr, strings.Replace(oneSlot, "limit 1", "limit 2", 1)+streamingApp(t)
	c := config{Global: testcaddy.Redis("url " + addr), Site: site}
	live, dead := testcaddy.Start(t, c), testcaddy.Start(t, c)
	stream := openStream(t, http.DefaultClient, live)
	openStream(t, http.DefaultClient, dead)
	live.Expect("429", "/")

	// New settings replace the client under the stream.
	live.Reload(config{Global: testcaddy.Redis("url "+addr, "pool_size 3"), Site: site})
	dead.Kill()
	var used atomic.Int64
	testenv.Within(t, 30*time.Second, "the dead node's slot is free", func() bool {
		used.Store(inspect(t, live, "slots", "127.0.0.1").Used)
		time.Sleep(100 * time.Millisecond) // spares the admin log
		return used.Load() < 2
	})
	testenv.Equal(t, "slots in use once the older lease has lapsed", used.Load(), 1)
	testenv.Check(t, stream.Body.Close())
	testenv.Within(t, 10*time.Second, "the live slot is released", func() bool { return inspect(t, live, "slots", "127.0.0.1").Used == 0 })
}

func TestDryRunCountsWhatEnforcingWould(t *testing.T) {
	onEachBackend(t, func(t *testing.T, start func(string) fleet) {
		rules := func(prefix, mode string) string {
			return fmt.Sprintf(`
				ratelimit_engine /%[1]s {
					window 366d
					rule %[1]s_wide {
						limit 50
						key global
					}
					rule %[1]s_new {
						limit 7
						key header User
						cost {header.Cost}
						ban 1h
						%[2]s
					}
				}
				`, prefix, mode)
		}
		n := start(rules("dry", "dry_run") + rules("real", "") + "respond {http.ratelimit.outcome}").a
		refused := 0
		for i := range 45 {
			headers := []string{fmt.Sprint("User: ", i%4), fmt.Sprint("Cost: ", i%3)}
			enforced, dry := n.Do("/real", headers...), n.Expect("200", "/dry", headers...)
			testenv.Equal(t, "outcome", dry.Body, map[int]string{200: "allowed", 429: "dry_run"}[enforced.Status])
			testenv.Equal(t, "the headers are the enforcing rule's", dry.Field("X-RateLimit-Remaining")+dry.Field("Retry-After"), fmt.Sprint(49-i))
			if enforced.Status == http.StatusTooManyRequests {
				refused++
			}
		}
		testenv.Equal(t, "some would be refused", refused > 5, true)
		testenv.Equal(t, "counted", n.Metric(`requests_dry_run_total{rule="dry_new"}`), refused)
		testenv.Equal(t, "logged", len(n.Logged("dry run would refuse")), 4)
		n.Expect("200 200 200 200 200 429", "/dry", "User: a", "User: b", "Cost: bad")
	})
}

func TestDryRunSpendsNothingThatIsEnforced(t *testing.T) {
	t.Parallel()
	n := site(t, "ratelimit_engine /dry 1 366d {\nname api\ndry_run\n}\nratelimit_engine /real 1 366d {\nname api\n}")
	n.Expect("200 200", "/dry")
	n.Expect("200 429", "/real")
	testenv.Equal(t, "counted", n.Metric("requests_dry_run_total"), 1)
}
