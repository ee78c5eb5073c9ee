package bench

import (
	"errors"
	"os"
	"path/filepath"
	"runtime/metrics"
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

// lockWaits returns the seconds that all goroutines have ever waited for locks.
func lockWaits() float64 {
	sample := []metrics.Sample{{Name: "/sync/mutex/wait/total:seconds"}}
	metrics.Read(sample)
	return sample[0].Value.Float64()
}

// BenchmarkFile saves and reads 1,000,000 keys. The slowest request during a save
// includes what the system's scheduler does to it, so that is also timed while a
// plain file of the same size is written.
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
				locked := lockWaits()
				saving, slowest := slowestDuring(call, func() { testenv.Check(b, store.Close()) })
				b.ReportMetric((lockWaits()-locked)*1e3, "ms/all-lock-waits")
				saved, err := os.ReadFile(options.File)
				testenv.Check(b, err)
				testenv.LiveHeap()
				_, anyway := slowestDuring(call, func() {
					plain, err := os.Create(options.File + ".plain")
					testenv.Check(b, err)
					_, err = plain.Write(saved)
					testenv.Check(b, errors.Join(err, plain.Sync(), plain.Close()))
				})

				restarted, start := memory.New(options), time.Now()
				restarted.Start()
				b.ReportMetric(time.Since(start).Seconds()*1e3, "ms/read")
				b.ReportMetric(saving.Seconds()*1e3, "ms/save")
				b.ReportMetric(slowest.Seconds()*1e3, "ms/slowest")
				b.ReportMetric(anyway.Seconds()*1e3, "ms/slowest-anyway")
				testenv.Equal(b, "keys", restarted.Keys(), store.Keys())
				b.ReportMetric(float64(len(saved))/1e6, "MB")
				testenv.Check(b, restarted.Close())
				testenv.Check(b, os.Remove(options.File))
			}
		})
	}
}
