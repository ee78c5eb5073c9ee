package manual

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/storetest"
)

func newStore(t *testing.T) *memory.Store {
	store := memory.New(memory.Options{})
	t.Cleanup(func() { _ = store.Close() })
	return store
}

func keyBan(key int) Entry { return Entry{Target: Target{ID: engine.DigestOf(fmt.Sprint(key))}} }

func set(t *testing.T, table *Table, duration time.Duration, entries ...Entry) {
	t.Helper()
	_, err := table.Set(duration, entries...)
	testenv.Check(t, err)
}

func syncAll(t *testing.T, shared Replica, tables ...*Table) {
	for range 2 {
		for _, table := range tables {
			testenv.Check(t, table.Sync(t.Context(), shared))
		}
	}
}

func TestNetworksCoverTheirAddresses(t *testing.T) {
	var clock storetest.Clock
	table := NewTable(&clock, newStore(t))
	for network, length := range map[string]time.Duration{"203.0.113.0/24": time.Hour, "203.0.113.7/32": time.Minute, "2001:db8::/32": time.Hour} {
		set(t, table, length, Entry{Target: Target{Network: netip.MustParsePrefix(network)}})
	}
	for network, want := range map[string]int{"203.0.113.7/32": 2, "203.0.113.8/32": 1, "203.0.0.0/16": 0, "203.0.114.7/32": 0, "2001:db8:1::/64": 1, "::/0": 0} {
		testenv.Equal(t, network, len(table.Covering(netip.MustParsePrefix(network))), want)
	}
	clock.Advance(time.Hour)
	testenv.Equal(t, "after their end", len(table.Covering(netip.MustParsePrefix("203.0.113.7/32"))), 0)
}

func TestWhatWasRemovedOrShortenedDoesNotComeBack(t *testing.T) {
	var clock storetest.Clock
	shared := newStore(t)
	a, away := NewTable(&clock, newStore(t)), NewTable(&clock, newStore(t))
	set(t, a, 24*time.Hour, keyBan(1), keyBan(2), keyBan(3))
	syncAll(t, shared, a, away)
	set(t, a, 0, keyBan(1))
	set(t, a, time.Minute, keyBan(2))
	clock.Advance(23 * time.Hour)
	syncAll(t, shared, a)
	syncAll(t, shared, away, a)
	testenv.Equal(t, "running bans", fmt.Sprint(len(a.All()), len(away.All())), "1 1")

	clock.Advance(time.Hour + clockSlack)
	syncAll(t, shared, a, away)
	index, _ := shared.Read(t.Context(), indexName)
	testenv.Equal(t, "nothing is left", index == emptyIndex && a.Contents().Bans == 0, true)
}

func TestEvictedTextsArePutBack(t *testing.T) {
	var clock storetest.Clock
	shared, table := newStore(t), NewTable(&clock, newStore(t))
	for key := range 200 {
		set(t, table, time.Hour, keyBan(key))
	}
	syncAll(t, shared, table)
	for number := range bucketCount { // the index stays, since it is read so often
		testenv.Check(t, shared.Update(t.Context(), bucketName(number), func(string) string { return "" }))
	}
	testenv.Check(t, table.Sync(t.Context(), shared))
	newcomer := NewTable(&clock, newStore(t))
	testenv.Check(t, newcomer.Sync(t.Context(), shared))
	testenv.Equal(t, "a new node's bans", newcomer.Contents().Bans, 200)
}

// flaky is a store that fails now and then, also after it has taken a change.
type flaky struct {
	Replica
	fails func() bool
}

func (f flaky) Update(ctx context.Context, name string, change func(string) string) error {
	if f.fails() {
		return engine.ErrUnavailable
	}
	if _ = f.Replica.Update(ctx, name, change); f.fails() {
		return engine.ErrUnavailable
	}
	return nil
}

func TestNodesAgreeAfterFailuresRestartsAndLostData(t *testing.T) {
	for seed := range uint64(10) {
		var clock storetest.Clock
		var calls atomic.Uint64
		random, want := rand.New(rand.NewPCG(seed, 0)), map[Target]time.Time{}
		shared, files := newStore(t), []Replica{newStore(t), newStore(t), newStore(t)}
		tables := []*Table{NewTable(&clock, files[0]), NewTable(&clock, files[1]), NewTable(&clock, files[2])}
		for range 300 {
			clock.Advance(time.Second)
			switch node, e := random.IntN(3), keyBan(random.IntN(20)); random.IntN(8) {
			case 0:
				shared = newStore(t)
			case 1:
				tables[node] = NewTable(&clock, files[node])
			case 2, 3:
				duration := time.Duration(random.IntN(3)) * time.Hour
				set(t, tables[node], duration, e)
				testenv.Check(t, tables[node].Sync(t.Context(), files[node]))
				want[e.Target] = clock.Now().Add(duration)
			default:
				_ = tables[node].Sync(t.Context(), flaky{shared, func() bool { return calls.Add(1)%7 == 0 }})
			}
		}
		syncAll(t, shared, tables...)
		for target, until := range want {
			for _, table := range tables {
				entries := table.Of(target)
				testenv.Equal(t, "it runs", len(entries) == 1 && entries[0].Until.Equal(until), until.After(clock.Now()))
			}
		}
	}
}

func TestTheBound(t *testing.T) {
	var clock storetest.Clock
	file := newStore(t)
	texts := map[int]string{}
	for key := range MaxEntries {
		e := keyBan(key)
		e.Since, e.Until = clock.Now(), clock.Now().Add(time.Hour)
		texts[e.bucket()] += e.encode()
	}
	for number, text := range texts {
		testenv.Check(t, file.Update(t.Context(), fmt.Sprint(indexName, ":", number), func(string) string { return text }))
	}
	testenv.Check(t, file.Update(t.Context(), indexName, func(string) string { return strings.Repeat("x", len(emptyIndex)) }))

	table := NewTable(&clock, file)
	_, err := table.Set(time.Hour, keyBan(0), keyBan(-1))
	testenv.Equal(t, "one more is refused", errors.Is(err, ErrFull), true)
	set(t, table, time.Minute, keyBan(0))
	clock.Advance(time.Minute)
	set(t, table, time.Hour, keyBan(-1))
	testenv.Equal(t, "bans", table.Contents().Bans, MaxEntries)
}

// A later release must read these texts, and find each entry in the same bucket.
func TestStoredFormat(t *testing.T) {
	var clock storetest.Clock
	file := newStore(t)
	table, override := NewTable(&clock, file), keyBan(1)
	override.Rule, override.Override, override.Limit, override.Source, override.Name = "api", true, 500, "bearer", "s***t"
	set(t, table, time.Hour, Entry{Target: Target{Network: netip.MustParsePrefix("203.0.113.0/24")}, Name: "203.0.113.0/24"}, override)
	testenv.Check(t, table.Sync(t.Context(), file))
	var stored string
	for number := range bucketCount {
		if text, _ := file.Read(t.Context(), fmt.Sprint(indexName, ":", number)); text != "" {
			stored += fmt.Sprint(number, " ", table.buckets[number].Load().digest, " ", text)
		}
	}
	testenv.Equal(t, "what is stored", stored, `183 syWOhnrb {"network":"203.0.113.0/24","name":"203.0.113.0/24","since":3471292800000000,"until":3471296400000000,"keep":3471296400000000}
812 HrTLShhw {"id":"6b86b273ff34fce19d6b804eff5a3f57","rule":"api","limit":500,"source":"bearer","name":"s***t","since":3471292800000000,"until":3471296400000000,"keep":3471296400000000}
`)
}
