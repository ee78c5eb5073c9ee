// Package manual has the bans and overrides that an operator has set by hand.
//
// Each node keeps the whole table, so a request needs no call. The nodes and the
// stores merge their copies, and the latest change to an entry wins. So the table
// outlives any one of them.
package manual

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// MaxEntries bounds the running bans and overrides together.
const MaxEntries = 100_000

// ErrFull is for an entry past [MaxEntries].
var ErrFull = fmt.Errorf("%d bans and overrides by hand are running, which is the most: remove some, or ban a whole network", MaxEntries)

// Table is one node's copy.
type Table struct {
	clock   engine.Clock
	local   Replica
	loading sync.Once

	buckets  [bucketCount]atomic.Pointer[bucket]
	contents atomic.Pointer[Contents] // nil until it is loaded

	mu     sync.Mutex
	counts counts
}

// counts are those of the running entries.
type counts struct {
	keyBans, overrides int
	networks           [2][129]int // by family and length
}

// Contents says what a table holds, so that a request looks for nothing else.
type Contents struct {
	Bans, KeyBans, Overrides int

	lengths [2][]int // of the banned networks, by family
}

// HasNetworks reports whether any address is banned.
func (c *Contents) HasNetworks() bool { return c.Bans > c.KeyBans }

// NewTable returns a table that is kept in a store of this node. It reads that at its first use.
func NewTable(clock engine.Clock, local Replica) *Table {
	t := &Table{clock: clock, local: local}
	for i := range t.buckets {
		t.buckets[i].Store(emptyBucket)
	}
	return t
}

// Contents is as cheap as reading a variable.
func (t *Table) Contents() *Contents {
	if contents := t.contents.Load(); contents != nil {
		return contents
	}
	t.loading.Do(t.load)
	return t.contents.Load()
}

func family(address netip.Addr) int { return address.BitLen() / 128 }

// replace needs the lock.
func (t *Table) replace(number int, entries []*Entry) *bucket {
	b := newBucket(entries, t.clock.Now())
	t.counts.add(t.buckets[number].Swap(b), -1)
	if t.counts.add(b, 1); t.contents.Load() != nil {
		t.contents.Store(t.counts.contents())
	}
	return b
}

func (c *counts) add(b *bucket, step int) {
	for target, entries := range b.running {
		for _, e := range entries {
			switch {
			case e.Override:
				c.overrides += step
			case target.Network.IsValid():
				c.networks[family(target.Network.Addr())][target.Network.Bits()] += step
			default:
				c.keyBans += step
			}
		}
	}
}

func (c *counts) contents() *Contents {
	contents := &Contents{Bans: c.keyBans, KeyBans: c.keyBans, Overrides: c.overrides}
	for family := range c.networks {
		for length, count := range c.networks[family] {
			if count > 0 {
				contents.Bans, contents.lengths[family] = contents.Bans+count, append(contents.lengths[family], length)
			}
		}
	}
	return contents
}

// expire needs the lock.
func (t *Table) expire() {
	now := t.clock.Now()
	for number := range t.buckets {
		if b := t.buckets[number].Load(); b != emptyBucket && !b.changes.After(now) {
			t.replace(number, slices.Clone(b.all))
		}
	}
}

// Of returns the running entries of a target.
func (t *Table) Of(target Target) (entries []*Entry) {
	for _, e := range t.buckets[target.bucket()].Load().running[target] {
		if e.Until.After(t.clock.Now()) {
			entries = append(entries, e)
		}
	}
	return entries
}

// All returns the running entries, the newest first.
func (t *Table) All() (entries []*Entry) {
	t.Contents()
	now := t.clock.Now()
	for number := range t.buckets {
		for _, e := range t.buckets[number].Load().all {
			if e.Until.After(now) {
				entries = append(entries, e)
			}
		}
	}
	slices.SortFunc(entries, newestFirst)
	return entries
}

// SetTogether returns the running entries that one call of [Table.Set] has started with one.
func (t *Table) SetTogether(e *Entry) (entries []*Entry) {
	for number := range t.buckets {
		for _, other := range t.buckets[number].Load().all {
			if other.Until.Equal(e.Until) && other.Name == e.Name && other.Rule == e.Rule && other.Override == e.Override {
				entries = append(entries, other)
			}
		}
	}
	return entries
}

// Covering returns the running bans of the networks that hold all of a network.
func (t *Table) Covering(network netip.Prefix) (bans []*Entry) {
	for _, length := range t.Contents().lengths[family(network.Addr())] {
		if length <= network.Bits() {
			bans = append(bans, t.Of(Target{Network: netip.PrefixFrom(network.Addr(), length).Masked()})...)
		}
	}
	return bans
}

// LongestBan returns the ban among some entries that shuts a client out of a rule for longest, or nil.
func LongestBan(entries []*Entry, rule string) (longest *Entry) {
	for _, e := range entries {
		if !e.Override && (e.Rule == "" || e.Rule == rule) && (longest == nil || e.Until.After(longest.Until)) {
			longest = e
		}
	}
	return longest
}

// Left returns the time until an entry ends.
func (t *Table) Left(e *Entry) time.Duration {
	return max(e.Until.Sub(t.clock.Now()), time.Microsecond)
}

// Set starts entries that last for a duration, all or none. Each replaces the one
// for its target and rule, and a duration of 0 removes that. [Table.Sync] tells the stores.
func (t *Table) Set(duration time.Duration, entries ...Entry) (set []*Entry, _ error) {
	t.Contents()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.expire()
	total := t.contents.Load().Bans + t.counts.overrides
	for i := range entries {
		if !slices.ContainsFunc(t.Of(entries[i].Target), func(e *Entry) bool { return e.slot() == entries[i].slot() }) {
			total++
		}
	}
	if total > MaxEntries && duration > 0 {
		return nil, ErrFull
	}
	now := t.clock.Now().Truncate(time.Microsecond)
	for _, e := range entries {
		b := t.buckets[e.bucket()].Load()
		e.Since, e.Until = now, now.Add(duration)
		if e.keep = e.Until; duration == 0 {
			e.Until = time.UnixMicro(0) // ended on every clock
		}
		for _, earlier := range b.all {
			if earlier.slot() == e.slot() { // it may come from a node whose clock is ahead
				e.Since, e.keep = later(e.Since, earlier.Since.Add(time.Microsecond)), later(e.keep, earlier.keep)
			}
		}
		set = append(set, decode(e.encode()))
		t.replace(e.bucket(), append(slices.Clone(b.all), set[len(set)-1]))
	}
	return set, nil
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
