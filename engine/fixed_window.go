package engine

import _ "embed" // for the Lua twin

var (
	//go:embed window_units.lua
	windowUnitsLua string
	//go:embed fixed_window.lua
	fixedWindowLua string
)

// FixedWindow admits the limit in each window, and aligns windows to the Unix
// epoch or to a [Calendar]. It is the cheapest and the easiest to explain, but
// lets twice the limit through around the end of a window.
//
// State: A is the start of the window and B the units taken in it.
type FixedWindow struct{}

// Traits implements [Algorithm].
func (FixedWindow) Traits() Traits {
	return Traits{Name: "fixed_window", Lua: windowUnitsLua + fixedWindowLua}
}

// Advance implements [Algorithm].
func (FixedWindow) Advance(s *State, m Moment) (int64, bool) {
	if m.Now >= s.A+m.Window {
		s.A, s.B = m.Now-m.Now%m.Window, 0
	}
	return s.B, false
}

// Take implements [Algorithm].
func (FixedWindow) Take(s *State, m Moment, units int64) int64 {
	s.B += units
	return max(m.Now, s.A)
}

// Refund implements [Algorithm].
func (FixedWindow) Refund(s *State, _ Moment, stamp, units int64) {
	if stamp >= s.A {
		s.B = max(0, s.B-units)
	}
}

// Wait implements [Algorithm].
func (FixedWindow) Wait(s *State, m Moment, level int64) int64 {
	if s.B <= level {
		return 0
	}
	return s.A + m.Window - m.Now
}
