package storetest

import (
	"testing"
	"time"
	_ "time/tzdata" // for machines without zone files

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// calendars lists the starts of successive windows, in UTC. 2080 is a leap year.
var calendars = []struct {
	name, zone string
	period     engine.Period
	resetDay   int
	starts     []string
}{
	{"a day of 23 hours", "Europe/Berlin", engine.Day, 0, []string{"2080-03-29 23:00", "2080-03-30 23:00", "2080-03-31 22:00", "2080-04-01 22:00"}},
	{"a day of 25 hours", "Europe/Berlin", engine.Day, 0, []string{"2080-10-25 22:00", "2080-10-26 22:00", "2080-10-27 23:00", "2080-10-28 23:00"}},
	{"a midnight that does not exist", "America/Havana", engine.Day, 0, []string{"2080-03-09 05:00", "2080-03-10 05:00", "2080-03-11 04:00"}},
	{"a midnight that comes twice", "America/Havana", engine.Day, 0, []string{"2080-11-02 04:00", "2080-11-03 04:00", "2080-11-04 05:00"}},
	{"a leap day", "UTC", engine.Day, 0, []string{"2080-02-28 00:00", "2080-02-29 00:00", "2080-03-01 00:00"}},
	{"weeks from Monday", "Asia/Kolkata", engine.Week, 0, []string{"2080-12-22 18:30", "2080-12-29 18:30", "2081-01-05 18:30"}},
	{"weeks from Sunday", "America/New_York", engine.Week, 7, []string{"2080-03-03 05:00", "2080-03-10 05:00", "2080-03-17 04:00"}},
	{"months", "America/New_York", engine.Month, 0, []string{"2080-02-01 05:00", "2080-03-01 05:00", "2080-04-01 04:00"}},
	{"months from the 31st", "UTC", engine.Month, 31, []string{
		"2080-01-31 00:00", "2080-02-29 00:00", "2080-03-31 00:00", "2080-04-30 00:00", "2080-05-31 00:00", "2080-06-30 00:00", "2080-07-31 00:00",
		"2080-08-31 00:00", "2080-09-30 00:00", "2080-10-31 00:00", "2080-11-30 00:00", "2080-12-31 00:00", "2081-01-31 00:00", "2081-02-28 00:00", "2081-03-31 00:00",
	}},
	{"years", "America/Los_Angeles", engine.Year, 0, []string{"2080-01-01 08:00", "2081-01-01 08:00", "2082-01-01 08:00"}},
}

func (b *bench) zone(name string) *time.Location {
	zone, err := time.LoadLocation(name)
	b.check(err)
	return zone
}

// instant returns the time from Epoch to a time in UTC.
func (b *bench) instant(text string) time.Duration {
	at, err := time.Parse("2006-01-02 15:04", text)
	b.check(err)
	return at.Sub(Epoch)
}

func testCalendars(t *testing.T, open Open) {
	fixed := []engine.Algorithm{engine.FixedWindow{}}
	for _, c := range calendars {
		each(t, open, c.name, fixed, func(b *bench) {
			p := b.policy(engine.PolicyConfig{Limit: 3, Calendar: engine.Calendar{Period: c.period, Zone: b.zone(c.zone), ResetDay: c.resetDay}})
			for i, text := range c.starts[1:] {
				start, end := b.instant(c.starts[i]), b.instant(text)
				b.Set(start)
				want(b, "the window's length", b.admits(p.Claim("key", 2)).ResetAfter, end-start)
				b.Set(end - us)
				want(b, "left at its end", b.admits(p.Claim("key", 1)).Remaining, 0)
				want(b, "the wait", b.refuses(p.Claim("key", 1)).RetryAfter, us)
				want(b, "a newcomer's window", b.admits(p.Claim(text, 1)).ResetAfter, us)
			}
		})
	}

	inZone := func(b *bench, p *engine.Policy, hours, resetDay int) engine.Claim {
		claim := p.Claim("key", 1)
		b.check(claim.SetCalendar(time.FixedZone("", hours*3600), resetDay))
		return claim
	}
	each(t, open, "a new zone or reset day opens no window early", fixed, func(b *bench) {
		p := b.policy(engine.PolicyConfig{Limit: 1, Calendar: engine.Calendar{Period: engine.Month}})
		b.Set(b.instant("2080-01-10 00:00"))
		b.admits(p.Claim("key", 1))
		b.Set(b.instant("2080-01-20 00:00"))
		want(b, "the wait under a new reset day", b.refuses(inZone(b, p, 0, 15)).RetryAfter, 12*day)
		b.Set(b.instant("2080-02-01 00:00"))
		want(b, "a window that would be one day", b.admits(inZone(b, p, 0, 2)).ResetAfter, 30*day)
		b.Set(b.instant("2080-03-02 00:00"))
		want(b, "one that would be two hours short", b.admits(inZone(b, p, 2, 2)).ResetAfter, 31*day-2*time.Hour)
	})
	each(t, open, "a client that changes its zone every hour gains little", fixed, func(b *bench) {
		p, admitted := b.policy(engine.PolicyConfig{Limit: 1, Calendar: engine.Calendar{Period: engine.Day}}), 0
		for hour := range 7 * 24 {
			b.Set(time.Duration(hour) * time.Hour)
			admitted += b.count(inZone(b, p, 12-(hour+13)%24, 0), 2) // its midnight is an hour away
		}
		want(b, "at most eight in a week", admitted <= 8, true)
	})
	each(t, open, "a refund stays in its month", fixed, func(b *bench) {
		claim := b.policy(engine.PolicyConfig{Limit: 10, Calendar: engine.Calendar{Period: engine.Month}}).Claim("key", 4)
		first, second := b.limiter.Hold(claim, b.admits(claim)), b.limiter.Hold(claim, b.admits(claim))
		b.check(first.Settle(b.Context(), 1))
		want(b, "used", b.inspect(claim).Used, 5)
		b.Set(31 * day)
		b.admits(claim)
		b.check(second.Settle(b.Context(), 0))
		want(b, "used in the next month", b.inspect(claim).Used, 4)
	})
}
