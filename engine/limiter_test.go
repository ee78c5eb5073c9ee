package engine_test

import (
	"context"
	"errors"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
)

func newMemory(t *testing.T) *memory.Store {
	store := memory.New(memory.Options{})
	t.Cleanup(func() { _ = store.Close() })
	return store
}

func newPolicy(t *testing.T, config engine.PolicyConfig) *engine.Policy {
	policy, err := engine.NewPolicy(config)
	testenv.Check(t, err)
	return policy
}

// lastFails answers all claims but the last, as a Cluster with a dead shard does.
type lastFails struct {
	engine.Store
	err error
}

func (s lastFails) Take(ctx context.Context, claims []engine.Claim, decisions []engine.Decision) error {
	clear(decisions)
	return errors.Join(s.err, s.Store.Take(ctx, claims[:len(claims)-1], decisions[:len(claims)-1]))
}

func TestFailurePolicies(t *testing.T) {
	const a, r, u, f = engine.Admitted, engine.Refused, engine.Unchecked, engine.Failed
	for name, test := range map[string]struct {
		policy  engine.FailurePolicy
		cause   error
		dryRun  bool
		want    [3]engine.Outcome
		charged int64
	}{
		"open keeps to the answered limit": {engine.FailOpen, engine.ErrUnavailable, false, [...]engine.Outcome{u, u, r}, 2},
		"open limits an overload locally":  {engine.FailOpen, engine.ErrOverloaded, false, [...]engine.Outcome{a, r, r}, 1},
		"closed gives charges back":        {engine.FailClosed, engine.ErrOverloaded, false, [...]engine.Outcome{f, f, f}, 0},
		"local":                            {engine.FailLocal, engine.ErrUnavailable, false, [...]engine.Outcome{a, r, r}, 1},
		"a dry run never fails":            {engine.FailClosed, engine.ErrUnavailable, true, [...]engine.Outcome{a, a, r}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := engine.Limiter{Store: lastFails{newMemory(t), test.cause}, OnFailure: test.policy, Local: newMemory(t)}
				claims := []engine.Claim{
					newPolicy(t, engine.PolicyConfig{Name: "answered", Limit: 2, Window: time.Hour}).Claim("key", 1),
					newPolicy(t, engine.PolicyConfig{Name: "unanswered", Limit: 1, Window: time.Hour}).Claim("key", 1),
				}
				claims[1].DryRun = test.dryRun
				for _, want := range test.want {
					got, err := limiter.Take(t.Context(), claims, make([]engine.Decision, 2))
					testenv.Equal(t, "outcome", got, want)
					testenv.Equal(t, "the cause is told", errors.Is(err, test.cause), true)
					synctest.Wait()
				}
				decision, _ := limiter.Store.Inspect(t.Context(), claims[0])
				testenv.Equal(t, "charged", decision.Used, test.charged)
			})
		})
	}
}

func TestHoldKeepsItsSlotUntilSettled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := engine.Limiter{Store: newMemory(t)}
		claim := newPolicy(t, engine.PolicyConfig{Name: "slots", Algorithm: engine.Concurrency{}, Limit: 1}).Claim("key", 1)
		first, _ := limiter.Allow(t.Context(), claim.Policy, "key", 1)
		hold := limiter.Hold(claim, first)
		for range 600 {
			<-time.After(time.Second)
			decision, _ := limiter.Allow(t.Context(), claim.Policy, "key", 1)
			testenv.Equal(t, "slots in use", decision.Used, 1)
			testenv.Equal(t, "admitted", decision.Allowed, false)
		}
		testenv.Check(t, hold.Settle(t.Context(), 0))
		decision, _ := limiter.Allow(t.Context(), claim.Policy, "key", 1)
		testenv.Equal(t, "admitted after the release", decision.Allowed, true)
	})
}

func TestInvalidClaimsAreErrors(t *testing.T) {
	limiter := engine.Limiter{Store: newMemory(t)}
	policy := newPolicy(t, engine.PolicyConfig{Name: "api", Limit: 1, Window: time.Hour})
	for want, claims := range map[string][]engine.Claim{
		"no policy":     {{}},
		"negative":      {policy.Claim("key", -1)},
		"out of bounds": {{Policy: policy, Burst: 1}},
		"claimed twice": {policy.Claim("key", 1), policy.Claim("key", 1)},
		"at most 64":    make([]engine.Claim, 65),
	} {
		outcome, err := limiter.Take(t.Context(), claims, make([]engine.Decision, len(claims)))
		if outcome != engine.Failed || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v and %v, want an error with %q", outcome, err, want)
		}
	}
}

func TestConfigRoundTrips(t *testing.T) {
	for _, config := range []engine.PolicyConfig{
		{Window: time.Hour, Ban: time.Minute}, {Algorithm: engine.Concurrency{}}, {Algorithm: engine.SlidingWindow{}, Window: time.Hour},
		{Algorithm: engine.GCRA{}, Window: time.Hour}, {Algorithm: engine.TokenBucket{}, Window: time.Hour, Burst: 9},
		{Window: time.Hour, Ban: time.Minute, LaterBans: []time.Duration{time.Hour}, BanAfter: 3},
	} {
		config.Name, config.Limit = "api", 5
		policy := newPolicy(t, config)
		testenv.Equal(t, "the policies are equal", reflect.DeepEqual(newPolicy(t, policy.Config()), policy), true)
	}
}
