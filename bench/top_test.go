package bench

import (
	"math/rand/v2"
	"testing"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	registry "github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

// BenchmarkTop times what a request pays for "caddy ratelimit top". Compare it with "rules=1" of BenchmarkHandler.
func BenchmarkTop(b *testing.B) {
	load(b, "http://"+testenv.FreeAddr(b)+" {\n"+rule("name api")+"\n}")
	rule, many := registry.Running().Groups["api"].Rules[0], addresses(1_000_000)
	skewed, zipf := make([]string, len(many)), rand.NewZipf(rand.New(rand.NewPCG(1, 2)), 1.1, 1, 100_000)
	for i := range many {
		many[i] = "ip\x00" + many[i]
	}
	for i := range skewed {
		skewed[i] = many[zipf.Uint64()]
	}
	for name, keys := range map[string][]string{"100 clients": many[:100], "10,000 clients": many[:10_000], "one-off keys": many, "skewed": skewed} {
		b.Run(name, func(b *testing.B) {
			top := observe.Top{Clock: engine.SystemClock{}}
			defer top.Stop()
			for i := 0; b.Loop(); i++ {
				top.Add(observe.Units, keys[i%len(keys)], 1, rule)
			}
		})
	}
}
