package redis

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/internal/busy"
)

const (
	// A request is a flood once it has been refused this often within a second.
	floodRefusals = 10

	// Redis's answer to a flood is repeated for this long at most. All answers end
	// together, so that the keys of a wide flood are asked about in a few large calls.
	floodMemory = time.Second

	// A flood that pauses for longer than this at the end of its answer has to be counted again.
	floodPause = 250 * time.Millisecond

	// A request that asks again for a flood first waits this long at most, for others to share its call.
	floodDelay = 5 * time.Millisecond

	maxFloodClaims = 100_000
)

// floods repeats Redis's refusal of a request that comes again and again. The
// whole request must be the same, since a claim that Redis has not seen could
// have a longer wait or start a ban.
type floods struct {
	refusals *refusals
	counter  busy.Counter
	answers  sync.Map     // *floodAnswer by busy.ID
	claims   atomic.Int64 // in those answers
}

// floodAnswer is what Redis said to a request. Its times are on the clock of refusals.
type floodAnswer struct {
	decisions       []engine.Decision
	received, until time.Duration
	outdated        []*atomic.Bool // one for each claim that refused
	repeats         atomic.Int32   // it stops at floodRefusals
}

// goesOn reports whether a request that comes after an answer's end is still part of its flood.
func (a *floodAnswer) goesOn(now time.Duration) bool {
	return a != nil && a.repeats.Load() >= floodRefusals && now < a.until+floodPause
}

func (f *floods) find(id busy.ID) *floodAnswer {
	found, _ := f.answers.Load(id)
	answer, _ := found.(*floodAnswer)
	return answer
}

// repeat reports whether it has refused a request, and then sets its decisions.
func (f *floods) repeat(claims []engine.Claim, decisions []engine.Decision, now time.Duration) bool {
	if f.claims.Load() == 0 {
		return false
	}
	answer := f.find(busy.OfRequest(claims))
	if answer == nil || now < answer.received || slices.ContainsFunc(answer.outdated, (*atomic.Bool).Load) {
		return false
	}
	if now >= answer.until {
		if answer.until%floodMemory == 0 && answer.goesOn(now) { // and not because its wait has ended
			time.Sleep(floodDelay - monotonic()%floodDelay)
		}
		return false
	}
	if answer.repeats.Load() < floodRefusals {
		answer.repeats.Add(1)
	}
	age := now - answer.received
	for i := range claims {
		d := &decisions[i]
		if *d = answer.decisions[i]; claims[i].Policy.Leases() {
			continue // its times are no forecast
		}
		d.ResetAfter, d.RetryAfter, d.BannedFor = max(0, d.ResetAfter-age), max(0, d.RetryAfter-age), max(0, d.BannedFor-age)
		if d.ResetAfter == 0 {
			d.Used, d.Remaining = 0, d.Limit
		}
	}
	return true
}

// learn takes note of a request that Redis has refused. Its units left stay as
// they are for the time steady, which counts from sent like all that may end the refusal.
func (f *floods) learn(claims []engine.Claim, decisions []engine.Decision, sent, steady time.Duration) {
	id, now := busy.OfRequest(claims), f.refusals.now()
	before := f.find(id)
	if f.counter.Add(id, now) < floodRefusals && !before.goesOn(sent) || before == nil && f.claims.Load() >= maxFloodClaims {
		return
	}
	answer := &floodAnswer{decisions: slices.Clone(decisions), received: now, until: sent + min(steady, floodMemory-sent%floodMemory)}
	for i := range claims {
		c, d := &claims[i], &decisions[i]
		switch answer.decisions[i].BanStarted = 0; {
		case d.Allowed:
			continue
		case d.BannedFor > 0:
			answer.until = min(answer.until, sent+d.BannedFor) // the next refusal starts another
		case countsRefusals(claim{Claim: *c}):
			return
		case d.Never:
		case c.Policy.Leases():
			return // a slot can be free at any moment
		default:
			answer.until = min(answer.until, sent+d.RetryAfter)
		}
		outdated := f.refusals.watch(c, d.Never)
		if outdated == nil {
			return
		}
		answer.outdated = append(answer.outdated, outdated)
	}
	if _, replaced := f.answers.Swap(id, answer); !replaced {
		f.claims.Add(int64(len(claims)))
	}
}

// prune forgets the floods that have ended.
func (f *floods) prune() {
	now := f.refusals.now()
	for id, found := range f.answers.Range {
		if answer := found.(*floodAnswer); now > answer.until+floodMemory && f.answers.CompareAndDelete(id, answer) {
			f.claims.Add(-int64(len(answer.decisions)))
		}
	}
}
