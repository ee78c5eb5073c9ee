package bench

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/redis"
)

var redisQuota = quota{50_000_000, time.Minute}

func newRedis(b *testing.B, options redis.Options) *redis.Store {
	store, err := redis.New(options)
	testenv.Check(b, err)
	b.Cleanup(func() { _ = store.Close() })
	return store
}

func engineOnRedis(b *testing.B, algorithm engine.Algorithm, options redis.Options) limiter {
	store := newRedis(b, options)
	return engineOn(b, algorithm, func() engine.Store { return store })
}

// peerClient has a connection for each caller, which is the peers' best setting.
func peerClient(b *testing.B, addr string) *goredis.Client {
	client := goredis.NewClient(&goredis.Options{Addr: addr, PoolSize: 256})
	b.Cleanup(func() { _ = client.Close() })
	return client
}

func cpuOf(servers []*redistest.Server) (total float64) {
	for _, server := range servers {
		for _, field := range []string{"used_cpu_sys", "used_cpu_user"} {
			seconds, _ := strconv.ParseFloat(server.Info(field), 64)
			total += seconds
		}
	}
	return total
}

// withRedisCPU adds to a round what it cost the servers.
func withRedisCPU(servers []*redistest.Server, round func() sample) func() sample {
	return func() sample {
		before := cpuOf(servers)
		s := round()
		s.redisCPU = time.Duration((cpuOf(servers) - before) / s.count * float64(time.Second))
		return s
	}
}

func decidesLocally(name string, role role, t traffic) bool {
	return role == ours && (t.spent || strings.HasSuffix(name, "prefetch"))
}

func (r *report) onRedis(b *testing.B, work string, servers []*redistest.Server, t traffic, limiters ...limiter) {
	for _, server := range servers {
		server.Do("flushall")
	}
	var contenders []contender
	for _, l := range limiters {
		var decide decide
		if t.spent {
			decide = l.checked(b, quota{1, time.Hour})
			for _, key := range t.keys {
				_, _ = decide(key) // drive checks the verdicts
			}
		} else {
			decide = l.checked(b, redisQuota)
		}
		round := withRedisCPU(servers, func() sample { return drive(b, t, true, decide) })
		if decidesLocally(l.name, l.role, t) {
			round = onceSettled(round)
		}
		contenders = append(contenders, contender{l.name, l.role, round})
	}
	r.compare(work, contenders...)
}

func (r *report) redis(b *testing.B) {
	server := redistest.Start(b)
	r.redisVersion = server.Info("redis_version")
	options, client, keys := redis.Options{Addresses: []string{server.Addr}}, peerClient(b, server.Addr), addresses(100_000)
	peers := append([]limiter{redisRate(client), ululeRedis(b, client)}, pipelinedPeers(b, server)...)
	fixed, gcra := engineOnRedis(b, engine.FixedWindow{}, options), engineOnRedis(b, engine.GCRA{}, options)
	ahead := []limiter{fixed, prefetching(b, engine.FixedWindow{}, newRedis(b, options)), prefetching(b, engine.GCRA{}, newRedis(b, options))}
	run := func(name, work string, t traffic, ours ...limiter) {
		b.Run(name, func(b *testing.B) {
			r.onRedis(b, "Redis, "+work, []*redistest.Server{server}, t, slices.Concat(ours, peers)...)
		})
	}
	run("many", "100,000 keys, 256 callers", traffic{callers: 256, keys: keys}, fixed, gcra, engineOnRedis(b, engine.SlidingWindow{}, options))
	run("few", "100,000 keys, 8 callers", traffic{callers: 8, keys: keys}, fixed, gcra)
	run("lone", "100,000 keys, one caller", traffic{callers: 1, keys: keys}, fixed, gcra)
	run("skewed256", "skewed keys, 256 callers", traffic{callers: 256, keys: keys, skewed: true}, ahead...)
	run("skewed8", "skewed keys, 8 callers", traffic{callers: 8, keys: keys, skewed: true}, ahead...)
	run("hot", "one key, 256 callers", traffic{callers: 256, keys: keys[:1]}, fixed)
	run("flood", "1,000 keys over their limit, 256 callers", traffic{callers: 256, keys: keys[:1000], spent: true}, fixed)
}

// oneMillisecondAway returns the address of a proxy that adds that much to each round trip.
func oneMillisecondAway(b *testing.B, server *redistest.Server) string {
	proxy := redistest.StartProxy(b, server.Addr)
	proxy.SetDelay(time.Millisecond)
	return proxy.Addr
}

func (r *report) distantRedis(b *testing.B) {
	server := redistest.Start(b)
	addr := oneMillisecondAway(b, server)
	for _, callers := range []int{8, 256} {
		r.onRedis(b, fmt.Sprintf("Redis 1 ms away, %d callers", callers), []*redistest.Server{server}, traffic{callers: callers, keys: addresses(100_000)},
			engineOnRedis(b, engine.GCRA{}, redis.Options{Addresses: []string{addr}}), redisRate(peerClient(b, addr)))
	}
}

func (r *report) cluster(b *testing.B) {
	nodes := redistest.StartCluster(b)
	client := goredis.NewClusterClient(&goredis.ClusterOptions{Addrs: redistest.Addrs(nodes), PoolSize: 256})
	b.Cleanup(func() { _ = client.Close() })
	r.onRedis(b, "Cluster of three, 256 callers, 100,000 keys", nodes, traffic{callers: 256, keys: addresses(100_000)},
		engineOnRedis(b, engine.GCRA{}, redis.Options{Addresses: redistest.Addrs(nodes), Cluster: true}), redisRate(client))
}
