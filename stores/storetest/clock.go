package storetest

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// Epoch is where a [Clock] starts. It is a midnight in the future, so that a
// server which expires keys by its own clock keeps them.
var Epoch = time.Date(2080, time.January, 1, 0, 0, 0, 0, time.UTC)

// Clock is an [engine.Clock] that moves only when it is told to. Its zero value is at [Epoch].
type Clock struct {
	elapsed atomic.Int64

	mu     sync.Mutex
	timers []*timer // the earliest first
}

type timer struct {
	clock *Clock
	due   int64
	call  func()
}

// Now returns the clock's time.
func (c *Clock) Now() time.Time { return Epoch.Add(time.Duration(c.elapsed.Load())) }

// Set moves the clock to a time after Epoch, and runs no timer.
func (c *Clock) Set(elapsed time.Duration) { c.elapsed.Store(int64(elapsed)) }

// Advance moves the clock by d. On the way it calls each timer at its time.
func (c *Clock) Advance(d time.Duration) {
	for left := int64(d); ; {
		c.mu.Lock()
		if len(c.timers) == 0 || c.timers[0].due > c.elapsed.Load()+left {
			c.elapsed.Add(left)
			c.mu.Unlock()
			return
		}
		next := c.timers[0]
		step := max(0, next.due-c.elapsed.Load())
		c.elapsed.Add(step)
		c.timers, left = c.timers[1:], left-step
		c.mu.Unlock()
		next.call()
	}
}

// Timers returns how many timers have yet to be called.
func (c *Clock) Timers() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.timers)
}

// AfterFunc implements [engine.Clock].
func (c *Clock) AfterFunc(d time.Duration, f func()) engine.Timer {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := &timer{c, c.elapsed.Load() + int64(d), f}
	at := len(c.timers)
	for at > 0 && c.timers[at-1].due > t.due {
		at--
	}
	c.timers = slices.Insert(c.timers, at, t)
	return t
}

func (t *timer) Stop() bool {
	t.clock.mu.Lock()
	defer t.clock.mu.Unlock()
	at := slices.Index(t.clock.timers, t)
	if at >= 0 {
		t.clock.timers = slices.Delete(t.clock.timers, at, at+1)
	}
	return at >= 0
}
