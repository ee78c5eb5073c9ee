package engine

import _ "embed" // for the Lua twin

//go:embed sliding_counter.lua
var slidingCounterLua string

// SlidingCounter approximates [SlidingWindow] in constant memory. It adds to
// the current window's units those of the previous one, weighted by how much of
// it the last window-length still overlaps, and rounded down.
type SlidingCounter struct{ windowPair }

// Traits implements [Algorithm].
func (SlidingCounter) Traits() Traits {
	return Traits{Name: "sliding_counter", Lua: windowPairLua + slidingCounterLua}
}

// Advance implements [Algorithm].
func (c SlidingCounter) Advance(s *State, m Moment) (int64, bool) {
	c.roll(s, m)
	overlap := min(m.Window, s.A+m.Window-m.Now)
	weighted, _ := mulDiv(s.C, overlap, 0, m.Window)
	return s.B + weighted, false
}

// Wait implements [Algorithm].
func (SlidingCounter) Wait(s *State, m Moment, level int64) int64 {
	end, fading, room := s.A+m.Window, s.C, level-s.B
	if room < 0 {
		end, fading, room = end+m.Window, s.B, level
	}
	if fading <= room {
		return 0
	}
	// The longest overlap at which the fading units round down to room.
	overlap, _ := mulDiv(room, m.Window, m.Window-1, fading)
	return max(0, end-overlap-m.Now)
}
