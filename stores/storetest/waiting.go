package storetest

import (
	"fmt"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// crowd is requests that run while a test moves the clock.
type crowd struct {
	*bench
	mu               sync.Mutex
	started, refused int
	admitted         []time.Duration // when
}

func newCrowd(b *bench) *crowd {
	b.limiter.Queues = &engine.Queues{Clock: &b.Clock}
	return &crowd{bench: b}
}

// send starts requests all at once.
func (c *crowd) send(requests int, claim engine.Claim) {
	c.started += requests
	for range requests {
		go func() {
			outcome, err := c.limiter.Take(c.Context(), []engine.Claim{claim}, make([]engine.Decision, 1))
			c.mu.Lock()
			defer c.mu.Unlock()
			if outcome == engine.Admitted {
				c.admitted = append(c.admitted, c.Now().Sub(Epoch))
			} else if err == nil {
				c.refused++
			}
		}()
	}
}

// await returns once so many requests have been admitted and refused, and all others sleep.
func (c *crowd) await(admitted, refused int) {
	c.Helper()
	for start := time.Now(); ; runtime.Gosched() {
		c.mu.Lock()
		passed, open := len(c.admitted), c.started-len(c.admitted)-c.refused
		c.mu.Unlock()
		if passed == admitted && open == c.started-admitted-refused && c.Timers() == open {
			return
		}
		if passed > admitted || time.Since(start) > time.Minute {
			c.Fatalf("at %v, %d are admitted and %d open: want %d admitted and %d refused", c.Now().Sub(Epoch), passed, open, admitted, refused)
		}
	}
}

// expect moves the clock to each of the times at which a request must pass. All others must be refused at once.
func (c *crowd) expect(times ...time.Duration) {
	c.Helper()
	for _, at := range slices.Compact(slices.Clone(times)) {
		c.Advance(at - c.Now().Sub(Epoch))
		later, _ := slices.BinarySearch(times, at+1)
		c.await(later, c.started-len(times))
	}
	want(c.bench, "the times of admission", fmt.Sprint(c.admitted), fmt.Sprint(times))
}

func testWaiting(t *testing.T, open Open) {
	each(t, open, "of 25, 9 pass at once, 12 are paced and 4 are refused at once", buckets, func(b *bench) {
		c, times := newCrowd(b), make([]time.Duration, 9)
		c.send(25, b.policy(engine.PolicyConfig{Limit: 2, Window: sec, Burst: 9, Wait: 6200 * ms}).Claim("key", 1))
		for n := range time.Duration(12) {
			times = append(times, (n+1)*500*ms)
		}
		c.expect(times...)
	})
	for algorithm, times := range map[engine.Algorithm][]time.Duration{
		engine.FixedWindow{}:    {4 * sec, 4 * sec, 10 * sec, 10 * sec, 20 * sec, 20 * sec},
		engine.SlidingWindow{}:  {4 * sec, 4 * sec, 14 * sec, 14 * sec, 24 * sec, 24 * sec},
		engine.SlidingCounter{}: {4 * sec, 4 * sec, 10*sec + us, 15*sec + us, 20*sec + us, 25*sec + us},
	} {
		each(t, open, "two windows are worth the wait, and a third is not", []engine.Algorithm{algorithm}, func(b *bench) {
			c := newCrowd(b)
			b.Set(4 * sec)
			c.send(8, b.policy(engine.PolicyConfig{Limit: 2, Window: 10 * sec, Wait: 22 * sec}).Claim("key", 1))
			c.expect(times...)
		})
	}
	each(t, open, "a slot is handed on", []engine.Algorithm{engine.Concurrency{}}, func(b *bench) {
		c, claim := newCrowd(b), b.policy(engine.PolicyConfig{Limit: 2, Wait: sec}).Claim("key", 1)
		b.limiter.Holds = &engine.Holds{Clock: new(Clock)}
		elsewhere := engine.Limiter{Store: b.limiter.Store, Holds: b.limiter.Holds}
		here, there := b.limiter.Hold(claim, b.admits(claim)), elsewhere.Hold(claim, b.admits(claim))
		c.send(3, claim)
		c.await(0, 0)
		b.check(here.Settle(b.Context(), 0))
		c.await(1, 0)
		b.check(there.Settle(b.Context(), 0))
		b.Advance(100 * ms)
		c.await(2, 0)
		b.Advance(900 * ms)
		c.await(2, 1)
	})
	each(t, open, "only a final refusal starts a ban", windowed, func(b *bench) {
		c, claim := newCrowd(b), b.policy(engine.PolicyConfig{Limit: 1, Window: 10 * sec, Wait: time.Minute, Queue: 2, Ban: time.Hour}).Claim("key", 1)
		c.send(3, claim)
		c.await(1, 0)
		want(b, "banned while two wait", b.inspect(claim).BannedFor, 0)
		d := b.refuses(claim)
		want(b, "the answer to one too many", [...]time.Duration{d.BannedFor, d.RetryAfter}, [...]time.Duration{time.Hour, time.Hour})
		b.Advance(sec)
		c.await(1, 2) // those that waited are banned too
	})
}
