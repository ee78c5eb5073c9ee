// Package storetest holds an [engine.Store] to its contract, under every
// algorithm of the engine. A store's own test calls [Run].
package storetest

import (
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// Open returns a store with no counters, which takes its time from clock.
type Open func(t *testing.T, clock func() time.Time) engine.Store

// Run runs the whole suite.
func Run(t *testing.T, open Open) {
	for _, test := range []struct {
		name string
		run  func(*testing.T, Open)
	}{
		{"Timelines", testTimelines},
		{"Calendars", testCalendars},
		{"Arithmetic", testArithmetic},
		{"Properties", testProperties},
		{"SeveralClaims", testSeveralClaims},
		{"Quotas", testQuotas},
		{"Settling", testSettling},
		{"Bans", testBans},
		{"GrowingBans", testGrowingBans},
		{"BanAfter", testBanAfter},
		{"Directory", testDirectory},
		{"Slots", testSlots},
		{"Waiting", testWaiting},
		{"Parallel", testParallel},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(t, open) })
	}
}

// Groups of algorithms that a test applies to.
var (
	buckets  = []engine.Algorithm{engine.TokenBucket{}, engine.GCRA{}}
	exact    = append([]engine.Algorithm{engine.FixedWindow{}, engine.SlidingWindow{}}, buckets...)
	windowed = append([]engine.Algorithm{engine.SlidingCounter{}}, exact...)
	all      = append([]engine.Algorithm{engine.Concurrency{}}, windowed...)
)

// bench is one store, its clock and the algorithm under test.
type bench struct {
	*testing.T
	Clock
	limiter   *engine.Limiter
	algorithm engine.Algorithm
}

// each runs a test for each of the algorithms, on a new store.
func each(t *testing.T, open Open, name string, algorithms []engine.Algorithm, test func(*bench)) {
	t.Helper()
	for _, algorithm := range algorithms {
		t.Run(name+"/"+algorithm.Traits().Name, func(t *testing.T) {
			b := &bench{T: t, algorithm: algorithm}
			b.limiter = &engine.Limiter{Store: open(t, b.Now), OnFailure: engine.FailClosed}
			test(b)
		})
	}
}

// policy completes a config with the bench's algorithm and a name.
func (b *bench) policy(config engine.PolicyConfig) *engine.Policy {
	b.Helper()
	if config.Algorithm == nil {
		config.Algorithm = b.algorithm
	}
	if config.Algorithm.Traits().Leases {
		config.Window = 0
	}
	if config.Name == "" {
		config.Name = "test"
	}
	policy, err := engine.NewPolicy(config)
	b.check(err)
	return policy
}

func (b *bench) check(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b *bench) take(claim engine.Claim) engine.Decision {
	b.Helper()
	_, decisions := b.takeAll(claim)
	return decisions[0]
}

func (b *bench) takeAll(claims ...engine.Claim) (engine.Outcome, []engine.Decision) {
	b.Helper()
	decisions := make([]engine.Decision, len(claims))
	outcome, err := b.limiter.Take(b.Context(), claims, decisions)
	b.check(err)
	return outcome, decisions
}

func (b *bench) inspect(claim engine.Claim) engine.Decision {
	b.Helper()
	decision, err := b.limiter.Store.Inspect(b.Context(), claim)
	b.check(err)
	return decision
}

// admits takes a claim that must pass.
func (b *bench) admits(claim engine.Claim) engine.Decision {
	b.Helper()
	decision := b.take(claim)
	if !decision.Allowed {
		b.Fatalf("at %v, cost %d was refused: %+v", b.Now().Sub(Epoch), claim.Cost, decision)
	}
	return decision
}

// refuses takes a claim that must not pass.
func (b *bench) refuses(claim engine.Claim) engine.Decision {
	b.Helper()
	decision := b.take(claim)
	if decision.Allowed {
		b.Fatalf("at %v, cost %d was admitted: %+v", b.Now().Sub(Epoch), claim.Cost, decision)
	}
	return decision
}

// count takes a claim several times, and returns how often it passed.
func (b *bench) count(claim engine.Claim, times int) (passed int) {
	b.Helper()
	for range times {
		if b.take(claim).Allowed {
			passed++
		}
	}
	return passed
}

func want[T comparable](b *bench, what string, got, wanted T) {
	b.Helper()
	if got != wanted {
		b.Fatalf("at %v, %s: got %+v, want %+v", b.Now().Sub(Epoch), what, got, wanted)
	}
}
