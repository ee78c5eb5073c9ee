package redis

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

// recovery is how soon limiting must resume.
const recovery = 2 * time.Second

func (o *observed) awaitDown(t *testing.T) {
	t.Helper()
	testenv.Eventually(t, "the store is down", func() bool { return o.Health() != nil })
}

func (o *observed) awaitAnswers(t *testing.T, limit time.Duration, claim engine.Claim) {
	t.Helper()
	testenv.Within(t, limit, "the store answers", func() bool {
		_, err := o.allow(t, claim)
		return err == nil && o.Health() == nil
	})
}

func (o *observed) used(t *testing.T, p *engine.Policy, key string) int64 {
	t.Helper()
	return o.must(t, p.Claim(key, 0)).Used
}

func behindProxy(t *testing.T, options Options) (*observed, *redistest.Proxy) {
	proxy := redistest.StartProxy(t, redistest.Start(t).Addr)
	options.Addresses = []string{proxy.Addr}
	return open(t, options), proxy
}

// underLoad calls request from several goroutines until during has returned.
func underLoad(request func(n int64), during func()) {
	var stop atomic.Bool
	var count atomic.Int64
	var callers sync.WaitGroup
	defer callers.Wait()
	defer stop.Store(true)
	for range 16 {
		callers.Go(func() {
			for !stop.Load() {
				request(count.Add(1))
			}
		})
	}
	during()
}

func TestScriptFlushLosesNothing(t *testing.T) {
	server := redistest.Start(t)
	store, p := open(t, Options{Addresses: []string{server.Addr}, Timeout: patient}), policy(t, engine.FixedWindow{}, 1e9)
	var admitted atomic.Int64
	underLoad(func(int64) {
		if _, err := store.allow(t, p.Claim("key", 1)); err != nil {
			t.Error(err)
		}
		admitted.Add(1)
	}, func() {
		testenv.Eventually(t, "calls were retried", func() bool {
			server.Do("script", "flush")
			return store.Retries() >= 20
		})
	})
	testenv.Equal(t, "charged", store.used(t, p, "key"), admitted.Load())
}

func TestRestartNeedsNoHelp(t *testing.T) {
	server := redistest.Start(t)
	server.Kill()
	store, claim := open(t, Options{Addresses: []string{server.Addr}}), policy(t, engine.GCRA{}, 1000).Claim("key", 1)
	for outage := 1; outage <= 2; outage++ {
		store.awaitDown(t)
		_, err := store.allow(t, claim)
		testenv.Equal(t, "turned away unsent", errors.Is(err, engine.ErrUnavailable), true)
		server.Restart()
		store.awaitAnswers(t, recovery, claim)
		testenv.Equal(t, "outages reported", len(store.seen(Down)), outage)
		testenv.Eventually(t, "the end is reported", func() bool { return len(store.seen(Up)) == outage })
		server.Kill()
	}
}

func TestSilentServer(t *testing.T) {
	store, proxy := behindProxy(t, Options{Timeout: 200 * time.Millisecond})
	claim := policy(t, engine.GCRA{}, 1e9).Claim("key", 1)
	store.awaitAnswers(t, patient, claim)
	proxy.SetFault(redistest.Stall)
	underLoad(func(int64) { _, _ = store.allow(t, claim) }, func() { store.awaitDown(t) })
	_, err := store.allow(t, claim)
	testenv.Equal(t, "turned away unsent", errors.Is(err, engine.ErrUnavailable), true)
	proxy.SetFault(redistest.None)
	store.awaitAnswers(t, recovery, claim)
}

func TestLostReplyIsNotRetried(t *testing.T) {
	store, proxy := behindProxy(t, Options{Timeout: patient})
	p := policy(t, engine.FixedWindow{}, 100)
	store.awaitAnswers(t, patient, p.Claim("key", 0))
	ran := int64(0)
	for i := range 5 {
		proxy.SetFault(redistest.CutReplies)
		_, err := store.allow(t, p.Claim(fmt.Sprint(i), 1))
		testenv.Equal(t, "failed", err != nil, true)
		proxy.SetFault(redistest.None)
		store.awaitAnswers(t, patient, p.Claim("key", 0))
		used := store.used(t, p, fmt.Sprint(i))
		testenv.Equal(t, "charged at most once", used <= 1, true)
		ran += used
	}
	testenv.Equal(t, "some call ran before its reply was lost", ran > 0, true)
}

