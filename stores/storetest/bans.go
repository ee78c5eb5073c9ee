package storetest

import (
	"fmt"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// banLog notes the bans that start, and names them in a store that lists them.
type banLog struct {
	store  engine.Store
	starts []string
}

func (l *banLog) BanStarted(start engine.BanStart) {
	l.starts = append(l.starts, fmt.Sprint(start.Number, ":", start.Length))
	if directory, ok := l.store.(engine.Directory); ok {
		directory.NameBan(start, "name of "+start.Claim.Key)
	}
}

func (b *bench) logBans() *banLog {
	log := &banLog{store: b.limiter.Store}
	b.limiter.OnBan = log
	return log
}

func testGrowingBans(t *testing.T, open Open) {
	each(t, open, "each ban takes the next length, until a day has passed without one", windowed, func(b *bench) {
		log := b.logBans()
		tooMuch := b.policy(engine.PolicyConfig{Limit: 1, Window: sec, Ban: time.Minute, LaterBans: []time.Duration{10 * time.Minute, time.Hour}}).Claim("key", 2)
		for _, step := range []struct{ pause, length time.Duration }{
			{0, time.Minute}, {0, 10 * time.Minute}, {day - us, time.Hour}, {0, time.Hour}, {day, time.Minute},
		} {
			b.Advance(step.pause)
			want(b, "BannedFor", b.refuses(tooMuch).BannedFor, step.length)
			b.Advance(step.length - us)
			want(b, "BannedFor at its end", b.refuses(tooMuch).BannedFor, us)
			b.Advance(us)
		}
		want(b, "the starts", fmt.Sprint(log.starts), "[1:1m0s 2:10m0s 3:1h0m0s 4:1h0m0s 1:1m0s]")
		b.check(b.limiter.Store.Reset(b.Context(), tooMuch.Policy, "key"))
		want(b, "BannedFor after a reset", b.refuses(tooMuch).BannedFor, time.Minute)
	})

	each(t, open, "a length of over a day is remembered as long", exact[:1], func(b *bench) {
		tooMuch := b.policy(engine.PolicyConfig{Limit: 1, Window: sec, Ban: sec, LaterBans: []time.Duration{7 * day}}).Claim("key", 2)
		b.refuses(tooMuch)
		b.Advance(7 * day)
		want(b, "the second", b.refuses(tooMuch).BannedFor, 7*day)
		b.Advance(14 * day)
		want(b, "the third", b.refuses(tooMuch).BannedFor, sec)
	})

	each(t, open, "settling starts growing bans", windowed, func(b *bench) {
		log := b.logBans()
		claim := b.policy(engine.PolicyConfig{Limit: 1, Window: sec, Ban: time.Minute, LaterBans: []time.Duration{time.Hour}}).Claim("key", 1)
		claim.Reserve = true
		for range 2 {
			b.check(b.limiter.Hold(claim, b.admits(claim)).Settle(b.Context(), 1))
			b.Advance(b.refuses(claim).BannedFor)
		}
		want(b, "the starts", fmt.Sprint(log.starts), "[1:1m0s 2:1h0m0s]")
	})
}

func testBanAfter(t *testing.T, open Open) {
	config := engine.PolicyConfig{Limit: 1, Window: time.Minute, Ban: time.Hour, BanAfter: 30}
	each(t, open, "only the nth refusal within a window starts a ban", windowed, func(b *bench) {
		tooMuch := b.policy(config).Claim("key", 2)
		for _, pause := range []time.Duration{0, time.Minute} {
			b.Advance(pause)
			for range 29 {
				want(b, "BannedFor", b.refuses(tooMuch).BannedFor, 0)
			}
		}
		b.Advance(time.Minute - us)
		want(b, "BannedFor at the nth", b.refuses(tooMuch).BannedFor, time.Hour)
		b.Advance(time.Hour - sec)
		b.count(tooMuch, 40)
		b.Advance(sec)
		want(b, "BannedFor after refusals during the ban", b.refuses(tooMuch).BannedFor, 0)
	})

	each(t, open, "refusals then count in place of settled units", windowed, func(b *bench) {
		claim := b.policy(config).Claim("key", 1)
		claim.Reserve = true
		b.check(b.limiter.Hold(claim, b.admits(claim)).Settle(b.Context(), 5))
		b.count(claim, 28)
		want(b, "BannedFor", b.refuses(claim).BannedFor, 0)
		want(b, "BannedFor at the nth", b.refuses(claim).BannedFor, time.Hour)
	})

	each(t, open, "a request that is asked about twice counts once", exact[:1], func(b *bench) {
		b.limiter.Queues = &engine.Queues{Clock: &b.Clock}
		twice := config
		twice.BanAfter = 2
		waits := b.policy(engine.PolicyConfig{Name: "waits", Limit: 1, Window: time.Minute, Wait: ms, Ban: sec}).Claim("key", 2)
		_, decisions := b.takeAll(waits, b.policy(twice).Claim("key", 2))
		want(b, "BannedFor", decisions[1].BannedFor, 0)
	})
}

func testDirectory(t *testing.T, open Open) {
	each(t, open, "bans are listed, and keys are found by their IDs", exact[:1], func(b *bench) {
		directory, ok := b.limiter.Store.(engine.Directory)
		if !ok {
			b.Skip("the store is no engine.Directory")
		}
		b.logBans()
		p := b.policy(engine.PolicyConfig{Limit: 1, Window: day, Ban: time.Minute, LaterBans: []time.Duration{time.Hour}, BanAfter: 2})
		other := b.policy(engine.PolicyConfig{Name: "other", Limit: 1, Window: day, Ban: day})
		b.count(p.Claim("ended", 1), 3)
		b.Advance(time.Minute)
		b.count(p.Claim("warned", 1), 2)
		b.count(other.Claim("elsewhere", 1), 2)
		for i := range 50 {
			b.count(p.Claim(fmt.Sprint(i), 1), 3)
		}
		listed := map[engine.KeyID]string{}
		b.check(directory.Bans(b.Context(), []*engine.Policy{p}, func(ban engine.RunningBan) bool {
			listed[ban.ID] += fmt.Sprint(ban.Name, " ", ban.Since.Sub(Epoch), " ", ban.Until.Sub(Epoch), " ", ban.Policy == p)
			return true
		}))
		want(b, "bans", len(listed), 50)
		id := directory.IDOf("7")
		want(b, "one of them", listed[id], "name of 7 1m0s 2m0s true")

		d, err := directory.InspectID(b.Context(), p.Claim("", 1), id)
		b.check(err)
		want(b, "its state", d, b.inspect(p.Claim("7", 1)))
		b.check(directory.ResetID(b.Context(), p, id))
		b.admits(p.Claim("7", 1))
	})
}
