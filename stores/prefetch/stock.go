package prefetch

import (
	"context"
	"sync"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/internal/busy"
)

// stock is what this process holds and knows of one busy key.
type stock struct {
	store *Store
	id    busy.ID
	size  int64 // in bytes

	mu           sync.Mutex
	lot          *lot          // nil if it holds no units
	returning    int64         // units on their way back
	returned     chan struct{} // closed once they have arrived; nil unless somebody waits
	limit, burst int64         // of the latest claim
	left         int64         // in the store, by its latest answer
	fetching     bool
	forgotten    bool

	admitted [4]int64      // units in each quarter of the last second
	latest   time.Duration // when admitted was last brought up to date
}

// lot is the units that one call has taken ahead.
type lot struct {
	claim    engine.Claim
	decision engine.Decision // as if only the spent units had been taken
	units    int64           // not spent yet

	// Its times count from before the call, so that it ends early rather than late.
	asked, expires time.Duration
}

// plan is how one claim is paid for. The zero value asks the store for just its cost.
type plan struct {
	stock    *stock
	paidFrom *lot  // nil if the store must be asked
	fetches  bool  // it is the key's one request that may take units ahead
	ahead    int64 // the units to take beyond the cost
	unspent  int64 // the units that the store counts as used, although they are still at hand

	// tentative is set if prefetched units could be what the store refuses the claim for.
	tentative bool
}

// recent returns the units that this process has admitted within the last second, and the present quarter's count.
func (s *stock) recent(now time.Duration) (sum int64, current *int64) {
	const quarter = time.Second / time.Duration(len(s.admitted))
	for n := min(now/quarter-s.latest/quarter, time.Duration(len(s.admitted))); n > 0; n-- {
		s.admitted = [...]int64{0, s.admitted[0], s.admitted[1], s.admitted[2]}
	}
	s.latest = max(s.latest, now)
	return s.admitted[0] + s.admitted[1] + s.admitted[2] + s.admitted[3], &s.admitted[0]
}

// plan pays for a claim and sets its decision, if it can.
func (s *stock) plan(c *engine.Claim, now time.Duration, d *engine.Decision) plan {
	s.mu.Lock()
	defer s.mu.Unlock()
	demand, admitted := s.recent(now)
	p := plan{stock: s}
	s.limit, s.burst = c.Limit, c.Burst
	if l := s.lot; l != nil && now < l.expires {
		if c.Cost <= l.units && c.Limit == l.claim.Limit && c.Burst == l.claim.Burst {
			*admitted += c.Cost
			l.spend(c.Cost)
			*d = l.decision
			if d.ResetAfter = max(d.ResetAfter-(now-l.asked), time.Microsecond); c.Cost == 0 {
				d.Stamp = 0
			}
			return plan{stock: s, paidFrom: l}
		}
		p.unspent = l.units
	} else {
		s.keep(0)
	}

	// A bucket refills while units are out, and then gets those back too. As long
	// as each process holds no more than half of what it has admitted in a
	// second, that cannot add up to more than a second's refill.
	wanted := 4 * demand
	if c.Policy.Bursts() {
		wanted = demand / 2
	}
	ahead := min(wanted, (s.left-c.Cost)/125) - p.unspent - s.returning // a little under 1%, since others take units too
	if c.Cost > 0 && ahead >= c.Cost && !s.fetching && !s.forgotten && !s.store.released.Load() {
		s.fetching, p.fetches, p.ahead = true, true, ahead-ahead%c.Cost
	}
	p.tentative = s.fetching || p.unspent+s.returning > 0
	return p
}

func (l *lot) spend(units int64) {
	l.units -= units
	use(&l.claim, &l.decision, units)
}

// use changes a decision's figures as more units in use would, or fewer.
func use(c *engine.Claim, d *engine.Decision, units int64) {
	d.Used, d.Remaining = d.Used+units, max(0, d.Remaining-units)
	if c.Policy.Bursts() {
		d.ResetAfter += time.Duration(float64(units) * float64(c.Policy.Window()) / float64(c.Limit) * float64(time.Microsecond))
	}
}

