// Package memory keeps counters in this process, within a bound.
//
// It is exact for one process, and shares nothing with others. Deciding a known
// key allocates nothing, and state of fixed size holds no pointers, so the
// garbage collector does not walk it. With a file, counters outlive the process.
package memory

import (
	"cmp"
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/dchest/siphash"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// Bounds on the number of keys.
const (
	DefaultMaxKeys = 1_000_000
	MostKeys       = 1_000_000_000
)

const shardCount = 256 // a shard's number is a uint8

// Options configure a [Store].
type Options struct {
	// MaxKeys bounds the store, and defaults to DefaultMaxKeys. A ban counts as
	// a key, and a log as one more for each 128 bytes.
	//
	// Past the bound the store drops expired keys, and then keys of the policy
	// that holds the most. So a policy within an equal share loses none. The
	// least used keys go first and bans last, but room is kept for new keys.
	MaxKeys int

	// OnFull is called at the first eviction, and at the first after an hour
	// without one. It gets the policy that holds the most, which is nil in a
	// store with over 65,535 policies, or if all its keys come from the file. It must not block.
	OnFull func(largest *engine.Policy)

	// File, if set, keeps counters and bans through a restart. It is written by
	// Close and every 30 seconds, and holds digests of keys and the names of bans.
	// Slots are left out. One process at a time can use it, and locks a second file beside it.
	File string

	// OnFileError is told once of each problem with File. The store works on without it.
	OnFileError func(error)

	// Clock replaces the system's clock, for tests.
	Clock func() time.Time
}

// Store is an [engine.Store] in memory.
type Store struct {
	shards  [shardCount]shard
	hashKey [2]uint64
	started sync.Once
	ctx     context.Context // ends at Close
	clock   *clock
	stop    context.CancelFunc
	onFull  func(*engine.Policy)

	maxKeys atomic.Int64

	_            cacheLinePad // what follows changes with each new key
	shares       shares
	evictions    atomic.Uint64
	lastEviction atomic.Int64
	evictHand    atomic.Uint32
	sweepHand    atomic.Int64

	file  file
	texts texts
}

type cacheLinePad [64]byte

// New returns a store, and does not touch its file yet. Close it to stop its sweeper.
func New(options Options) *Store {
	ctx, stop := context.WithCancel(context.Background())
	s := &Store{
		ctx:    ctx,
		file:   file{path: options.File, onError: options.OnFileError},
		texts:  texts{byName: map[string]string{}},
		clock:  newClock(options.Clock),
		stop:   stop,
		onFull: options.OnFull,
	}
	var secret [16]byte
	rand.Read(secret[:])
	s.hashKey = [...]uint64{order.Uint64(secret[:]), order.Uint64(secret[8:])}
	if s.file.onError == nil {
		s.file.onError = func(error) {}
	}
	s.shares.init()
	for i := range s.shards {
		s.shards[i].shares = &s.shares
	}
	s.SetMaxKeys(options.MaxKeys)
	go s.maintain(ctx)
	return s
}

// Close stops the sweeper, and saves the store if it has a file. It never fails.
func (s *Store) Close() error {
	s.stop()
	s.file.mu.Lock()
	defer s.file.mu.Unlock()
	s.releaseFile()
	s.file.started = false
	return nil
}

// SetMaxKeys changes [Options.MaxKeys]. The store shrinks to a lower bound in
// the background.
func (s *Store) SetMaxKeys(maxKeys int) {
	s.maxKeys.Store(int64(min(cmp.Or(max(maxKeys, 0), DefaultMaxKeys), MostKeys)))
}

// Keys returns the size of the store, counted as [Options.MaxKeys] counts it.
func (s *Store) Keys() int64 { return s.shares.weight.Load() }

// MaxKeys returns the bound on [Store.Keys].
func (s *Store) MaxKeys() int64 { return s.maxKeys.Load() }

// Evictions returns how many keys were dropped before they expired.
func (s *Store) Evictions() uint64 { return s.evictions.Load() }

// place is where one claim's record lives.
type place struct {
	id      cellID
	shard   uint8
	counter *entry // nil for a new key; valid while the shard is locked and unchanged
}

// digest has a secret key of its own, so nobody can choose keys that collide.
// It is not hash/maphash, whose seeds cannot be saved.
func (s *Store) digest(key string) (uint64, uint8) {
	s.Start()
	first, second := siphash.Hash128(s.hashKey[0], s.hashKey[1], unsafe.Slice(unsafe.StringData(key), len(key)))
	return first, uint8(second)
}

func placeOf(p *engine.Policy, first uint64, second uint8) place {
	return place{id: cellID(first ^ p.Fingerprint().High), shard: second ^ uint8(p.Fingerprint().Low)}
}

func (s *Store) locate(p *engine.Policy, key string) place {
	first, second := s.digest(key)
	return placeOf(p, first, second)
}

// scratch is the working memory of one call.
type scratch struct {
	records [engine.MaxClaims]engine.Record
	places  [engine.MaxClaims]place
	shards  [engine.MaxClaims]uint8
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// Take implements [engine.Store]. It never fails.
func (s *Store) Take(_ context.Context, claims []engine.Claim, decisions []engine.Decision) error {
	work := scratches.Get().(*scratch)
	if now, grew := s.decide(work, claims, decisions); grew {
		s.shrink(now, work.places[:len(claims)])
	}
	scratches.Put(work) // not after a panic, which can leave a log in it
	return nil
}

func (s *Store) decide(work *scratch, claims []engine.Claim, decisions []engine.Decision) (now int64, grew bool) {
	records, places, shards := work.records[:len(claims)], work.places[:len(claims)], work.shards[:len(claims)]
	for i := range claims {
		places[i] = s.locate(claims[i].Policy, claims[i].Key)
		shards[i] = places[i].shard
	}
	if len(shards) > 1 {
		slices.Sort(shards) // one locking order for all
		shards = slices.Compact(shards)
	}
	for _, number := range shards {
		s.shards[number].Lock()
	}
	defer func() { // a plug-in's algorithm can panic
		for _, number := range shards {
			s.shards[number].Unlock()
		}
	}()

	for i := range claims {
		s.shards[places[i].shard].loadRecord(&places[i], claims[i].Policy, &records[i])
	}
	now = s.clock.now()
	engine.Decide(claims, records, now, decisions)
	for i := range claims {
		if len(shards) < len(claims) {
			// Saving one record can move another's entry in the same shard.
			places[i].counter = s.shards[places[i].shard].find(places[i].id)
		}
		grew = s.shards[places[i].shard].saveRecord(&places[i], &claims[i], &records[i], now, !decisions[i].Allowed) || grew
	}
	return now, grew
}

// Adjust implements [engine.Store]. It never fails.
func (s *Store) Adjust(_ context.Context, adjustment engine.Adjustment) (int64, error) {
	work := scratches.Get().(*scratch)
	at := s.locate(adjustment.Claim.Policy, adjustment.Claim.Key)
	stamp, now, grew := s.apply(&at, &adjustment, &work.records[0])
	if grew {
		s.shrink(now, []place{at})
	}
	scratches.Put(work)
	return stamp, nil
}

func (s *Store) apply(at *place, adjustment *engine.Adjustment, record *engine.Record) (stamp, now int64, grew bool) {
	claim, shard, tally := &adjustment.Claim, &s.shards[at.shard], at.id.tally()
	shard.Lock()
	defer shard.Unlock()
	now = s.clock.now()
	shard.loadRecord(at, claim.Policy, record)
	if adjustment.Settled > 0 {
		shard.load(shard.find(tally), &record.Tally)
	}
	stamp = engine.Apply(adjustment, record, now)
	grew = shard.saveRecord(at, claim, record, now, false)
	if adjustment.Settled > 0 {
		grew = shard.save(tally, shard.find(tally), claim.Policy, &record.Tally, rankOf(claim, record.Tally.Used), now) || grew
	}
	return stamp, now, grew
}

// Inspect implements [engine.Store]. It never fails.
func (s *Store) Inspect(_ context.Context, claim engine.Claim) (engine.Decision, error) {
	return s.inspect(claim, s.locate(claim.Policy, claim.Key)), nil
}

func (s *Store) inspect(claim engine.Claim, at place) engine.Decision {
	shard := &s.shards[at.shard]
	shard.Lock()
	defer shard.Unlock()
	var record engine.Record
	shard.loadRecord(&at, claim.Policy, &record)
	return engine.Inspect(claim, record, s.clock.now())
}

// Reset implements [engine.Store]. It never fails.
func (s *Store) Reset(ctx context.Context, policy *engine.Policy, key string) error {
	return s.ResetID(ctx, policy, s.IDOf(key))
}

var _ engine.Store = (*Store)(nil)
