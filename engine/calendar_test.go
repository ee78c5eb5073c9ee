package engine

import (
	"testing"
	"time"
	_ "time/tzdata"
)

// The zones have all kinds of changes: at midnight, over it, by half an hour, by two, and by a whole day.
func TestDayStartsAtItsFirstInstant(t *testing.T) {
	for _, name := range []string{
		"America/Sao_Paulo", "America/Havana", "America/St_Johns", "America/Santiago", "Asia/Beirut", "Africa/Cairo",
		"Australia/Lord_Howe", "Antarctica/Troll", "Pacific/Apia", "Atlantic/Azores",
	} {
		zone, err := time.LoadLocation(name)
		if err != nil {
			t.Fatal(err)
		}
		calendar, latest := Calendar{Period: Day, Zone: zone}, ""
		var start time.Time
		for at := time.Date(2009, time.December, 30, 0, 0, 0, 0, zone); at.Year() < 2013; at = at.Add(30 * time.Minute) {
			if date := at.Format(time.DateOnly); date > latest {
				if latest != "" && calendar.Start(start.UnixMicro(), 1) != at.UnixMicro() {
					t.Fatalf("%s: the day after %v does not start at %v", name, start, at)
				}
				latest, start = date, at
			}
			if got := calendar.Start(at.UnixMicro(), 0); got != start.UnixMicro() {
				t.Fatalf("%s: the day of %v starts at %v, not %v", name, at, start, time.UnixMicro(got).In(zone))
			}
		}
	}
}
