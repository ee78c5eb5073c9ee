package engine

import (
	"context"
	"slices"
	"time"
)

// The first in a queue asks this often, because another process may have freed
// a slot, or refunded or reset units.
const (
	slotPoll = 75 * time.Millisecond
	unitPoll = time.Second
)

// waits reports whether a claim that does not fit can wait.
func (c *Claim) waits() bool { return c.Policy.Waits() && !c.DryRun && c.Need() > 0 }

// unforeseeable reports whether units can come back at any moment, as slots and reservations do.
func (c *Claim) unforeseeable() bool { return c.Policy.traits.Leases || c.Reserve }

// keepsPlace reports whether a request keeps its place for one claim while it
// waits for another. Later requests could otherwise take the units of each in
// turn. But it must not hold other clients up for longer than one of their turns.
func keepsPlace(left, next *Claim) bool {
	interval := func(c *Claim) float64 { return float64(c.Need()) * float64(c.Policy.window) / float64(c.Limit) }
	return left.Key == next.Key || left.Policy.traits.Leases == next.Policy.traits.Leases && interval(left) >= interval(next)
}

// waitingRequest is a call of [Limiter.Take] with a claim that can wait.
type waitingRequest struct {
	waiter
	limiter   Limiter // a copy, so that a caller's own can stay on its stack
	queues    *Queues
	claims    []Claim // a copy, in which those that can wait are tentative
	decisions []Decision

	start     time.Time
	blocker   int       // the position of the claim in whose queue it stands
	nextAsk   time.Time // zero if it is to ask as soon as it has its turn
	innocent  bool      // its refusal must start no ban for the claim that it has waited for
	kept      []*waiter // its places in the queues of other claims, by position
	moves     int
	stopWatch func() // from Limiter.OnWait
}

func (l *Limiter) takeOrWait(ctx context.Context, claims []Claim, decisions []Decision) (Outcome, error) {
	r := &waitingRequest{limiter: *l, queues: l.Queues, claims: slices.Clone(claims), decisions: decisions, start: l.Queues.clock().Now()}
	for i := range r.claims {
		r.claims[i].Tentative, r.innocent = claims[i].Tentative || claims[i].waits(), r.innocent || claims[i].Tentative
	}
	defer r.leave()
	for {
		switch next, blocker := r.next(); {
		case ctx.Err() != nil && r.arrival != 0:
			clear(decisions)
			return Failed, ctx.Err()
		case next == ask:
			if outcome, final, err := r.ask(ctx); final {
				return outcome, err
			}
		case next == standBehind:
			if turnIn, hopeless := r.standBehind(ctx, blocker); hopeless {
				return r.refuse(ctx, blocker, turnIn)
			}
		case next == giveUp:
			return r.refuse(ctx, r.blocker, r.forecast(ctx, r.blocker, r.queues.unitsAhead(&r.waiter), r.queues.clock().Now()))
		default:
			r.sleep(ctx)
		}
	}
}

type action int

const (
	ask action = iota
	standBehind
	giveUp
	sleep
)

