package engine

import _ "embed" // for the Lua twin

//go:embed window_pair.lua
var windowPairLua string

// windowPair counts units in the current fixed window and the one before it.
//
// State: A is the start of the current window, B the units taken in it and C
// those taken in the previous one.
type windowPair struct{}

func (windowPair) roll(s *State, m Moment) {
	switch {
	case m.Now >= s.A+2*m.Window:
		s.A, s.B, s.C = m.Now-m.Now%m.Window, 0, 0
	case m.Now >= s.A+m.Window:
		s.A, s.B, s.C = s.A+m.Window, 0, s.B
	}
}

// Take implements [Algorithm].
func (windowPair) Take(s *State, m Moment, units int64) int64 {
	s.B += units
	return max(m.Now, s.A)
}

// Refund implements [Algorithm].
func (windowPair) Refund(s *State, m Moment, stamp, units int64) {
	switch {
	case stamp >= s.A:
		s.B = max(0, s.B-units)
	case stamp >= s.A-m.Window:
		s.C = max(0, s.C-units)
	}
}
