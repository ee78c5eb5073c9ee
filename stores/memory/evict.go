package memory

import (
	"slices"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// rank is how much is lost if an entry is dropped. Below rankSpent it is the
// share of the limit that was in use at the last charge.
type rank uint8

const (
	rankSpent rank = 200 + iota
	rankRefused
	rankProtected // bans and slots
)

func rankOf(c *engine.Claim, used int64) rank {
	switch {
	case c.Policy.Leases():
		return rankProtected
	case used >= c.Burst:
		return rankSpent
	}
	return rank(used * int64(rankSpent) / c.Burst)
}

// Eviction keeps strictly to the order of classes, and samples within one.
const classCount = 5

func (r rank) class() int {
	if r < rankSpent {
		return int(r / (rankSpent / 2))
	}
	return 2 + int(r-rankSpent)
}

const (
	sampleSize = 16

	// A request that adds to a full store does at most this much work. It is
	// more than the request adds, but for a log that grows: the sweeper sees to that.
	sweepsPerRequest    = 8
	evictionsPerRequest = 4 * engine.MaxClaims
)

func (s *Store) overfull() bool {
	return s.census.weight.Load() > s.maxKeys.Load()
}

// shrink brings the store back within its bound. It spares the records just
// written, or a full store would never count a new client.
func (s *Store) shrink(now int64, spare []place) {
	for sweeps := 0; sweeps < sweepsPerRequest && s.overfull() && s.sweepNext(now); {
		sweeps++
	}
	for evictions := 0; evictions < evictionsPerRequest && s.overfull() && s.evict(spare); {
		evictions++
	}
}

// victim is the best entry to drop among those seen so far.
type victim struct {
	shard   *shard
	id      cellID
	rank    rank
	expires uint32
	seen    int
}

// evict drops one entry of the lowest class, and reports whether there was one.
func (s *Store) evict(spare []place) bool {
	for class := range classCount {
		var v victim
		for visits, first := 0, s.evictHand.Add(1); visits < shardCount; visits++ {
			if int64(v.seen) >= min(sampleSize, s.census.classes[class].Load()) {
				break
			}
			s.shards[uint8(first+uint32(visits))].sample(class, spare, &v)
		}
		if v.shard == nil {
			continue
		}
		v.shard.Lock()
		if e := v.shard.find(v.id); e != nil && e.rank.class() == class && s.overfull() {
			v.shard.remove(v.id)
			s.evictions.Add(1)
		}
		v.shard.Unlock()
		return true
	}
	return false
}

// sample shows v the shard's next entries of a class.
func (s *shard) sample(class int, spare []place, v *victim) {
	s.Lock()
	defer s.Unlock()
	for left := s.classes[class]; left > 0 && v.seen < sampleSize; {
		if s.hand++; s.hand >= s.count {
			s.hand = 0
		}
		e := s.at(s.hand)
		if e.rank.class() != class {
			continue
		}
		left--
		v.seen++
		better := v.shard == nil || e.rank < v.rank || e.rank == v.rank && e.expires < v.expires
		if better && !slices.ContainsFunc(spare, func(p place) bool { return p.id == e.id() }) {
			v.shard, v.id, v.rank, v.expires = s, e.id(), e.rank, e.expires
		}
	}
}
