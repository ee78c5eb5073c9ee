package redis

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func prefetching(t *testing.T, limit int64) *engine.Policy {
	p, err := engine.NewPolicy(engine.PolicyConfig{Name: "ahead", Limit: limit, Window: engine.MaxWindow, Prefetch: true})
	testenv.Check(t, err)
	return p
}

func TestPrefetchSavesCallsAndCloseGivesBack(t *testing.T) {
	server, p := redistest.Start(t), prefetching(t, 1e6)
	options := Options{Addresses: []string{server.Addr}, Timeout: patient}
	store := open(t, options)
	for range 10_000 {
		store.must(t, p.Claim("key", 1))
	}
	var calls int
	_, err := fmt.Sscanf(strings.TrimPrefix(server.Info("cmdstat_time"), "calls="), "%d", &calls)
	testenv.Check(t, err)
	if calls > 100 {
		t.Fatalf("%d calls for 10,000 requests", calls)
	}
	testenv.Check(t, store.Close())
	testenv.Equal(t, "used", open(t, options).used(t, p, "key"), 10_000)
}

// runNode is the life of one process, and returns the units that it has admitted.
func runNode(t *testing.T, server *redistest.Server, random *rand.Rand, claim engine.Claim, faults bool) (admitted int64) {
	proxy := redistest.StartProxy(t, server.Addr)
	store := open(t, Options{Addresses: []string{proxy.Addr}, Timeout: patient})
	for range random.IntN(3000) {
		if claim.Cost = 1 + random.Int64N(3); faults && random.IntN(20) == 0 {
			proxy.SetFault(redistest.CutReplies)
			time.AfterFunc(time.Millisecond, func() { proxy.SetFault(redistest.None) })
		}
		if d, _ := store.allow(t, claim); d.Allowed {
			admitted += claim.Cost
		}
	}
	if faults && random.IntN(2) == 0 {
		store.stop() // killed, so that nothing is given back
	} else {
		testenv.Check(t, store.Close())
	}
	return admitted
}

func TestPrefetchOnSeveralNodes(t *testing.T) {
	const limit = 60_000
	server := redistest.Start(t)
	for seed := range uint64(6) {
		faults, claim := seed%2 == 1, prefetching(t, limit).Claim(fmt.Sprint(seed), 1)
		var admitted atomic.Int64
		var nodes sync.WaitGroup
		for id := range uint64(4) {
			nodes.Go(func() {
				random := rand.New(rand.NewPCG(seed, id))
				for range 6 {
					admitted.Add(runNode(t, server, random, claim, faults))
				}
			})
		}
		nodes.Wait()
		last := open(t, Options{Addresses: []string{server.Addr}, Timeout: patient})
		for last.must(t, claim).Allowed {
			admitted.Add(1)
		}
		if admitted.Load() > limit || !faults && admitted.Load() < limit {
			t.Errorf("seed %d: %d were admitted under a limit of %d", seed, admitted.Load(), limit)
		}
	}
}
