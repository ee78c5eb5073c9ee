package observe

import (
	"hash/maphash"
	"sync"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

const (
	quietPeriod = 10 * time.Second
	perSecond   = 100
)

// Sampler picks a key's first refusal in any 10 seconds, and at most 100 in any
// second. Its memory is fixed.
type Sampler struct {
	Clock engine.Clock

	mu     sync.Mutex
	picks  [perSecond * int(quietPeriod/time.Second)]pick // a ring, which spans a quiet period at least
	next   int
	latest map[uint64]time.Time

	banSecond         time.Time
	bans, skippedBans int
}

type pick struct {
	id uint64
	at time.Time
}

var seed = maphash.MakeSeed()

// Pick reports whether to log a refusal. Dry runs get half the budget, so that
// they never push real refusals out.
func (s *Sampler) Pick(policy, key string, dryRun bool) bool {
	id, budget, now := maphash.Comparable(seed, [2]string{policy, key}), perSecond, s.Clock.Now()
	if dryRun {
		budget /= 2
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	recent := s.picks[(s.next+len(s.picks)-budget)%len(s.picks)]
	if now.Before(recent.at.Add(time.Second)) || now.Before(s.latest[id].Add(quietPeriod)) {
		return false
	}
	if s.latest == nil {
		s.latest = map[uint64]time.Time{}
	}
	if oldest := s.picks[s.next]; s.latest[oldest.id].Equal(oldest.at) {
		delete(s.latest, oldest.id)
	}
	s.picks[s.next], s.latest[id], s.next = pick{id, now}, now, (s.next+1)%len(s.picks)
	return true
}
