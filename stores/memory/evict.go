package memory

import (
	"slices"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// rank is how much is lost if an entry is dropped. Below rankSpent it is the
// part of the limit that was in use at the last charge.
type rank uint8

const (
	rankSpent rank = 200 + iota
	rankRefused
	rankSlots
	rankBan
	rankWarned // a ban's cell that counts refusals, while no ban runs
)

func rankOf(c *engine.Claim, used int64) rank {
	switch {
	case c.Policy.Leases():
		return rankSlots
	case used >= c.Burst:
		return rankSpent
	}
	return rank(used * int64(rankSpent) / c.Burst)
}

// The classes are: under half used, over half used, spent, refused, and bans or slots.
const classCount = 5

func (r rank) class() int {
	if r < rankSpent {
		return int(r / (rankSpent / 2))
	}
	if r == rankWarned {
		r = rankRefused
	}
	return min(2+int(r-rankSpent), classCount-1)
}

const (
	// The victim is the best of this many entries, or of those that a scan of
	// scanSize entries has found.
	sampleSize = 16
	scanSize   = 1024

	// A request that adds to a full store does at most this much work. It is
	// more than the request adds, but for a log that grows: the sweeper sees to that.
	sweepsPerRequest    = 8
	evictionsPerRequest = 4 * engine.MaxClaims

	// OnFull is called again after this many microseconds without an eviction.
	fullQuietPeriod = int64(time.Hour / time.Microsecond)
)

func (s *Store) overfull() bool {
	return s.shares.weight.Load() > s.maxKeys.Load()
}

// shrink brings the store back within its bound. It spares the records just written.
func (s *Store) shrink(now int64, spare []place) {
	for sweeps := 0; sweeps < sweepsPerRequest && s.overfull() && s.sweepNext(now); {
		sweeps++
	}
	for evictions := 0; evictions < evictionsPerRequest && s.overfull() && s.evict(now, spare); {
		evictions++
	}
}

// evict drops one entry, and reports whether there was one to drop.
//
// The policy that holds the most pays, so a flood pushes out its own keys. It
// pays from its lowest class that has over an eighth of its entries. That
// eighth is the room in which new clients can work their way up to the limit,
// however many limited ones there are.
func (s *Store) evict(now int64, spare []place) bool {
	number := s.shares.largest()
	share := s.shares.get(number)
	for _, room := range [...]int64{share.entries() / 8, 0} {
		for class := range classCount {
			search := victimSearch{number: number, share: share, class: class, spare: spare, unseen: share.classes[class].Load()}
			if search.unseen <= room {
				continue
			}
			for i, first := uint32(0), s.evictHand.Add(1); i < shardCount && !search.done(); i++ {
				search.scan(&s.shards[uint8(first+i)])
			}
			if search.shard != nil {
				s.drop(&search, now)
				return true
			}
		}
	}
	return false
}

func (s *Store) drop(v *victimSearch, now int64) {
	v.shard.Lock()
	e := v.shard.find(v.id)
	evicted := e != nil && e.rank.class() == v.class && s.overfull()
	if evicted {
		v.shard.remove(v.id)
	}
	v.shard.Unlock()
	if !evicted {
		return
	}
	s.evictions.Add(1)
	if now-s.lastEviction.Swap(now) >= fullQuietPeriod && s.onFull != nil {
		s.onFull(v.share.policy.Load())
	}
}

// victimSearch looks for the entry to drop from one class of one share.
type victimSearch struct {
	number uint16
	share  *share
	class  int
	spare  []place

	unseen        int64
	seen, scanned int

	// The best victim so far. The lowest loss is that of an old entry, then of
	// a low rank, then of an early expiry.
	shard *shard
	id    cellID
	loss  uint64
}

const lossOfNew = 1 << 40

func (v *victimSearch) done() bool {
	return v.unseen == 0 || v.shard != nil && v.loss < lossOfNew && (v.seen >= sampleSize || v.scanned >= scanSize)
}

// scan looks at a shard's entries, from where the last scan stopped.
func (v *victimSearch) scan(s *shard) {
	s.Lock()
	defer s.Unlock()
	for left := s.count; left > 0 && !v.done(); left-- {
		if s.hand++; s.hand >= s.count {
			s.hand = 0
		}
		e := s.at(s.hand)
		if v.scanned++; e.share != v.number || e.rank.class() != v.class {
			continue
		}
		v.seen, v.unseen = v.seen+1, v.unseen-1
		loss := uint64(e.rank)<<32 | uint64(e.expires)
		if v.share.isNew(e) {
			loss |= lossOfNew
		}
		if (v.shard == nil || loss < v.loss) && !slices.ContainsFunc(v.spare, func(p place) bool { return p.id == e.id }) {
			v.shard, v.id, v.loss = s, e.id, loss
		}
	}
}
