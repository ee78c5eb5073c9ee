package engine

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// FailurePolicy says what becomes of a request that the store did not answer.
type FailurePolicy uint8

const (
	// FailOpen lets the request through. If the cause is [ErrOverloaded] it
	// acts as FailLocal, so that load cannot switch limiting off.
	FailOpen FailurePolicy = iota

	// FailClosed stops the request.
	FailClosed

	// FailLocal decides the request in [Limiter.Local]. A client that a
	// [Recaller] has refused stays refused until its wait ends.
	FailLocal
)

// Outcome is the verdict on a request as a whole, or on one of its claims.
type Outcome uint8

const (
	// Failed stops a request that has no verdict: under [FailClosed], after
	// its context ended, or because a claim is invalid.
	Failed Outcome = iota

	// Refused stops a request that is over a limit. It costs nothing.
	Refused

	// Admitted lets a request through. It has been charged.
	Admitted

	// Unchecked lets through, under [FailOpen], a request that has no verdict.
	Unchecked

	// WouldRefuse is the outcome of a dry run that is over its limit. It is never a whole request's.
	WouldRefuse
)

// String returns the word for an outcome in logs, traces and placeholders.
func (o Outcome) String() string {
	return [...]string{Failed: "failed", Refused: "rejected", Admitted: "allowed", Unchecked: "failed", WouldRefuse: "dry_run"}[o]
}

// WorseThan orders outcomes: admitted, would refuse, without a verdict, refused.
func (o Outcome) WorseThan(other Outcome) bool {
	severity := [...]uint8{Admitted: 0, WouldRefuse: 1, Unchecked: 2, Failed: 2, Refused: 3}
	return severity[o] > severity[other]
}

// Limiter decides requests in a store. It is safe for concurrent use.
type Limiter struct {
	Store     Store
	OnFailure FailurePolicy

	// Local stands in for Store as OnFailure says. If it is nil, requests that
	// would go to it are Unchecked.
	Local Store

	// Holds, if it is set, keeps track of this limiter's holds.
	Holds *Holds

	// Queues is where requests wait. Only a policy with a Wait needs it.
	Queues *Queues

	// OnBan, if it is set, is told of the bans that this limiter's requests and holds start.
	OnBan BanObserver

	// OnWait, if it is set, is called by a request that begins to wait for the
	// claim at a position. The request calls the result when that wait ends.
	OnWait func(position int) (ended func())
}

// single is the arguments of Take for one claim. They escape through the Store
// interface, so Allow pools them.
type single struct {
	claims    [1]Claim
	decisions [1]Decision
}

var singles = sync.Pool{New: func() any { return new(single) }}

// Allow is [Limiter.Take] for one plain claim. The decision's Allowed says
// whether to serve the request, also when there is an error.
func (l *Limiter) Allow(ctx context.Context, p *Policy, key string, cost int64) (Decision, error) {
	s := singles.Get().(*single)
	defer singles.Put(s)
	c := &s.claims[0]
	c.Policy, c.Key, c.Cost, c.Limit, c.Burst = p, key, cost, p.config.Limit, p.capacity
	outcome, err := l.Take(ctx, s.claims[:], s.decisions[:])
	if outcome == Unchecked {
		s.decisions[0].Allowed = true
	}
	return s.decisions[0], err
}

// Take charges all the claims of one request or none, and sets decisions[i]
// for claims[i]. The outcome always says what to do with the request. An error
// beside it tells why the store gave no answer.
//
// Under a policy with a Wait, a claim that does not fit waits behind the earlier
// requests for its key, until it fits, its time is up or ctx ends. It is refused
// at once if its turn would surely come too late.
func (l *Limiter) Take(ctx context.Context, claims []Claim, decisions []Decision) (Outcome, error) {
	waits, err := checkClaims(claims, decisions)
	if waits && l.Queues == nil {
		err = errors.New("a policy has a Wait: set Limiter.Queues")
	}
	switch {
	case err != nil:
		clear(decisions)
		return Failed, err
	case waits:
		return l.takeOrWait(ctx, claims, decisions)
	}
	return l.take(ctx, claims, decisions)
}

func (l *Limiter) take(ctx context.Context, claims []Claim, decisions []Decision) (Outcome, error) {
	err := l.Store.Take(ctx, claims, decisions)
	l.tellOfBans(claims, decisions, false)
	switch {
	case Refuses(claims, decisions):
		return Refused, err
	case err == nil:
		return Admitted, nil
	}
	outcome := l.failOver(ctx, claims, decisions, err)
	if outcome == Failed || outcome == Refused {
		l.GiveBack(claims, decisions, 0) // the request may have used up its time already
	}
	return outcome, err
}

