package e2e

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/redis"
)

const (
	faultTimeout = 100 * time.Millisecond
	faultNoise   = 400 * time.Millisecond
	faultStall   = 2 * (faultTimeout + faultNoise) // so that waiting a stall out would show

	// Each tenant gets a run of requests, of which half fit.
	tenantRequests = 200
	tenantLimit    = 100
)

// TestFaultRun breaks the link to Redis while three nodes serve. Each request
// also charges a key of its own, which shows how often it was charged.
func TestFaultRun(t *testing.T) {
	requests, faults := int64(5000), 12
	if os.Getenv("RATELIMIT_LONG") != "" {
		requests, faults = 100_000, 60
	}
	server := redistest.Start(t)
	var nodes [3]*node
	var proxies [3]*redistest.Proxy
	for i := range nodes {
		proxies[i] = redistest.StartProxy(t, server.Addr)
		nodes[i] = testcaddy.Start(t, config{Global: testcaddy.Redis("url "+proxies[i].Addr, fmt.Sprint("timeout ", faultTimeout)), Site: fmt.Sprintf(`
			ratelimit_engine {
				on_failure closed
				window 366d
				rule tenant {
					algorithm gcra
					limit %d
					key header Tenant
				}
				rule request {
					key header Request
				}
			}`, tenantLimit)})
	}

	var (
		sent, answered atomic.Int64
		stop           atomic.Bool
		clients        sync.WaitGroup
		mu             sync.Mutex
		statuses       = map[int64]int{}
		slowest        time.Duration
	)
	for range 24 {
		clients.Go(func() {
			for !stop.Load() {
				id, start := sent.Add(1), time.Now()
				status := nodes[id%3].Do("/", fmt.Sprint("Tenant: ", id/tenantRequests), fmt.Sprint("Request: ", id)).Status
				if status != http.StatusServiceUnavailable {
					answered.Add(1)
				}
				mu.Lock()
				statuses[id], slowest = status, max(slowest, time.Since(start))
				mu.Unlock()
			}
		})
	}
	random, injected := rand.New(rand.NewPCG(1, 1)), 0
	for ; injected < faults || answered.Load() < requests; injected++ {
		target := answered.Load() + requests/int64(faults)/2
		testenv.Eventually(t, "requests are answered", func() bool { return answered.Load() >= target })
		inject(injected%4, server, proxies[random.IntN(3)], time.Duration(5+random.IntN(50))*time.Millisecond)
	}
	stop.Store(true)
	clients.Wait()

	failedButCharged := audit(t, server, statuses)
	t.Logf("%d requests, %d answered, %d faults, %d charged although they failed, slowest %v",
		sent.Load(), answered.Load(), injected, failedButCharged, slowest)
	testenv.Equal(t, "some replies were lost", failedButCharged > 0, true)
	testenv.Equal(t, fmt.Sprint("the slowest request, ", slowest, ", was in time"), slowest < faultTimeout+faultNoise, true)
}

func inject(kind int, server *redistest.Server, proxy *redistest.Proxy, duration time.Duration) {
	fault := []redistest.Fault{redistest.Stall, redistest.CutRequests, redistest.CutReplies, redistest.None}[kind]
	switch fault {
	case redistest.None:
		server.Do("script", "flush")
	case redistest.Stall:
		duration = faultStall
	}
	proxy.SetFault(fault)
	time.Sleep(duration) // the length of the fault
	proxy.SetFault(redistest.None)
}

// audit checks each request's status against what Redis holds for it.
func audit(t *testing.T, server *redistest.Server, statuses map[int64]int) (failedButCharged int64) {
	store, err := redis.New(redis.Options{Addresses: []string{server.Addr}, Timeout: time.Minute})
	testenv.Check(t, err)
	defer store.Close() //nolint:errcheck // it was only read
	policy, err := engine.NewPolicy(engine.PolicyConfig{Name: "request", Limit: 100, Window: engine.MaxWindow})
	testenv.Check(t, err)

	charged := make([]atomic.Int64, len(statuses)/tenantRequests+1)
	var lost atomic.Int64
	testcaddy.Flood(len(statuses), 256, func(i int) (_ response) {
		id := int64(i + 1)
		key := keyresolvers.Key{Source: "{http.request.header.Request}", Value: strconv.Itoa(i + 1)}
		decision, err := store.Inspect(t.Context(), policy.Claim(key.String(), 0))
		charged[id/tenantRequests].Add(decision.Used)
		switch status := statuses[id]; {
		case err == nil && status == http.StatusServiceUnavailable && decision.Used <= 1:
			lost.Add(decision.Used)
		case err == nil && status == http.StatusOK && decision.Used == 1:
		case err == nil && status == http.StatusTooManyRequests && decision.Used == 0:
		default:
			t.Errorf("request %d got %d and was charged %d times (%v)", id, status, decision.Used, err)
		}
		return
	})
	for tenant := range charged {
		if units := charged[tenant].Load(); units > tenantLimit {
			t.Errorf("tenant %d was admitted %d times", tenant, units)
		}
	}
	return lost.Load()
}