// conclude takes note of the store's answer to a claim, and takes the units ahead out of it.
func (s *stock) conclude(p plan, c *engine.Claim, d *engine.Decision, asked time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p.fetches {
		s.fetching = false
	}
	if !d.Answered {
		return
	}
	s.left = d.Remaining
	if d.Stamp != 0 {
		_, admitted := s.recent(asked)
		*admitted += c.Cost
		if use(c, d, -min(p.ahead+p.unspent, d.Used-c.Cost)); p.ahead > 0 {
			s.keep(0)
			s.lot = &lot{claim: *c, decision: *d, units: p.ahead, asked: asked, expires: asked + spendable(c, d)}
		} else if s.lot != nil {
			use(&s.lot.claim, &s.lot.decision, c.Cost)
		}
	}
	if d.BannedFor > 0 || s.store.released.Load() {
		s.keep(0)
	} else if s.lot != nil {
		s.keep((s.left + s.lot.units) / 100)
	}
}

// spendable returns for how long units that have just been taken may be spent.
// Those of a window must be spent within it.
func spendable(c *engine.Claim, d *engine.Decision) time.Duration {
	if c.Policy.Bursts() {
		return lifetime
	}
	window := c.Policy.Window()
	return min(lifetime, d.ResetAfter, time.Duration(window-d.Stamp%window)*time.Microsecond)
}

// putBack undoes a payment from a lot.
func (s *stock) putBack(l *lot, c *engine.Claim, d *engine.Decision) {
	s.mu.Lock()
	defer s.mu.Unlock()
	engine.Undo(*c, d)
	s.admitted[0] -= c.Cost
	if l.spend(-c.Cost); l != s.lot {
		s.giveBack(l, l.units)
	}
}

// expire gives back the units whose time is up, and forgets a key that is no
// longer busy. It runs at least once in each lifetime until then.
func (s *stock) expire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.store.now()
	if s.lot != nil && now >= s.lot.expires {
		s.keep(0)
	}
	switch demand, _ := s.recent(now); {
	case s.store.released.Load(), demand <= 0 && s.lot == nil && !s.fetching && s.returning == 0:
		s.forgotten = true
		s.store.stocks.Delete(s.id)
		s.store.bytes.Add(-s.size)
	case s.fetching:
		s.expireAt(now, now) // the new lot's lifetime has begun already
	case s.lot != nil:
		s.expireAt(s.lot.expires, now)
	default:
		s.expireAt(now+lifetime, now)
	}
}

func (s *stock) expireAt(due, now time.Duration) {
	time.AfterFunc(due.Truncate(tick)+tick-now, s.expire)
}

func (s *stock) empty() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.keep(0)
}

// giveAllBack returns once the units have arrived, or their first try has failed.
func (s *stock) giveAllBack(ctx context.Context) {
	s.mu.Lock()
	if s.keep(0); s.returning > 0 && s.returned == nil {
		s.returned = make(chan struct{})
	}
	returned := s.returned
	s.mu.Unlock()
	if returned != nil {
		select {
		case <-returned:
		case <-ctx.Done():
		}
	}
}

// keep gives back all but a number of units.
func (s *stock) keep(units int64) {
	if s.lot != nil {
		s.giveBack(s.lot, s.lot.units-units)
	}
	if units == 0 {
		s.lot = nil
	}
}

// giveBack refunds some of a lot's units, in the background.
func (s *stock) giveBack(l *lot, units int64) {
	if units <= 0 {
		return
	}
	l.units, s.returning = l.units-units, s.returning+units
	claim := l.claim
	if claim.Cost = units; s.burst > 0 {
		claim.Limit, claim.Burst = s.limit, s.burst // a bucket refills at the rate of its latest call
	}
	limiter := engine.Limiter{Store: lateRefunds{s.store, l.asked + time.Second}, Holds: &s.store.refunds}
	hold := limiter.Hold(claim, l.decision)
	go func() {
		_ = hold.Settle(context.Background(), 0) // the hold sends it again
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.returning -= units; s.returning == 0 && s.returned != nil {
			close(s.returned)
			s.returned = nil
		}
	}()
}

// lateRefunds takes off a bucket's refund what has refilled since the refund was due.
type lateRefunds struct {
	*Store
	due time.Duration
}

func (r lateRefunds) Adjust(ctx context.Context, a engine.Adjustment) (int64, error) {
	if late := r.now() - r.due; late > 0 && a.Claim.Policy.Bursts() {
		refilled := float64(a.Claim.Limit) * float64(late.Microseconds()) / float64(a.Claim.Policy.Window())
		a.Refund = int64(max(0, float64(a.Refund)-refilled))
	}
	return r.Store.Adjust(ctx, a)
}