// blocked returns a store whose one connection is stalled, with a number of requests waiting.
func blocked(ctx context.Context, t *testing.T, claim engine.Claim, waiting int) (store *observed, resume func() []error) {
	store, proxy := behindProxy(t, Options{Timeout: patient, PoolSize: 1})
	store.must(t, claim.Policy.Claim("warm", 0))
	await := func(what string, inFlight, queued int) {
		testenv.Eventually(t, what, func() bool {
			store.only.batcher.mu.Lock()
			defer store.only.batcher.mu.Unlock()
			return store.only.batcher.inFlight == inFlight && len(store.only.batcher.queue) == queued
		})
	}
	await("the first call has ended", 0, 0)
	proxy.SetFault(redistest.Stall)
	results := make(chan error, waiting+1)
	for n := range waiting + 1 {
		go func() { results <- store.Take(ctx, []engine.Claim{claim}, make([]engine.Decision, 1)) }()
		if n == 0 || n == waiting {
			await("the requests are queued", 1, n)
		}
	}
	return store, func() (errs []error) {
		proxy.SetFault(redistest.None)
		for range waiting + 1 {
			if err := <-results; err != nil {
				errs = append(errs, err)
			}
		}
		return errs
	}
}

func TestRequestsThatGaveUpAreNotSent(t *testing.T) {
	ctx, hangUp := context.WithCancel(t.Context())
	p := policy(t, engine.FixedWindow{}, 100)
	store, resume := blocked(ctx, t, p.Claim("key", 1), 20)
	hangUp()
	errs := resume()
	testenv.Equal(t, "dropped", len(errs) >= 20 && errors.Is(errs[0], context.Canceled), true)
	testenv.Equal(t, "charged", store.used(t, p, "key"), int64(21-len(errs)))
	testenv.Equal(t, "events", len(store.seen(Down))+len(store.seen(CallFailed)), 0)
}

func TestFullQueueIsNoOutage(t *testing.T) {
	p := policy(t, engine.FixedWindow{}, 1e6)
	store, resume := blocked(t.Context(), t, p.Claim("key", 1), maxQueue)
	for range 100 {
		_, err := store.allow(t, p.Claim("key", 1))
		testenv.Equal(t, "overloaded", errors.Is(err, engine.ErrOverloaded), true)
	}
	testenv.Equal(t, "failures", len(resume()), 0)
	testenv.Equal(t, "charged", store.used(t, p, "key"), maxQueue+1)
	testenv.Equal(t, "reports of the overload", len(store.seen(Overloaded)), 1)
	testenv.Equal(t, "outages", len(store.seen(Down)), 0)
}

func TestPrimaryAndReplicaSwap(t *testing.T) {
	primary, replica := redistest.StartPair(t)
	proxy := redistest.StartProxy(t, primary.Addr)
	store, p := open(t, Options{Addresses: []string{proxy.Addr}, Timeout: patient}), policy(t, engine.GCRA{}, 3)
	store.must(t, p.Claim("key", 2))
	testenv.Eventually(t, "the charge is replicated", func() bool { return len(replica.Keys("*:test:*")) == 1 })

	replica.Do("replicaof", "no", "one")
	proxy.SetTarget(replica.Addr)
	primary.Do("replicaof", "127.0.0.1", replica.Port)
	store.awaitAnswers(t, recovery, p.Claim("other", 1))
	testenv.Equal(t, "the last unit", store.must(t, p.Claim("key", 1)).Allowed, true)
	testenv.Equal(t, "one more", store.must(t, p.Claim("key", 1)).Allowed, false)
}

