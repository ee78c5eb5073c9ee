package memory

import (
	"sync/atomic"
	"time"
)

// clock tells Unix time in microseconds from the monotonic clock. That is one
// reading where time.Now makes two, and it never steps back.
type clock struct {
	injected func() time.Time
	origin   time.Time
	offset   atomic.Int64 // Unix time at origin
}

func newClock(injected func() time.Time) *clock {
	c := &clock{injected: injected, origin: time.Now()}
	c.offset.Store(c.origin.UnixMicro())
	return c
}

func (c *clock) now() int64 {
	if c.injected != nil {
		return c.injected().UnixMicro()
	}
	return c.offset.Load() + time.Since(c.origin).Microseconds()
}

// catchUp follows the wall clock when it has jumped ahead, as after a suspend.
// One goroutine calls it.
func (c *clock) catchUp() {
	now := time.Now()
	if offset := now.UnixMicro() - now.Sub(c.origin).Microseconds(); offset > c.offset.Load()+1000 {
		c.offset.Store(offset)
	}
}
