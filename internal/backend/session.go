package backend

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/hint"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
)

// Access is a backend, with what to do when it gives no answer.
type Access struct {
	*Backend
	OnFailure engine.FailurePolicy
	Local     engine.Store
}

// Session is one request's use of a backend. It owns the request's holds, and
// keeps the store open until it has ended. It must not be copied once it has holds.
type Session struct {
	access *Access
	open   *openStore // nil once it has ended
	onBan  engine.BanObserver
	holds  []*engine.Hold
	first  [1]*engine.Hold // saves most requests an allocation
}

// Begin returns a session, which must be ended. onBan may be nil.
func (a *Access) Begin(onBan engine.BanObserver) Session {
	return Session{access: a, open: a.shared.acquire(), onBan: onBan}
}

func (s *Session) limiter() engine.Limiter {
	return engine.Limiter{Store: s.open.store, OnFailure: s.access.OnFailure, Local: s.access.Local, Holds: &s.open.holds, Queues: &s.open.queues, OnBan: s.onBan}
}

// processStart lets Take read the monotonic clock alone, at half the cost of time.Now.
var processStart = time.Now()

// Take is [engine.Limiter.Take], measured and traced. onWait may be nil.
func (s *Session) Take(ctx context.Context, claims []engine.Claim, decisions []engine.Decision, onWait func(position int) (ended func())) engine.Outcome {
	limiter, counts, span, start := s.limiter(), s.access.Counts, observe.StartSpan(ctx), time.Since(processStart)
	var waited *time.Duration
	if onWait != nil {
		waited = new(time.Duration)
		limiter.OnWait = s.open.observeWaits(onWait, waited)
	}
	outcome, err := limiter.Take(ctx, claims, decisions)
	inQueue := time.Duration(0)
	if waited != nil {
		inQueue = *waited
	}
	counts.Duration.Observe((time.Since(processStart) - start - inQueue).Seconds())
	if err != nil && !errors.Is(err, context.Canceled) {
		counts.Failures.Add(1)
	}
	if span != nil {
		observe.EndSpan(span, s.access.Name, claims, decisions, inQueue, err)
	}
	return outcome
}

// observeWaits adds the length of each wait to a total.
func (o *openStore) observeWaits(onWait func(int) func(), total *time.Duration) func(int) func() {
	return func(position int) func() {
		o.watchForExit()
		ended, start := onWait(position), time.Now()
		return func() {
			*total += time.Since(start)
			ended()
		}
	}
}

// Inspect sets the decisions for some claims, and charges nothing. Under
// on_failure local, the local store answers once the backend has not.
func (a *Access) Inspect(ctx context.Context, claims []engine.Claim, decisions []engine.Decision) (failure error) {
	store := a.shared.acquire().store
	defer a.shared.release()
	recaller, _ := store.(engine.Recaller)
	for i, claim := range claims {
		if failure == nil {
			if decisions[i], failure = store.Inspect(ctx, claim); failure == nil {
				continue
			}
			if ctx.Err() == nil {
				a.Counts.Failures.Add(1)
			}
		}
		if a.OnFailure != engine.FailLocal {
			return failure
		}
		decisions[i], _ = a.Local.Inspect(ctx, claim) // it never fails
		if claim.Cost = 1; recaller != nil {
			if refusal, known := recaller.Recall(claim); known {
				decisions[i] = refusal
			}
		}
	}
	return nil
}

// NameBan gives a ban its client's name, in the store that holds it.
func (a *Access) NameBan(start engine.BanStart, name string) {
	store := a.Store() // the request or its hold keeps it open
	if start.Local {
		store = a.Local
	}
	if directory, ok := store.(engine.Directory); ok {
		directory.NameBan(start, name)
	}
}

// Store returns the store that has made a decision: the local one, or the backend's.
func (s *Session) Store(local bool) engine.Store {
	if local {
		return s.access.Local
	}
	return s.open.store
}

// Hold keeps the cost of an admitted claim open until End.
func (s *Session) Hold(claim engine.Claim, decision engine.Decision) {
	if s.holds == nil {
		s.holds = s.first[:0]
	}
	limiter := s.limiter()
	s.holds = append(s.holds, limiter.Hold(claim, decision))
}

// HasHolds reports whether there is anything to settle.
func (s *Session) HasHolds() bool { return len(s.holds) > 0 }

// Settlement is the final cost of a hold.
type Settlement struct {
	Cost      int64
	Estimated bool // the request was cut short, so it must not lead to a ban
}

// End settles the holds, with a settlement for each in their order, and lets go
// of the store. Only the first call counts.
func (s *Session) End(ctx context.Context, finals []Settlement) {
	if s.open == nil {
		return
	}
	defer s.access.shared.release()
	s.open = nil
	inTurn := s.holds
	if len(s.holds) > 1 && s.access.Type != MemoryName {
		// Several holds go together, so that the response waits for one round trip.
		var others sync.WaitGroup
		defer others.Wait()
		for i, hold := range s.holds[1:] {
			final := finals[i+1]
			others.Go(func() { s.settle(ctx, hold, final) })
		}
		inTurn = s.holds[:1]
	}
	for i, hold := range inTurn {
		s.settle(ctx, hold, finals[i])
	}
}

func (s *Session) settle(ctx context.Context, hold *engine.Hold, final Settlement) {
	settle := hold.Settle
	if final.Estimated {
		settle = hold.SettleEstimate
	}
	err := settle(ctx, final.Cost)
	if err == nil {
		return
	}
	s.access.Counts.Failures.Add(1)
	if _, pending := errors.AsType[*engine.PendingError](err); !pending && !errors.Is(err, engine.ErrUnavailable) {
		hint.Once(s.access.logger, "a settlement failed and is not sent again, so its reservation stands", s.access.Name,
			"see the error; evaluation_failures_total counts further ones", zap.Error(err))
	}
}
