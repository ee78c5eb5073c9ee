// Package busy is for stores that answer their busiest keys from memory. It
// finds those keys in fixed space, and without a lock.
package busy

import (
	"hash/maphash"
	"math/rand/v2"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// ID is a digest that holds within this process. Its seeds are secret, so a
// client cannot choose a key that collides with another's.
type ID [2]uint64

var seeds = [len(ID{})]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}

// OfCounter identifies the counter of a policy and key.
func OfCounter(policy *engine.Policy, key string) (id ID) {
	fingerprint := policy.Fingerprint()
	return ID{maphash.String(seeds[0], key) ^ fingerprint.High, maphash.String(seeds[1], key) ^ fingerprint.Low}
}

// OfRequest identifies all that a request asks for.
func OfRequest(claims []engine.Claim) (id ID) {
	for i := range claims {
		c := &claims[i]
		counter, flags := OfCounter(c.Policy, c.Key), uint64(c.Ban())
		for _, flag := range [...]bool{c.Reserve, c.DryRun, c.Tentative} {
			if flags <<= 1; flag {
				flags++
			}
		}
		for half := range id {
			id[half] = maphash.Comparable(seeds[half], [...]uint64{id[half], counter[half], flags, uint64(c.Cost), uint64(c.Limit), uint64(c.Burst)})
		}
	}
	return id
}

// Counter counts how often an ID has come up in the second since its first time.
// An ID loses its count to any other that takes its slot, so rare ones count
// too low. The zero value is ready for use.
type Counter struct {
	slots [1 << 16]atomic.Uint64 // from the top: a tag, the tick of the first time, the count
}

const (
	tick      = time.Second / 64
	countBits = 8
	tickBits  = 28

	// MaxCount is where a count stops.
	MaxCount = 1<<countBits - 1
)

// Add counts an ID at a time since any fixed instant, and returns its count.
// Of two calls at once, one may go uncounted.
func (c *Counter) Add(id ID, now time.Duration) int {
	const tickMask, tagShift = 1<<tickBits - 1, tickBits + countBits
	slot, tag, ticks := &c.slots[id[0]%uint64(len(c.slots))], id[1]>>tagShift, uint64(now/tick)&tickMask
	value := slot.Load()
	if age := (ticks - value>>countBits) & tickMask; value>>tagShift != tag || age >= uint64(time.Second/tick) {
		value = tag<<tagShift | ticks<<countBits
	}
	if value&MaxCount < MaxCount {
		value++
		slot.Store(value)
	}
	return int(value & MaxCount)
}

// Yield now and then lets other goroutines run. Call it after an answer from
// memory: a crowd of callers that never block would otherwise keep a server's
// replies waiting for the CPU until they time out.
func Yield() {
	if rand.Uint32()%128 == 0 {
		runtime.Gosched()
	}
}
