package memory

import (
	"math"
	"sync"
	"sync/atomic"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// share counts what one policy holds in all shards.
type share struct {
	fingerprint engine.Fingerprint            // it stays while the share has entries
	policy      atomic.Pointer[engine.Policy] // nil in the overflow share, and after a restart until a key is added
	weight      atomic.Int64                  // as MaxKeys counts it
	classes     [classCount]atomic.Int64

	// The generation moves on each time that a thirty-second of the share has
	// been added. It tells new entries from old ones without a clock.
	generation atomic.Uint32
	added      atomic.Int64 // in this generation
}

const generationMask = 0x7f

func (s *share) entries() (count int64) {
	for class := range s.classes {
		count += s.classes[class].Load()
	}
	return count
}

// nextGeneration returns the generation of an entry that is being added.
func (s *share) nextGeneration() uint8 {
	generation := s.generation.Load()
	if s.added.Add(1) > s.entries()/32 {
		s.added.Store(0)
		s.generation.CompareAndSwap(generation, generation+1)
	}
	return uint8(generation) & generationMask
}

// isNew reports whether an entry is among the newest thirty-second or sixteenth.
func (s *share) isNew(e *entry) bool {
	return (uint8(s.generation.Load())-e.flags)&generationMask <= 1
}

// shares numbers the policies that have entries, so that an entry can name its
// own in two bytes. Policies beyond 65,535 have one overflow share, number 0.
type shares struct {
	weight atomic.Int64             // of all
	list   atomic.Pointer[[]*share] // by number; it only grows

	mu      sync.RWMutex
	numbers map[engine.Fingerprint]uint16
	unused  []uint16
}

func (s *shares) init() {
	s.numbers = map[engine.Fingerprint]uint16{}
	s.list.Store(&[]*share{{}})
}

func (s *shares) get(number uint16) *share { return (*s.list.Load())[number] }

func (s *shares) addWeight(number uint16, weight int64) {
	s.get(number).weight.Add(weight)
	s.weight.Add(weight)
}

// add counts one more entry for a policy, and returns its share's number.
// p is nil if only its fingerprint is known.
func (s *shares) add(policy engine.Fingerprint, p *engine.Policy) uint16 {
	s.mu.RLock()
	number, known := s.numbers[policy]
	if known {
		s.addWeight(number, 1) // under the lock, so that prune leaves the share alone
	}
	s.mu.RUnlock()
	if known {
		if share := s.get(number); share.policy.Load() == nil {
			share.policy.Store(p)
		}
		return number
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if number, known = s.numbers[policy]; !known {
		if number = s.unusedNumber(); number != 0 {
			s.numbers[policy], s.get(number).fingerprint = number, policy
			s.get(number).policy.Store(p)
		}
	}
	s.addWeight(number, 1)
	return number
}

func (s *shares) unusedNumber() (number uint16) {
	if last := len(s.unused) - 1; last >= 0 {
		number, s.unused = s.unused[last], s.unused[:last]
	} else if list := *s.list.Load(); len(list) <= math.MaxUint16 {
		number, list = uint16(len(list)), append(list, new(share))
		s.list.Store(&list)
	}
	return number
}

// prune frees the numbers of policies that have no entries left.
func (s *shares) prune() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for fingerprint, number := range s.numbers {
		if s.get(number).weight.Load() == 0 {
			delete(s.numbers, fingerprint)
			s.unused = append(s.unused, number)
		}
	}
}

// largest returns the number of the share with the most weight.
func (s *shares) largest() (number uint16) {
	var most int64
	for i, share := range *s.list.Load() {
		if weight := share.weight.Load(); weight > most {
			number, most = uint16(i), weight
		}
	}
	return number
}
