package e2e

import (
	"fmt"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/admin"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func TestReloadsKeepCounters(t *testing.T) {
	onEachBackend(t, func(t *testing.T, start func(string) fleet) {
		algorithms := []string{"fixed_window", "sliding_window", "token_bucket", "gcra", "sliding_counter"}
		limits := func(limit, shift int) (directives string) {
			for i := range algorithms {
				directives += fmt.Sprintf("ratelimit_engine /%d %d 366d {\nname r%[1]d\nalgorithm %[3]s\n}\n", i, limit, algorithms[(i+shift)%5])
			}
			return directives + fmt.Sprintf("ratelimit_engine /5 %d 366d\n", limit)
		}
		f := start(limits(5, 0))
		expect := func(paths int, statuses string) {
			t.Helper()
			for i := range paths {
				testenv.Equal(t, "remaining", f.a.Expect(statuses, fmt.Sprint("/", i)).Field("X-RateLimit-Remaining"), "0")
			}
		}
		with := func(directives string) config { return config{Global: f.config.Global, Site: directives} }

		expect(6, "200 200 200 200 200 429")
		f.a.Reload(with("ratelimit_engine /unrelated 1 1s\n" + limits(5, 0)))
		expect(6, "429")
		contains(t, f.a.TryReload(with(limits(9, 0)+"ratelimit_engine {\nbackend absent\n}")), `backend "absent" is not declared`)
		expect(6, "429")
		f.a.Reload(with(limits(10, 0)))
		expect(6, "200 200 200 200 200 429")
		f.a.Reload(with(limits(2, 0)))
		expect(6, "429")
		f.a.Reload(with(limits(2, 1)))
		expect(5, "200 200 429")
	})
}

func TestFailedLoadLeavesMaxKeys(t *testing.T) {
	t.Parallel()
	bounded := func(maxKeys int, rest string) config {
		return config{Global: fmt.Sprintf("ratelimit_engine {\nbackend memory {\nmax_keys %d\n}\n}", maxKeys), Site: "ratelimit_engine 5 366d", Rest: rest}
	}
	n := testcaddy.Start(t, bounded(100, ""))
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Check(t, err)
	defer taken.Close() //nolint:errcheck // it was never used
	contains(t, n.TryReload(bounded(1, "http://"+taken.Addr().String()+" {\n}")), "address already in use")
	n.AwaitHandover()

	for i := range 50 {
		n.Expect("200", "/", fmt.Sprint("Client-Ip: 203.0.113.", i))
	}
	testenv.Equal(t, "keys", n.Metric("keys"), 50)
	n.Reload(bounded(10, ""))
	testenv.Eventually(t, "the new bound holds", func() bool { return n.Metric("keys") == 10 })
	testenv.Equal(t, "evictions", n.Metric("evictions_total"), 40)
}

var heapAlloc = regexp.MustCompile(`# HeapAlloc = (\d+)`)

func liveHeap(n *node) int {
	n.Admin(http.MethodGet, "/debug/pprof/heap?gc=1", "")
	bytes, _ := strconv.Atoi(heapAlloc.FindStringSubmatch(n.Admin(http.MethodGet, "/debug/pprof/heap?gc=1&debug=1", "").Body)[1])
	return bytes
}

// ownGoroutines counts those that run this module's code or go-redis's.
func ownGoroutines(n *node) (count int) {
	for stack := range strings.SplitSeq(n.Admin(http.MethodGet, "/debug/pprof/goroutine?debug=2", "").Body, "\n\n") {
		if strings.Contains(stack, "caddy-ratelimit-engine/stores") || strings.Contains(stack, "go-redis") {
			count++
		}
	}
	return count
}

func TestManyReloadsUnderLoad(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	// Every other reload changes the backend's settings, and so replaces its client.
	version := func(i int) config {
		return config{Global: testcaddy.Redis("url "+server.Addr, fmt.Sprint("pool_size ", 2+i/2%2)), Site: fmt.Sprintf(`
			ratelimit_engine {
				on_failure closed
				rule steady {
					limit 1000000000
					window 366d
				}
				rule changing_%d {
					algorithm concurrency
				}
			}`, i)}
	}
	n := testcaddy.Start(t, version(0))
	n.Expect("200", "/")
	goroutines, heap := ownGoroutines(n), liveHeap(n)

	var stop atomic.Bool
	var served, dropped atomic.Int64
	var clients sync.WaitGroup
	for range 4 {
		clients.Go(func() {
			for !stop.Load() {
				// Caddy itself drops a connection now and then as it swaps listeners.
				if r, err := n.Try("/"); err != nil {
					dropped.Add(1)
				} else if served.Add(1); r.Status != http.StatusOK {
					t.Errorf("status %d", r.Status)
				}
			}
		})
	}
	for i := 1; i <= 200; i++ {
		before := served.Load()
		testenv.Eventually(t, "requests flow", func() bool { return served.Load() >= before+20 })
		testenv.Equal(t, "the reload's error", n.TryReload(version(i)), "")
	}
	stop.Store(true)
	clients.Wait()
	t.Logf("%d served, %d dropped before reaching a handler", served.Load(), dropped.Load())

	testenv.Equal(t, "charged", inspect(t, n, "steady", "127.0.0.1").Used, served.Load()+1)
	testenv.Equal(t, "counted", int64(n.Metric(`requests_allowed_total{rule="steady"}`)), served.Load()+1)
	testenv.Equal(t, "failures", n.Metric("evaluation_failures_total"), 0)
	testenv.Equal(t, "rules with series", len(n.Series("caddy_ratelimit_requests_allowed_total")), 2)
	testenv.Eventually(t, "goroutines and connections are back", func() bool {
		connections, _ := strconv.Atoi(server.Info("connected_clients"))
		return ownGoroutines(n) <= goroutines && connections <= 5 // the pool's three, the one that follows bans by hand, and the test's
	})
	// A replaced server, and its config, stay until its last connection has ended.
	testenv.Within(t, 20*time.Second, "the heap is back", func() bool { return liveHeap(n)-heap < 1<<20 })
}

// The admin server of a new config answers while that config is still loading.
func TestScrapesAndAdminCallsDuringReloads(t *testing.T) {
	t.Parallel()
	global := testcaddy.Redis("url " + redistest.Start(t).Addr)
	version := func(i int) (c config) {
		c.Global, c.Site = global, "ratelimit_engine 1000000 1h {\nname api\nalgorithm sliding_window\n}\n"
		for rule := range 200 {
			c.Site += fmt.Sprintf("ratelimit_engine /%d {\nname r%[1]d_%d\n}\n", rule, i)
		}
		return c
	}
	n := testcaddy.Start(t, version(0))
	var stop atomic.Bool
	var readers sync.WaitGroup
	defer readers.Wait()
	defer stop.Store(true)
	for _, call := range [][3]string{
		{http.MethodGet, "/metrics"}, {http.MethodGet, "/metrics"}, {http.MethodGet, admin.RulesPath},
		{http.MethodPost, admin.InspectPath, `{"rule": "api", "key": "127.0.0.1"}`},
		{http.MethodPost, admin.ResetPath, `{"rule": "api", "key": "203.0.113.7"}`},
	} {
		readers.Go(func() {
			for !stop.Load() {
				_, _ = n.TryAdmin(call[0], call[1], call[2]) // a load resets the admin API's connections
			}
		})
	}
	for i := range 12 {
		testenv.Equal(t, "the reload's error", n.TryReload(version(i+1)), "")
	}
	testenv.Equal(t, "rules with series", len(n.Series("caddy_ratelimit_requests_allowed_total")), 201)
}
