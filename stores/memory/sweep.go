package memory

import (
	"context"
	"math"
	"time"
)

// sweepStep is how many entries a sweep looks at before it lets requests have the lock.
const sweepStep = 128

func (s *Store) maintain(ctx context.Context) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			s.stepClock(s.clock.lag())
			s.tidy()
		}
	}
}

// tidy drops all that has expired, and then what is over the bound.
func (s *Store) tidy() {
	now := s.clock.now()
	for s.sweepNext(now) || s.overfull() && s.evict(now, nil) {
		continue
	}
	s.shares.prune()
}

// sweepNext sweeps the next shard that may hold expired entries. The sweeper
// and requests share one round each second; false means that it is done.
func (s *Store) sweepNext(now int64) bool {
	second := now / 1_000_000
	first, end := second*shardCount, (second+1)*shardCount
	for {
		hand := s.sweepHand.Load()
		next := max(hand, first)
		if next >= end {
			return false
		}
		if s.sweepHand.CompareAndSwap(hand, next+1) && s.shards[next-first].sweep(uint32(min(second, lastSecond))) {
			return true
		}
	}
}

// sweep removes the entries that expire by a second, and reports whether it had to look.
func (s *shard) sweep(second uint32) bool {
	s.Lock()
	defer s.Unlock()
	if s.earliest > second || s.count == 0 {
		return false
	}
	s.earliest = math.MaxUint32
	// Entries only ever move to lower positions, so going down misses none.
	for position := s.count - 1; position >= 0; position = min(position, s.count) - 1 {
		if e := s.at(position); e.expires <= second {
			s.remove(e.id)
		} else {
			s.earliest = min(s.earliest, e.expires)
		}
		if position%sweepStep == 0 {
			s.Unlock() // a waiting request gets its turn
			s.Lock()
		}
	}
	return true
}
