// Package prefetch implements [engine.PolicyConfig.Prefetch] around a store
// that is slow to ask. The Redis store has it built in.
//
// For a busy key it takes more units than a request needs, and spends them on
// later requests without asking. Every unit is charged in the store before it is
// spent, so a process that dies loses what it holds, and nobody gets more.
package prefetch

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/internal/busy"
)

const (
	// A key is busy from this many requests within a second.
	busyRequests = 3

	// Units can be spent for lifetime, and go back at the next tick: within a
	// second in all. Refunds at the same tick can share a call.
	lifetime = 900 * time.Millisecond
	tick     = 50 * time.Millisecond

	// Busy keys take about this much memory at most. Further ones are not prefetched.
	maxBytes    = 32 << 20
	bytesPerKey = 512
)

// Store is an [engine.Store] that prefetches from another.
type Store struct {
	engine.Store
	now func() time.Duration

	counter  busy.Counter
	stocks   sync.Map // *stock by busy.ID
	bytes    atomic.Int64
	released atomic.Bool
	refunds  engine.Holds
}

// New wraps a store. If clock is not nil, it replaces the system's, for tests.
func New(store engine.Store, clock func() time.Time) *Store {
	if clock == nil {
		start := time.Now()
		return &Store{Store: store, now: func() time.Duration { return time.Since(start) }}
	}
	return &Store{Store: store, now: func() time.Duration { return time.Duration(clock().UnixNano()) }}
}

// prefetches leaves out reservations, whose cost is not final, and dry runs,
// which would be charged apart from the rest of their request.
func prefetches(c engine.Claim) bool {
	return c.Policy.Prefetches() && !c.Reserve && !c.DryRun
}

// request is the working memory of Take.
type request struct {
	plans [engine.MaxClaims]plan

	// For the claims that go to the store.
	claims    [engine.MaxClaims]engine.Claim
	decisions [engine.MaxClaims]engine.Decision
}

var requests = sync.Pool{New: func() any { return new(request) }}

// Take implements [engine.Store]. Claims that units at hand can pay for are
// paid first, and the units are put back if the store refuses the others.
func (s *Store) Take(ctx context.Context, claims []engine.Claim, decisions []engine.Decision) error {
	if !slices.ContainsFunc(claims, prefetches) {
		return s.Store.Take(ctx, claims, decisions)
	}
	r := requests.Get().(*request)
	defer requests.Put(r)
	plans, now, allPaid := r.plans[:len(claims)], s.now(), true
	for i := range claims {
		plans[i] = plan{}
		if stock := s.stockFor(&claims[i], now); stock != nil {
			plans[i] = stock.plan(&claims[i], now, &decisions[i])
		}
		allPaid = allPaid && plans[i].paidFrom != nil
	}
	if allPaid {
		busy.Yield()
		return nil
	}

	err := s.ask(ctx, r, claims, decisions)
	if r.askedTooMuch(decisions) {
		for i := range plans {
			if p := &plans[i]; p.tentative && !decisions[i].Allowed {
				p.stock.giveAllBack(ctx)
				p.unspent = 0
			}
			// A refusal that was not tentative has counted towards a ban, and must not again.
			plans[i].ahead, plans[i].tentative = 0, !plans[i].tentative && decisions[i].Answered && !decisions[i].Allowed
		}
		first := slices.Clone(decisions)
		err = s.ask(ctx, r, claims, decisions)
		for i := range decisions {
			decisions[i].BanStarted = max(decisions[i].BanStarted, first[i].BanStarted)
		}
	}
	refused := engine.Refuses(claims, decisions)
	for i, p := range plans {
		switch {
		case p.stock == nil:
		case p.paidFrom == nil:
			p.stock.conclude(p, &claims[i], &decisions[i], now)
		case refused:
			p.stock.putBack(p.paidFrom, &claims[i], &decisions[i])
		}
	}
	return err
}

// ask takes from the store the claims that are not paid yet, with their units ahead.
func (s *Store) ask(ctx context.Context, r *request, claims []engine.Claim, decisions []engine.Decision) error {
	asked := r.claims[:0]
	for i, c := range claims {
		if p := &r.plans[i]; p.paidFrom == nil {
			// A reservation is given back if its answer comes too late.
			c.Cost, c.Reserve, c.Tentative = c.Cost+p.ahead, c.Reserve || p.ahead > 0, c.Tentative || p.tentative
			asked = append(asked, c)
		}
	}
	answers := r.decisions[:len(asked)]
	err := s.Store.Take(ctx, asked, answers)
	for i := range claims {
		if r.plans[i].paidFrom == nil {
			decisions[i], answers = answers[0], answers[1:]
		}
	}
	return err
}

// askedTooMuch reports whether a claim was refused that might fit but for
// prefetched units. Nothing has then been charged.
func (r *request) askedTooMuch(decisions []engine.Decision) bool {
	for i, d := range decisions {
		if r.plans[i].tentative && d.Answered && !d.Allowed {
			return true
		}
	}
	return false
}

// stockFor returns nil unless the claim prefetches and its key is busy.
func (s *Store) stockFor(c *engine.Claim, now time.Duration) *stock {
	if !prefetches(*c) {
		return nil
	}
	id := busy.OfCounter(c.Policy, c.Key)
	if found, ok := s.stocks.Load(id); ok {
		return found.(*stock)
	}
	if s.counter.Add(id, now) < busyRequests || s.bytes.Load() >= maxBytes || s.released.Load() {
		return nil
	}
	fresh := &stock{store: s, id: id, size: int64(bytesPerKey + len(c.Key)), latest: now}
	found, known := s.stocks.LoadOrStore(id, fresh)
	if !known {
		s.bytes.Add(fresh.size)
		fresh.expireAt(now+lifetime, now)
	}
	return found.(*stock)
}

// Reset implements [engine.Store].
func (s *Store) Reset(ctx context.Context, policy *engine.Policy, key string) error {
	if found, ok := s.stocks.Load(busy.OfCounter(policy, key)); ok {
		found.(*stock).empty()
	}
	return s.Store.Reset(ctx, policy, key)
}

// Release gives back all units and ends prefetching. It returns once they have
// arrived, or with ctx's error. Call it before closing the wrapped store.
func (s *Store) Release(ctx context.Context) error {
	s.released.Store(true)
	for _, found := range s.stocks.Range {
		found.(*stock).empty()
	}
	return s.refunds.Release(ctx)
}