// next says what the request must do now. For standBehind it also says for which claim.
func (r *waitingRequest) next() (next action, blocker int) {
	g := r.queues
	if r.queue == nil && g.waiting.Load() == 0 {
		return ask, 0
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if r.queue != nil {
		g.follow(&r.waiter, r.claims)
		switch now := g.clock().Now(); {
		case g.closed, !r.hasTurn && !now.Before(r.deadline(r.blocker)):
			return giveUp, 0
		case !r.hasTurn, now.Before(r.nextAsk):
			return sleep, 0
		}
	}
	if blocker = g.blocker(&r.waiter, r.claims); blocker >= 0 {
		return standBehind, blocker
	}
	r.setAsking(true)
	return ask, 0
}

func (r *waitingRequest) deadline(position int) time.Time {
	return r.start.Add(r.claims[position].Policy.config.Wait)
}

// ask tries the store. Unless the outcome is final, the request then stands in
// the queue of the claim with the longest wait.
func (r *waitingRequest) ask(ctx context.Context) (outcome Outcome, final bool, err error) {
	asked := r.queues.clock().Now()
	if outcome, err = r.take(ctx); outcome != Refused {
		if outcome == Admitted && r.arrival != 0 && ctx.Err() != nil {
			r.limiter.GiveBack(r.claims, r.decisions, 0) // it left just as its turn came
			return Failed, true, ctx.Err()
		}
		return outcome, true, err
	}
	longest, hopeless := r.judge(asked)
	if hopeless {
		outcome, err = r.confirm(ctx, longest, err)
		return outcome, true, err
	}

	c, d := &r.claims[longest], &r.decisions[longest]
	pause := min(d.RetryAfter, unitPoll)
	if c.Policy.traits.Leases {
		pause = slotPoll
	}
	if r.queue == nil || longest != r.blocker {
		if turnIn, hopeless := r.join(ctx, longest); hopeless {
			outcome, err = r.refuse(ctx, longest, turnIn)
			return outcome, true, err
		}
		if c.unforeseeable() {
			pause = 0 // units may have come back before there was a queue to wake
		} else {
			r.takeSignal() // of its turn, which it has just had
		}
	}
	if r.nextAsk = asked.Add(pause); r.nextAsk.After(r.deadline(longest)) {
		r.nextAsk = r.deadline(longest)
	}

	r.queues.mu.Lock()
	defer r.queues.mu.Unlock()
	r.queue.room = 0
	if r.setAsking(false); r.queue.first() != &r.waiter {
		r.setTurn(false)
		r.nextAsk = time.Time{}
	}
	if r.queue.giveTurns(); r.hasTurn && r.queue.turns == 1 {
		r.queue.room = -1 // its next answer will tell
	}
	return Refused, false, nil
}

// take asks the store. However often a request does, one refusal of each claim counts towards a ban.
func (r *waitingRequest) take(ctx context.Context) (Outcome, error) {
	outcome, err := r.limiter.take(ctx, r.claims, r.decisions)
	for i := range r.claims {
		if d := &r.decisions[i]; d.Answered && !d.Allowed {
			r.claims[i].Tentative = true
		}
	}
	return outcome, err
}

// judge returns the refusing claim with the longest wait, or one for which the request cannot wait.
func (r *waitingRequest) judge(asked time.Time) (position int, hopeless bool) {
	position = -1
	for i := range r.claims {
		c, d := &r.claims[i], &r.decisions[i]
		if c.Outcome(d) != Refused {
			continue
		}
		fits := asked.Add(d.RetryAfter)
		if c.unforeseeable() {
			fits = asked.Add(1)
		}
		if !c.waits() || d.Never || d.BannedFor > 0 || fits.After(r.deadline(i)) {
			return i, true
		}
		if position < 0 || d.RetryAfter > r.decisions[position].RetryAfter {
			position = i
		}
	}
	return position, false
}

// confirm makes the store's refusal of a claim final, so that it starts its ban.
func (r *waitingRequest) confirm(ctx context.Context, position int, cause error) (Outcome, error) {
	c, d := &r.claims[position], r.decisions[position]
	if !c.waits() || c.Policy.ban == 0 || c.bansBySettling() || d.BannedFor > 0 {
		return Refused, cause
	}
	return r.refuse(ctx, position, d.RetryAfter)
}

// standBehind joins the queue of a claim that the store has not been asked for.
// A request that could not pass after its wait takes no place there.
func (r *waitingRequest) standBehind(ctx context.Context, position int) (turnIn time.Duration, hopeless bool) {
	r.nextAsk = time.Time{}
	if turnIn, hopeless = r.join(ctx, position); hopeless || len(r.claims) == 1 {
		return turnIn, hopeless
	}
	asked := r.queues.clock().Now()
	_, _ = r.takeRefused(ctx, position) // without an answer it waits, and finds out in its turn
	r.decisions[position] = Decision{}
	if other, hopeless := r.judge(asked); hopeless {
		r.claims[other].Tentative = r.claims[other].Tentative && !r.claims[other].waits() // one that cannot wait has counted
		r.innocent = true
		return turnIn, true
	}
	return turnIn, false
}

// join stands in a claim's queue, and returns the least time until the claim's
// turn. It is hopeless if that is too late, or if the queue is full.
func (r *waitingRequest) join(ctx context.Context, position int) (turnIn time.Duration, hopeless bool) {
	g, c := r.queues, &r.claims[position]
	if r.wake == nil {
		r.wake = make(chan struct{}, 1)
		if scheduler, ok := g.Clock.(Scheduler); ok {
			r.unpark = scheduler.Waker()
		}
	}
	r.endWatch()
	g.mu.Lock()
	joined, ahead := r.move(position), int64(0)
	if q := g.queues[queueOf(c)]; !joined && q != nil {
		ahead = q.units
	}
	first := joined && r.queue.first() == &r.waiter
	g.mu.Unlock()
	if r.blocker = position; !joined {
		return r.forecast(ctx, position, ahead, g.clock().Now()), true
	}

	// Units that are granted during the forecast would count twice, so it is then made again.
	for ahead = g.unitsAhead(&r.waiter); !first; {
		asked := g.clock().Now()
		if turnIn = r.forecast(ctx, position, ahead, r.deadline(position)); !asked.Add(turnIn).After(r.deadline(position)) || c.unforeseeable() && turnIn != forever {
			break
		}
		before := ahead
		if ahead = g.unitsAhead(&r.waiter); ahead >= before {
			return turnIn, true
		}
	}
	if r.limiter.OnWait != nil {
		r.stopWatch = r.limiter.OnWait(position)
	}
	return turnIn, false
}

// move takes the request to a claim's queue, and reports whether there was room. It needs the lock.
func (r *waitingRequest) move(position int) bool {
	g := r.queues
	if r.queue != nil {
		if r.moves++; r.kept == nil {
			r.kept = make([]*waiter, len(r.claims))
		}
		r.innocent = r.innocent || r.moves > 1 // it has been overtaken
		if kept := r.kept[position]; kept != nil {
			g.leave(kept)
		}
		if g.leave(&r.waiter); keepsPlace(&r.claims[r.blocker], &r.claims[position]) {
			r.kept[r.blocker] = &waiter{arrival: r.arrival}
			g.join(r.kept[r.blocker], &r.claims[r.blocker])
		}
	}
	return g.join(&r.waiter, &r.claims[position])
}

// takeRefused asks the store for all claims, but for more of one than can ever
// fit. So nothing stays charged, and the waiters for that claim keep their units.
func (r *waitingRequest) takeRefused(ctx context.Context, position int) (Outcome, error) {
	c := &r.claims[position]
	defer func(cost int64) { c.Cost = cost }(c.Cost)
	c.Cost = c.Burst + 1
	outcome, err := r.take(ctx)
	if outcome == Unchecked {
		r.limiter.GiveBack(r.claims, r.decisions, 0)
	}
	return outcome, err
}

// refuse ends a request that cannot wait for a claim, whose turn would come after turnIn.
func (r *waitingRequest) refuse(ctx context.Context, position int, turnIn time.Duration) (Outcome, error) {
	r.leave()
	r.queues.mu.Lock()
	r.innocent = r.innocent || r.queues.closed
	r.queues.mu.Unlock()
	c, d := &r.claims[position], &r.decisions[position]
	c.Tentative = r.innocent
	outcome, err := r.takeRefused(ctx, position)
	if outcome != Refused {
		return outcome, err
	}
	if d.Answered && !c.neverFits() {
		if turnIn == forever {
			turnIn = d.ResetAfter
		}
		d.Never, d.RetryAfter = false, max(turnIn, d.BannedFor, time.Microsecond)
		if turnIn == 0 && d.BannedFor == 0 {
			d.RetryAfter = time.Second // as for slots
		}
	}
	return Refused, err
}

// sleep waits for the request's turn, for units to come back, for the time to ask again, or for its deadline.
func (r *waitingRequest) sleep(ctx context.Context) {
	clock, until := r.queues.clock(), r.deadline(r.blocker)
	if !r.nextAsk.IsZero() {
		until, r.nextAsk = r.nextAsk, time.Time{}
	}
	defer clock.AfterFunc(until.Sub(clock.Now()), r.signal).Stop()
	if clock.Now().Before(until) {
		for r.unpark != nil && len(r.wake) == 0 {
			clock.(Scheduler).Park()
		}
		select {
		case <-ctx.Done():
		case <-r.wake:
		}
	}
}

func (r *waitingRequest) takeSignal() {
	select {
	case <-r.wake:
	default:
	}
}

func (r *waitingRequest) endWatch() {
	if r.stopWatch != nil {
		r.stopWatch()
		r.stopWatch = nil
	}
}

// leave gives up the request's place, and tells its queue how many units the store had left.
func (r *waitingRequest) leave() {
	if r.arrival == 0 {
		return
	}
	r.endWatch()
	r.queues.mu.Lock()
	defer r.queues.mu.Unlock()
	if d := &r.decisions[r.blocker]; r.asking && d.Allowed && (r.queue.room < 0 || d.Remaining < r.queue.room) {
		r.queue.room = d.Remaining
	}
	r.queues.leave(&r.waiter)
	for _, kept := range r.kept {
		if kept != nil {
			r.queues.leave(kept)
		}
	}
}
