package bench

import (
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
)

// slowestDuring calls a limiter without pause while something runs. It returns how
// long that took, and the slowest call.
func slowestDuring(call func(i int), during func()) (took, slowest time.Duration) {
	var stop atomic.Bool
	var caller sync.WaitGroup
	caller.Go(func() {
		for i := 0; !stop.Load(); i++ {
			start := time.Now()
			call(i)
			slowest = max(slowest, time.Since(start))
		}
	})
	start := time.Now()
	during()
	took = time.Since(start)
	stop.Store(true)
	caller.Wait()
	return took, slowest
}

// BenchmarkFile saves and reads 1,000,000 keys. For comparison it also times the
// slowest request while the other core is merely busy.
func BenchmarkFile(b *testing.B) {
	keys := addresses(memory.DefaultMaxKeys)
	for _, algorithm := range []engine.Algorithm{engine.FixedWindow{}, engine.SlidingWindow{}} {
		b.Run(algorithm.Traits().Name, func(b *testing.B) {
			options, p := memory.Options{File: filepath.Join(b.TempDir(), "counters")}, policy(b, algorithm, memoryQuota)
			for b.Loop() {
				store := memory.New(options)
				for _, key := range keys {
					admit(b, &engine.Limiter{Store: store}, p, key, 1)
				}
				call := func(i int) { admit(b, &engine.Limiter{Store: store}, p, keys[i%len(keys)], 0) }
				testenv.LiveHeap()
				saving, slowest := slowestDuring(call, func() { testenv.Check(b, store.Close()) })
				_, anyway := slowestDuring(call, func() {
					for start := time.Now(); time.Since(start) < saving; {
						continue
					}
				})

				restarted, start := memory.New(options), time.Now()
				restarted.Start()
				b.ReportMetric(time.Since(start).Seconds()*1e3, "ms/read")
				b.ReportMetric(saving.Seconds()*1e3, "ms/save")
				b.ReportMetric(slowest.Seconds()*1e3, "ms/slowest")
				b.ReportMetric(anyway.Seconds()*1e3, "ms/slowest-anyway")
				testenv.Equal(b, "keys", restarted.Keys(), store.Keys())
				info, err := os.Stat(options.File)
				testenv.Check(b, err)
				b.ReportMetric(float64(info.Size())/1e6, "MB")
				testenv.Check(b, restarted.Close())
				testenv.Check(b, os.Remove(options.File))
			}
		})
	}
}
