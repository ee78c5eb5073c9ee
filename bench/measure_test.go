// Package bench measures ratelimit_engine beside its peers. It is a module of
// its own, so that the peers stay out of the main go.mod.
package bench

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"regexp"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
)

var (
	rounds    = flag.Int("rounds", 7, "how often each contender is measured")
	only      = flag.String("only", "", "measure only the contenders whose names match this regular expression")
	roundTime = flag.Duration("round", 500*time.Millisecond, "the length of a round; HTTP rounds take four times as long")
)

func TestMain(m *testing.M) { testcaddy.Main(m) }

func BenchmarkPeers(b *testing.B) {
	var r report
	b.Run("Redis", r.redis)
	b.Run("Distant", r.distantRedis)
	b.Run("Cluster", r.cluster)
	b.Run("Memory", r.memory)
	b.Run("Footprint", r.footprint)
	b.Run("HTTPMemory", r.httpMemory)
	b.Run("HTTPRedis", r.httpRedis)
	if !b.Failed() {
		r.finish(b)
	}
}

// sample is what one round measures. A figure that does not apply is zero.
type sample struct {
	count    float64
	rate     float64       // a second
	redisCPU time.Duration // for each decision
	p50, p99 time.Duration
	bytes    float64
}

type role int

const (
	ours      role = iota
	peer           // ratios are to the best of these
	bystander      // shown for orientation
)

type contender struct {
	name  string
	role  role
	round func() sample
}

// compare runs the contenders in turn, again and again, and keeps the medians.
func (r *report) compare(work string, contenders ...contender) {
	wanted := regexp.MustCompile(*only)
	contenders = slices.DeleteFunc(contenders, func(c contender) bool { return !wanted.MatchString(c.name) })
	samples := make([][]sample, len(contenders))
	for round := range *rounds + 1 {
		for i := range contenders {
			i = (i + round) % len(contenders)
			runtime.GC()
			if s := contenders[i].round(); round > 0 { // the first warms up
				samples[i] = append(samples[i], s)
			}
		}
	}
	group := comparison{work: work}
	for i, c := range contenders {
		group.results = append(group.results, result{c.name, c.role, sample{
			rate:     median(samples[i], func(s sample) float64 { return s.rate }),
			bytes:    median(samples[i], func(s sample) float64 { return s.bytes }),
			redisCPU: median(samples[i], func(s sample) time.Duration { return s.redisCPU }),
			p50:      median(samples[i], func(s sample) time.Duration { return s.p50 }),
			p99:      median(samples[i], func(s sample) time.Duration { return s.p99 }),
		}})
	}
	r.comparisons = append(r.comparisons, group)
	fmt.Print("\n", group.rows())
}

// onceSettled is for a contender that decides locally for up to a second. It
// measures a round after a second of the same load, so that the round has its
// share of refreshes and refunds, and lets the last ones end before the next contender.
func onceSettled(round func() sample) func() sample {
	return func() sample {
		for start := time.Now(); time.Since(start) < time.Second; {
			round()
		}
		defer time.Sleep(time.Second)
		return round()
	}
}

func median[T float64 | time.Duration](samples []sample, figure func(sample) T) T {
	var values []T
	for _, s := range samples {
		values = append(values, figure(s))
	}
	slices.Sort(values)
	return values[len(values)/2]
}

// decide asks a limiter about one request.
type decide func(key string) (allowed bool, err error)

// drive calls a limiter for one round. An error or a wrong verdict is a fault.
// If timed, it times one call in 16.
func drive(b *testing.B, t traffic, timed bool, limiter decide) sample {
	var (
		stop      atomic.Bool
		group     sync.WaitGroup
		mu        sync.Mutex
		s         sample
		latencies []time.Duration
	)
	start := time.Now()
	for range t.callers {
		group.Go(func() {
			var own []time.Duration
			calls, nextKey := 0, t.source()
			for ; !stop.Load(); calls++ {
				var began time.Time
				if timed && calls%16 == 15 {
					began = time.Now()
				}
				if allowed, err := limiter(nextKey()); allowed == t.spent || err != nil {
					b.Errorf("allowed: %t, error: %v", allowed, err)
					return
				}
				if !began.IsZero() {
					own = append(own, time.Since(began))
				}
			}
			mu.Lock()
			defer mu.Unlock()
			s.count, latencies = s.count+float64(calls), append(latencies, own...)
		})
	}
	time.Sleep(*roundTime)
	stop.Store(true)
	group.Wait()
	s.rate = s.count / time.Since(start).Seconds()
	if slices.Sort(latencies); len(latencies) > 0 {
		s.p50, s.p99 = latencies[len(latencies)/2], latencies[len(latencies)*99/100]
	}
	return s
}

// limiter is a library under test.
type limiter struct {
	name string
	role role
	open func(q quota) decide
}

// quota is a capacity that comes back at one unit in each interval, or at the
// end of a window. Units come back slowly, so keys stay stored.
type quota struct {
	capacity int
	interval time.Duration
}

// checked returns a limiter for a quota, once it has shown that it limits.
func (l limiter) checked(b *testing.B, q quota) decide {
	small, key, admitted := l.open(quota{5, time.Hour}), fmt.Sprint("check", rand.Int()), 0
	for range 10 {
		if allowed, err := small(key); err != nil {
			b.Fatal(err)
		} else if allowed {
			admitted++
		}
	}
	if admitted != 5 {
		b.Fatalf("%s admitted %d under a limit of 5", l.name, admitted)
	}
	return l.open(q)
}
