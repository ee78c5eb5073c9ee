package engine

import _ "embed" // for the Lua twin

//go:embed concurrency.lua
var concurrencyLua string

// Concurrency admits at most the limit at one time. Its units are slots, which
// a [Hold] keeps and gives back.
//
// A slot counts in the window in which it was taken and in the next, and its
// Hold moves it forward. So the slots of a dead process lapse within two
// windows, and the state needs no list of holders.
type Concurrency struct{ windowPair }

// Traits implements [Algorithm].
func (Concurrency) Traits() Traits {
	return Traits{Name: "concurrency", Leases: true, Lua: windowPairLua + concurrencyLua}
}

// Advance implements [Algorithm].
func (c Concurrency) Advance(s *State, m Moment) (int64, bool) {
	c.roll(s, m)
	return s.B + s.C, false
}

// Wait implements [Algorithm].
func (Concurrency) Wait(s *State, m Moment, level int64) int64 {
	switch {
	case s.B+s.C <= level:
		return 0
	case s.B <= level:
		return s.A + m.Window - m.Now
	}
	return s.A + 2*m.Window - m.Now
}
