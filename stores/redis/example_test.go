package redis_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/redis"
)

// Nothing listens at this address, so the limiter stands in with local memory.
func Example() {
	store, err := redis.New(redis.Options{Addresses: []string{"unix:///nonexistent/redis.sock"}})
	if err != nil {
		log.Fatal(err)
	}
	policy, err := engine.NewPolicy(engine.PolicyConfig{Name: "api", Algorithm: engine.GCRA{}, Limit: 1, Window: time.Hour})
	if err != nil {
		log.Fatal(err)
	}
	limiter := engine.Limiter{Store: store, OnFailure: engine.FailLocal, Local: memory.New(memory.Options{})}

	for range 2 {
		decision, err := limiter.Allow(context.Background(), policy, "alice", 1)
		fmt.Println("allowed:", decision.Allowed, "Redis failed:", err != nil)
	}
	if err := store.Close(); err != nil {
		log.Fatal(err)
	}
	// Output:
	// allowed: true Redis failed: true
	// allowed: false Redis failed: true
}
