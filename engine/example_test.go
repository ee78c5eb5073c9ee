package engine_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
)

func Example() {
	policy, err := engine.NewPolicy(engine.PolicyConfig{Name: "api", Algorithm: engine.GCRA{}, Limit: 2, Window: time.Hour})
	if err != nil {
		log.Fatal(err)
	}
	limiter := engine.Limiter{Store: memory.New(memory.Options{})}

	for range 3 {
		decision, _ := limiter.Allow(context.Background(), policy, "alice", 1)
		fmt.Println(decision.Allowed, decision.Remaining, decision.RetryAfter.Round(time.Minute))
	}
	// Output:
	// true 1 0s
	// true 0 0s
	// false 0 30m0s
}

// Reserve an estimate, and settle it when the real cost is known.
func ExampleLimiter_Hold() {
	policy, err := engine.NewPolicy(engine.PolicyConfig{Name: "tokens", Algorithm: engine.SlidingWindow{}, Limit: 5000, Window: time.Hour})
	if err != nil {
		log.Fatal(err)
	}
	ctx, limiter := context.Background(), engine.Limiter{Store: memory.New(memory.Options{})}

	claim := policy.Claim("alice", 1000)
	claim.Reserve = true
	decisions := make([]engine.Decision, 1)
	if outcome, err := limiter.Take(ctx, []engine.Claim{claim}, decisions); outcome != engine.Admitted {
		log.Fatal(outcome, err)
	}
	fmt.Println(decisions[0].Remaining)

	if err := limiter.Hold(claim, decisions[0]).Settle(ctx, 120); err != nil {
		log.Fatal(err)
	}
	decision, _ := limiter.Store.Inspect(ctx, claim)
	fmt.Println(decision.Remaining)
	// Output:
	// 4000
	// 4880
}
