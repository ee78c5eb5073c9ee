package bench

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/go-redis/redis_rate/v10"
	goredis "github.com/redis/go-redis/v9"
	"github.com/sethvargo/go-limiter/memorystore"
	"github.com/throttled/throttled/v2"
	"github.com/throttled/throttled/v2/store/memstore"
	ulule "github.com/ulule/limiter/v3"
	ululememory "github.com/ulule/limiter/v3/drivers/store/memory"
	ululeredis "github.com/ulule/limiter/v3/drivers/store/redis"
	"golang.org/x/time/rate"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
)

var ctx = context.Background()

func (q quota) perHour() int { return int(time.Hour / q.interval) }

// policy has the longest window, because ours are aligned to the clock, and an hour's could end during a run.
func policy(b *testing.B, algorithm engine.Algorithm, q quota) *engine.Policy {
	config := engine.PolicyConfig{Name: "bench", Algorithm: algorithm, Limit: int64(q.capacity), Window: engine.MaxWindow}
	switch traits := algorithm.Traits(); {
	case traits.Bursts:
		config.Limit, config.Burst, config.Window = int64(q.perHour()), int64(q.capacity), time.Hour
	case traits.Leases:
		config.Window = 0
	}
	p, err := engine.NewPolicy(config)
	testenv.Check(b, err)
	return p
}

func engineOn(b *testing.B, algorithm engine.Algorithm, store func() engine.Store) limiter {
	return engineWith(algorithm.Traits().Name, store, func(q quota) *engine.Policy { return policy(b, algorithm, q) })
}

func prefetching(b *testing.B, algorithm engine.Algorithm, store engine.Store) limiter {
	return engineWith(algorithm.Traits().Name+", prefetch", func() engine.Store { return store }, func(q quota) *engine.Policy {
		config := policy(b, algorithm, q).Config()
		config.Name, config.Prefetch = "ahead", true
		p, err := engine.NewPolicy(config)
		testenv.Check(b, err)
		return p
	})
}

func engineWith(name string, store func() engine.Store, policy func(quota) *engine.Policy) limiter {
	return limiter{name, ours, func(q quota) decide {
		l, p := &engine.Limiter{Store: store(), OnFailure: engine.FailClosed}, policy(q)
		return func(key string) (bool, error) {
			decision, err := l.Allow(ctx, p, key, 1)
			return decision.Allowed, err
		}
	}}
}

func newMemory(b *testing.B) *memory.Store {
	store := memory.New(memory.Options{})
	b.Cleanup(func() { _ = store.Close() })
	return store
}

func engineInMemory(b *testing.B, algorithm engine.Algorithm) limiter {
	return engineOn(b, algorithm, func() engine.Store { return newMemory(b) })
}

func redisRate(client goredis.UniversalClient) limiter {
	return limiter{"go-redis/redis_rate", peer, func(q quota) decide {
		l, limit := redis_rate.NewLimiter(client), redis_rate.Limit{Rate: q.perHour(), Burst: q.capacity, Period: time.Hour}
		return func(key string) (bool, error) {
			result, err := l.Allow(ctx, key, limit)
			return err == nil && result.Allowed > 0, err
		}
	}}
}

func ululeOn(store func() ulule.Store) limiter {
	return limiter{"ulule/limiter", peer, func(q quota) decide {
		l := ulule.New(store(), ulule.Rate{Period: time.Hour, Limit: int64(q.capacity)})
		return func(key string) (bool, error) {
			result, err := l.Get(ctx, key)
			return !result.Reached, err
		}
	}}
}

func ululeRedis(b *testing.B, client *goredis.Client) limiter {
	return ululeOn(func() ulule.Store {
		store, err := ululeredis.NewStore(client)
		testenv.Check(b, err)
		return store
	})
}

func memoryPeers(b *testing.B) []limiter {
	return []limiter{
		{"sethvargo/go-limiter", peer, func(q quota) decide {
			store, err := memorystore.New(&memorystore.Config{Tokens: uint64(q.capacity), Interval: time.Hour})
			testenv.Check(b, err)
			b.Cleanup(func() { _ = store.Close(ctx) })
			return func(key string) (bool, error) {
				_, _, _, allowed, err := store.Take(ctx, key)
				return allowed, err
			}
		}},
		{"throttled", peer, func(q quota) decide {
			store, err := memstore.NewCtx(0)
			testenv.Check(b, err)
			l, err := throttled.NewGCRARateLimiterCtx(store, throttled.RateQuota{MaxRate: throttled.PerHour(q.perHour()), MaxBurst: q.capacity - 1})
			testenv.Check(b, err)
			l.SetMaxCASAttemptsLimit(1 << 30) // by default it fails under contention
			return func(key string) (bool, error) {
				limited, _, err := l.RateLimitCtx(ctx, key, 1)
				return !limited, err
			}
		}},
		ululeOn(ululememory.NewStore),
		{"x/time/rate in a sync.Map", peer, func(q quota) decide {
			var limiters sync.Map
			return func(key string) (bool, error) {
				l, known := limiters.Load(key)
				if !known {
					l, _ = limiters.LoadOrStore(key, rate.NewLimiter(rate.Every(q.interval), q.capacity))
				}
				return l.(*rate.Limiter).Allow(), nil
			}
		}},
	}
}
