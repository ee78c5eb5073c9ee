package engine

import _ "embed" // for the Lua twin

//go:embed calendar_window.lua
var calendarWindowLua string

// calendarWindow is [FixedWindow] under a [Calendar].
//
// A window keeps the end that it had when it opened. If the calendar has changed
// since, the next one could be a few minutes long, and a client could change its
// zone every hour. So a window that follows another is never much shorter than
// its period, and otherwise runs on to the next end. The state lingers for that.
//
// State: A is when the window opened, B the units taken in it, and C its end.
type calendarWindow struct{ FixedWindow }

// shortest is below the length of any real period: a day of 22 hours, or February.
func shortest(window int64) int64 { return window / 8 * 7 }

func (calendarWindow) Traits() Traits {
	return Traits{Name: "calendar_window", Lua: windowUnitsLua + calendarWindowLua}
}

func (calendarWindow) Advance(s *State, m Moment) (int64, bool) {
	if m.Now >= s.C {
		s.A, s.B, s.C = m.Now, 0, m.calendar.Start(max(m.Now, s.C+shortest(m.Window)), 1)
	}
	return s.B, false
}

func (calendarWindow) Wait(s *State, m Moment, level int64) int64 {
	if s.B <= level {
		return 0
	}
	return s.C - m.Now
}
