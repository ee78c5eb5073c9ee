package observe

import (
	"cmp"
	"hash/maphash"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

const (
	// A Top has the running minute, and this many whole ones.
	topMinutes = 5

	// Each minute has this many sets of counters, for units and again for refusals.
	topSets = 512
	setSize = 8
)

// Client is a key as it may be shown.
type Client struct {
	ID   engine.KeyID
	Name string
}

// Namer finds a key's [Client].
type Namer interface {
	ClientOf(key string) Client
}

// Top finds a rule's heaviest and most refused clients of the last five minutes, in fixed memory.
//
// It is the Space-Saving algorithm, on small sets that a key's hash chooses: a
// new key takes the place of its set's lightest, and that count bounds what it may have had before.
type Top struct {
	Clock engine.Clock

	running atomic.Pointer[minute] // nil until a minute's first request

	mu    sync.Mutex
	past  [topMinutes]*minute // the latest first
	timer engine.Timer        // nil while there is nothing to forget
}

// Measure is what a [Top] counts.
type Measure int

// The measures.
const (
	Units Measure = iota
	Refusals
)

// minute has nil for a set that no key has used.
type minute [2][topSets]atomic.Pointer[counterSet]

type counterSet struct {
	sync.Mutex
	hashes  [setSize]uint64
	most    [setSize]int64 // that each key can have had
	missed  [setSize]int64 // how much of that was before it took its place
	clients [setSize]*Client
	dropped int64 // the most that a key without a place can have had
}

// Add counts an amount for a key.
func (t *Top) Add(measure Measure, key string, amount int64, namer Namer) {
	if amount <= 0 {
		return
	}
	m := t.running.Load()
	if m == nil {
		m = t.beginMinute()
	}
	hash := maphash.String(seed, key)
	place := &m[measure][hash%topSets]
	if place.Load() == nil {
		place.CompareAndSwap(nil, new(counterSet))
	}
	s := place.Load()
	s.Lock()
	defer s.Unlock()
	at := slices.Index(s.hashes[:], hash)
	isKnown := at >= 0
	if !isKnown {
		at = slices.Index(s.most[:], slices.Min(s.most[:]))
		s.hashes[at], s.missed[at], s.dropped, s.clients[at] = hash, s.most[at], s.most[at], nil
	}
	s.most[at] = min(s.most[at]+amount, 1<<56)
	// Naming is the slow part, so it waits until a key stands out from a flood.
	if s.clients[at] == nil && (isKnown || amount > s.missed[at]) {
		s.clients[at] = new(namer.ClientOf(key))
	}
}

func (t *Top) beginMinute() *minute {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.running.Load() == nil {
		t.running.Store(new(minute))
	}
	if t.timer == nil {
		t.timer = t.Clock.AfterFunc(time.Minute, t.endMinute)
	}
	return t.running.Load()
}

func (t *Top) endMinute() {
	t.mu.Lock()
	defer t.mu.Unlock()
	copy(t.past[1:], t.past[:])
	t.past[0] = t.running.Swap(nil)
	if t.timer = nil; t.past != [topMinutes]*minute{} {
		t.timer = t.Clock.AfterFunc(time.Minute, t.endMinute)
	}
}

// Stop is for a rule that is gone. Its timer would keep it in memory for minutes.
func (t *Top) Stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.timer != nil {
		t.timer.Stop()
	}
}

// Count is what a client has had of each [Measure]. The true figure is at least
// Least, and at most Error more.
type Count struct {
	Client
	Least, Error [2]int64
}

// Counts returns every client that stands out, in no order. unlisted is the most that any other can have had.
func (t *Top) Counts() (counts []*Count, unlisted [2]int64) {
	t.mu.Lock()
	minutes := append([]*minute{t.running.Load()}, t.past[:]...)
	t.mu.Unlock()
	byHash := map[uint64]*Count{}
	var dropped [2][topSets]int64 // over all minutes
	for _, m := range slices.DeleteFunc(minutes, func(m *minute) bool { return m == nil }) {
		for measure := range m {
			for number := range m[measure] {
				dropped[measure][number] += m[measure][number].Load().addTo(byHash, measure)
			}
		}
	}
	unlisted = [2]int64{slices.Max(dropped[Units][:]), slices.Max(dropped[Refusals][:])}
	for hash, count := range byHash {
		for measure := range count.Error {
			if count.Error[measure] += dropped[measure][hash%topSets]; count.Client == (Client{}) {
				unlisted[measure] = max(unlisted[measure], count.Least[measure]+count.Error[measure])
			}
		}
	}
	return slices.DeleteFunc(slices.Collect(maps.Values(byHash)), func(c *Count) bool { return c.Client == Client{} }), unlisted
}

// NameOf returns the name of a client that stands out, or "".
func (t *Top) NameOf(id engine.KeyID) string {
	counts, _ := t.Counts()
	if at := slices.IndexFunc(counts, func(c *Count) bool { return c.ID == id }); at >= 0 {
		return counts[at].Name
	}
	return ""
}

// addTo adds a set's counts, and returns its dropped. A key's error is entered as its difference from that.
func (s *counterSet) addTo(byHash map[uint64]*Count, measure int) (dropped int64) {
	if s == nil {
		return 0
	}
	s.Lock()
	defer s.Unlock()
	for at, hash := range s.hashes {
		if s.most[at] == 0 {
			continue
		}
		count := cmp.Or(byHash[hash], new(Count))
		if byHash[hash] = count; s.clients[at] != nil {
			count.Client = *s.clients[at]
		}
		count.Least[measure] += s.most[at] - s.missed[at]
		count.Error[measure] += s.missed[at] - s.dropped
	}
	return s.dropped
}
