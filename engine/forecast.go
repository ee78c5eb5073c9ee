package engine

import (
	"context"
	"time"
)

// forever is the forecast for a claim that no wait can help.
const forever = horizon * time.Microsecond

// forecast is the least time until a store can have granted some units for a key.
type forecast struct {
	units, limit, burst int64
	made                time.Time
	turnIn              time.Duration
}

// forecast returns the least time until the store can have granted some units
// and then a claim's own, or 0 where that cannot be known. If an answer from the
// last second tells enough, the store is not asked, so a flood costs it nothing.
func (r *waitingRequest) forecast(ctx context.Context, position int, ahead int64, enough time.Time) time.Duration {
	g, c := r.queues, r.claims[position]
	if c.neverFits() {
		return forever
	}
	if c.Policy.traits.Leases {
		return 0
	}
	next := forecast{units: ahead + c.Need(), limit: c.Limit, burst: c.Burst, made: g.clock().Now()}
	var last forecast
	g.mu.Lock()
	q := g.queues[queueOf(&c)]
	if q != nil {
		last = q.forecast
	}
	g.mu.Unlock()
	if turn := last.made.Add(last.turnIn); last.units == next.units && last.limit == next.limit && last.burst == next.burst &&
		next.made.Sub(last.made) < unitPoll && turn.After(enough) {
		return turn.Sub(next.made)
	}

	next.turnIn = timeToGrant(ctx, r.limiter.Store, c, next.units)
	if q != nil && next.turnIn != forever {
		g.mu.Lock()
		defer g.mu.Unlock()
		q.forecast = next
	}
	return next.turnIn
}

func timeToGrant(ctx context.Context, store Store, c Claim, units int64) time.Duration {
	// The store can tell of one capacity at most. Each further one takes a window, or its refill.
	window, bursts := c.Policy.window, c.Policy.traits.Bursts
	c.Cost = (units-1)%c.Burst + 1
	further, _ := mulDiv((units-1)/c.Burst, window, 0, 1)
	if bursts {
		c.Cost = min(units, c.Burst)
		further, _ = mulDiv(units-c.Cost, window, 0, c.Limit)
	}
	switch d, err := store.Inspect(ctx, c); {
	case err != nil:
		return 0
	case d.BannedFor > 0:
		return forever
	case d.RetryAfter == 0 && further > 0 && !bursts:
		return min(d.ResetAfter, duration(window)) + duration(further-window) // the present window ends sooner
	default:
		return min(d.RetryAfter+duration(further), forever)
	}
}
