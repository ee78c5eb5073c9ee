package engine

import (
	"cmp"
	"fmt"
	"time"
)

// Period is the length of a window that follows the calendar.
type Period uint8

// The periods.
const (
	Day Period = iota + 1
	Week
	Month
	Year
)

var periods = [...]struct {
	name string
	days time.Duration
}{Day: {"day", 1}, Week: {"week", 7}, Month: {"month", 30}, Year: {"year", 365}}

func (p Period) String() string { return periods[p].name }

// Calendar says where the windows of a [FixedWindow] start: at a midnight in its zone.
type Calendar struct {
	Period Period

	// Zone defaults to UTC.
	Zone *time.Location

	// ResetDay is a week's first day, from 1 for Monday to 7 for Sunday. For a
	// month it is the day, from 1 to 31, and a month that is too short has its last
	// day instead. For a year it is a day in January. It defaults to 1.
	ResetDay int
}

func (c Calendar) validate() error {
	lastDay := 31
	switch c.Period {
	case Day:
		lastDay = 0
	case Week:
		lastDay = 7
	case Month, Year:
	default:
		return &PolicyError{"calendar", "needs a period: Day, Week, Month or Year"}
	}
	switch {
	case c.ResetDay >= 0 && c.ResetDay <= lastDay:
		return nil
	case c.Period == Day:
		return &PolicyError{"reset_day", "does not apply to a window of one day: remove it"}
	}
	return &PolicyError{"reset_day", fmt.Sprintf("must be from 1 to %d, not %d", lastDay, c.ResetDay)}
}

// Start returns when a window starts: for n = 0 the one that holds an instant,
// for n = 1 the next, and for n = -1 the one before.
func (c *Calendar) Start(instant int64, n int) int64 {
	zone := cmp.Or(c.Zone, time.UTC)
	local := time.UnixMicro(instant).In(zone)
	start := func(n int) int64 { return firstInstant(c.firstDay(local, n), zone).UnixMicro() }
	if start(0) > instant {
		n-- // the reset day is still to come
	} else if start(1) <= instant {
		n++ // the clocks went back over midnight, so it is yesterday again
	}
	return start(n)
}

// firstDay returns the reset day that is n periods from a date's own period, as a date in UTC.
func (c *Calendar) firstDay(date time.Time, n int) time.Time {
	year, month, day := date.Date()
	resetDay := max(c.ResetDay, 1)
	switch c.Period {
	case Day:
		day += n
	case Week:
		day += 7*n - (int(date.Weekday())-resetDay+7)%7
	case Month:
		month += time.Month(n)
		day = min(resetDay, time.Date(year, month+1, 0, 0, 0, 0, 0, time.UTC).Day())
	case Year:
		year, month, day = year+n, time.January, resetDay
	}
	return time.Date(year, month, day, 0, 0, 0, 0, time.UTC)
}

// firstInstant returns when a date begins in a zone. Where midnight comes twice
// that is the first, and where the clocks skip it, the moment at which they do.
// time.Date promises neither.
func firstInstant(date time.Time, zone *time.Location) (midnight time.Time) {
	for _, near := range [...]time.Duration{-24 * time.Hour, 24 * time.Hour} {
		_, offset := date.Add(near).In(zone).Zone()
		midnight = date.Add(-time.Duration(offset) * time.Second).In(zone)
		if _, actual := midnight.Zone(); actual == offset {
			return midnight
		}
	}
	_, skip := midnight.ZoneBounds()
	return skip
}