func (l *Limiter) tellOfBans(claims []Claim, decisions []Decision, local bool) {
	for i := range decisions {
		if decisions[i].BanStarted > 0 {
			tellOfBan(l.OnBan, &claims[i], decisions[i].BanStarted, local)
		}
	}
}

// checkClaims also reports whether any claim can wait.
func checkClaims(claims []Claim, decisions []Decision) (waits bool, err error) {
	if len(claims) > MaxClaims || len(decisions) != len(claims) {
		return false, fmt.Errorf("got %d claims and %d decisions: want as many of each, and at most %d",
			len(claims), len(decisions), MaxClaims)
	}
	for i := range claims {
		c := &claims[i]
		switch {
		case c.Policy == nil:
			return false, errors.New("a claim has no policy: make it with Policy.Claim")
		case c.Cost < 0:
			return false, fmt.Errorf("policy %s: cost %d is negative", c.Policy.config.Name, c.Cost)
		case uint64(c.Limit) > MaxUnits || uint64(c.Burst) > MaxUnits || c.Limit == 0 && c.Burst > 0:
			return false, fmt.Errorf("policy %s: limit or burst is out of bounds: set them with Claim.SetQuota", c.Policy.config.Name)
		}
		waits = waits || c.waits()
		for j := range i {
			if claims[j].Policy.fingerprint == c.Policy.fingerprint && claims[j].Key == c.Key {
				return false, fmt.Errorf("policy %s: one key is claimed twice", c.Policy.config.Name)
			}
		}
	}
	return waits, nil
}

// failOver applies the failure policy to the claims that have no answer.
func (l *Limiter) failOver(ctx context.Context, claims []Claim, decisions []Decision, cause error) Outcome {
	if ctx.Err() == nil && (l.OnFailure == FailLocal || l.OnFailure == FailOpen && errors.Is(cause, ErrOverloaded)) {
		l.takeLocally(ctx, claims, decisions)
		if Refuses(claims, decisions) {
			return Refused
		}
	}
	for i := range claims {
		if decisions[i].Answered || claims[i].DryRun {
			continue
		}
		if l.OnFailure == FailClosed || ctx.Err() != nil {
			return Failed
		}
		return Unchecked
	}
	return Admitted
}

func (l *Limiter) takeLocally(ctx context.Context, claims []Claim, decisions []Decision) {
	recaller, _ := l.Store.(Recaller)
	var open []Claim
	for i := range claims {
		d := &decisions[i]
		if !d.Answered && recaller != nil {
			if refusal, known := recaller.Recall(claims[i]); known {
				*d, d.Local = refusal, true
			}
		}
		if !d.Answered {
			open = append(open, claims[i])
		}
	}
	if l.Local == nil {
		return
	}
	// What fails here too stays unanswered.
	answers := make([]Decision, len(open))
	if Refuses(claims, decisions) {
		for i := range open {
			answers[i], _ = l.Local.Inspect(ctx, open[i])
		}
	} else {
		_ = l.Local.Take(ctx, open, answers)
		l.tellOfBans(open, answers, true)
	}
	for i := range decisions {
		if !decisions[i].Answered {
			decisions[i], answers = answers[0], answers[1:]
			decisions[i].Local = decisions[i].Answered
		}
	}
}

// GiveBack refunds what some claims were charged, and takes the charges out of
// their decisions. It waits for the refunds for patience at most. They then go
// on in the background, as settlements do.
func (l *Limiter) GiveBack(claims []Claim, decisions []Decision, patience time.Duration) {
	sent, refunds := make(chan struct{}, len(claims)), 0
	for i := range claims {
		if decisions[i].Stamp != 0 {
			hold := l.Hold(claims[i], decisions[i])
			Undo(claims[i], &decisions[i])
			refunds++
			go func() {
				_ = hold.Settle(context.Background(), 0) // the hold sends it again
				sent <- struct{}{}
			}()
		}
	}
	if refunds == 0 || patience <= 0 {
		return
	}
	for late := time.After(patience); refunds > 0; refunds-- {
		select {
		case <-sent:
		case <-late:
			return
		}
	}
}

// Undo takes a claim's charge out of its decision, and returns the adjustment
// that takes it out of the store. It returns false if nothing was charged.
func Undo(c Claim, d *Decision) (Adjustment, bool) {
	if d.Stamp == 0 {
		return Adjustment{}, false
	}
	adjustment := Adjustment{Claim: c, Stamp: d.Stamp, Refund: c.Cost}
	d.Used, d.Remaining, d.Stamp = d.Used-c.Cost, d.Remaining+c.Cost, 0
	return adjustment, true
}
