// Package engine decides whether requests fit their rate limits.
//
// An [Algorithm] is the arithmetic of one counter, a [Store] makes that
// arithmetic atomic, and a [Limiter] is what programs call. The package needs
// only the standard library. Times in an int64 are microseconds, and instants
// count from the Unix epoch.
package engine

// Algorithm is the arithmetic of one counter. It has no clock, lock or I/O.
//
// The driver calls Advance first, and the other methods only on a state that
// it has advanced to the same Moment.
type Algorithm interface {
	Traits() Traits

	// Advance brings s forward to m.Now and returns the units in use. The
	// zero State is a new key, and a state with no units in use must act as
	// one. The result is thrown away unless the request is charged or
	// mustSave is true, so Advance must not change s.Log.
	Advance(s *State, m Moment) (used int64, mustSave bool)

	// Take adds units, even past the limit, and returns the instant under
	// which it recorded them: m.Now, or later if the clock has stepped back.
	Take(s *State, m Moment, units int64) (stamp int64)

	// Refund gives back units that Take recorded under stamp, as far as they
	// still count.
	Refund(s *State, m Moment, stamp, units int64)

	// Wait returns the exact time until at most level units are in use.
	Wait(s *State, m Moment, level int64) int64
}

// Traits tell the driver and the stores how to treat an algorithm.
type Traits struct {
	// Name is part of every stored key, so that one algorithm never reads
	// another's state.
	Name string

	// Bursts is true if the capacity may differ from the limit.
	Bursts bool

	// Leases is true if units stand for work in flight. They are given back
	// when it ends, and must count for at least one window after each Take.
	// The engine chooses that window and renews them within it.
	Leases bool

	// Logs is true if the algorithm uses State.Log.
	Logs bool

	// Lua is the algorithm's twin for Redis: a chunk that returns the
	// functions advance, take, refund and wait. Without one, the algorithm
	// runs in memory only.
	Lua string
}

// Moment is the time and rate under which a counter is read.
type Moment struct {
	Now    int64
	Limit  int64 // at least 1
	Window int64

	calendar *Calendar // nil for a window of fixed length
}

// State is what an algorithm keeps for one key. It gives the four words their
// meaning and keeps each within [0, 2^53), which Lua holds exactly.
type State struct {
	A, B, C, D int64
	Log        *Log
}