func TestOutOfMemory(t *testing.T) {
	server := redistest.Start(t, "maxmemory-policy noeviction")
	store := open(t, Options{Addresses: []string{server.Addr}, Timeout: patient})
	for _, algorithm := range algorithms {
		store.must(t, policy(t, algorithm, 1).Claim("spent", 1))
	}
	server.Do("config", "set", "maxmemory", 1)
	store.awaitDown(t)
	for _, algorithm := range algorithms {
		p := policy(t, algorithm, 1)
		testenv.Equal(t, "a spent key is admitted", store.must(t, p.Claim("spent", 1)).Allowed, false)
		if _, err := store.allow(t, p.Claim("new", 1)); err == nil || !strings.Contains(err.Error(), "OOM") {
			t.Fatalf("a charge that cannot be saved gave %v", err)
		}
	}
	testenv.Equal(t, "keys", len(server.Keys("*:test:*")), len(algorithms))
	server.Do("config", "set", "maxmemory", 0)
	store.awaitAnswers(t, recovery, policy(t, engine.GCRA{}, 1).Claim("new", 1))
	testenv.Equal(t, "outages reported", len(store.seen(Down)), 1)
}

// fragile is a twin that raises an error on a cost of 13.
type fragile struct{ engine.FixedWindow }

func (f fragile) Traits() engine.Traits {
	return engine.Traits{Name: "fragile", Lua: strings.Replace(f.FixedWindow.Traits().Lua, "s[2] = s[2] + units", "assert(units ~= 13) s[2] = s[2] + units", 1)}
}

func TestOneBadRequestFailsAlone(t *testing.T) {
	p := policy(t, fragile{}, 1e6)
	store, resume := blocked(t.Context(), t, p.Claim("key", 1), 10)
	failure := make(chan error)
	go func() {
		_, err := store.allow(t, p.Claim("other", 13))
		failure <- err
	}()
	testenv.Eventually(t, "it has joined the batch", func() bool {
		store.only.batcher.mu.Lock()
		defer store.only.batcher.mu.Unlock()
		return len(store.only.batcher.queue) == 11
	})
	testenv.Equal(t, "other failures", len(resume()), 0)
	testenv.Equal(t, "it failed", <-failure != nil, true)
	testenv.Equal(t, "charged", store.used(t, p, "key"), 11)
	testenv.Eventually(t, "it is reported", func() bool { return len(store.seen(CallFailed)) == 1 })
}

func TestReleasesOutliveAStall(t *testing.T) {
	store, proxy := behindProxy(t, Options{Timeout: 200 * time.Millisecond, PoolSize: 1})
	limiter, claim := engine.Limiter{Store: store}, policy(t, engine.Concurrency{}, 100).Claim("key", 1)
	store.awaitAnswers(t, patient, claim.Policy.Claim("key", 0))
	var holds []*engine.Hold
	for range 60 {
		holds = append(holds, limiter.Hold(claim, store.must(t, claim)))
	}
	proxy.SetFault(redistest.Stall)
	var releases sync.WaitGroup
	for _, hold := range holds[10:] {
		releases.Go(func() { _ = hold.Settle(t.Context(), 0) })
	}
	releases.Wait()
	store.awaitDown(t)
	proxy.SetFault(redistest.None)
	testenv.Within(t, recovery, "exactly the releases have arrived", func() bool {
		decision, err := store.allow(t, claim.Policy.Claim("key", 0))
		return err == nil && decision.Used == 10
	})
	for _, hold := range holds[:10] {
		testenv.Check(t, hold.Settle(t.Context(), 0))
	}
}

func TestShortageOfCPUIsNoOutage(t *testing.T) {
	store := open(t, Options{Addresses: []string{redistest.Start(t).Addr}, Timeout: 50 * time.Millisecond})
	claim := policy(t, engine.FixedWindow{}, 1e9).Claim("key", 1)
	store.awaitAnswers(t, patient, claim)

	var stop atomic.Bool
	var hogs sync.WaitGroup
	defer hogs.Wait()
	defer stop.Store(true)
	for range 20 * runtime.GOMAXPROCS(0) {
		hogs.Go(func() {
			for !stop.Load() {
				continue
			}
		})
	}
	testenv.Eventually(t, "the shortage shows", store.cpu.starved)
	var overloaded atomic.Int64
	underLoad(func(int64) {
		if _, err := store.allow(t, claim); errors.Is(err, engine.ErrOverloaded) {
			overloaded.Add(1)
		} else if err != nil {
			t.Error(err)
		}
	}, func() {
		testenv.Eventually(t, "requests have timed out", func() bool { return overloaded.Load() > 100 })
	})
	testenv.Equal(t, "outages", len(store.seen(Down)), 0)
}
