package memory

import (
	"sync/atomic"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// clock tells Unix time in microseconds from the monotonic clock. That is one
// reading where time.Now makes two, and it steps only when the store lets it.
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

// lag returns how far the system's clock is ahead of this one.
func (c *clock) lag() int64 {
	if c.injected != nil {
		return 0
	}
	now := time.Now()
	return now.UnixMicro() - now.Sub(c.origin).Microseconds() - c.offset.Load()
}

// Steps of the system's clock, in microseconds.
const (
	// A smaller one is only the time between two readings.
	smallestStep = 1000

	// After a smaller step back, keys in use simply wait that much longer.
	largeStepBack = 1_000_000
)

// stepClock follows the system's clock, after a suspend or a correction. One
// goroutine calls it.
func (s *Store) stepClock(step int64) {
	if max(step, -step) < smallestStep {
		return
	}
	if step > -largeStepBack {
		s.clock.offset.Add(step)
		return
	}
	for i := range s.shards {
		s.shards[i].Lock()
		defer s.shards[i].Unlock()
	}
	before := s.clock.now()
	s.clock.offset.Add(step)
	s.sweepHand.Store(0)
	for i := range s.shards {
		s.shards[i].moveBack(before, before+step)
	}
}

// moveBack writes every entry again for an earlier time, with the units and the
// ban that it has left. Otherwise it would stay frozen until the clock got back
// to where it was.
func (s *shard) moveBack(from, to int64) {
	for position := s.count - 1; position >= 0; position-- {
		e := s.at(position)
		p := s.shares.get(e.share).policy.Load()
		// Moving forgets when each unit was taken. After a short step, waiting it out is the smaller error.
		if step := from - to; p == nil || e.rank < rankBan && (step < p.Window()/8 || p.Traits().Logs && step < p.Window()) {
			continue
		}
		var cell engine.Cell
		s.load(e, &cell)
		if e.rank >= rankBan {
			cell = engine.MoveBan(p, cell, from, to)
		} else {
			cell = engine.MoveCounter(p, cell, from, to)
		}
		s.save(e.id, e, p, &cell, e.rank, to)
	}
}
