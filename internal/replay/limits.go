package replay

import (
	"cmp"
	"slices"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

// never is the need of a client that no limit would spare, because of the burst.
const never = engine.MaxUnits + 1

// measure returns each client's peak use in a window, and the lowest limit under which it is never refused.
func (d *demand) measure(rule *rules.Rule) (peaks, needs []int64, err error) {
	if rule.Policy.Leases() {
		peaks, err = d.peaksInFlight()
		for i, peak := range peaks {
			needs = append(needs, (peak+d.clients[i].scale-1)/d.clients[i].scale)
		}
		return peaks, needs, err
	}
	config := rule.Policy.Config()
	if config.Limit, config.Burst, config.Ban, config.LaterBans, config.BanAfter = 1, 0, 0, nil, 0; rule.Policy.Bursts() {
		config.Algorithm = engine.FixedWindow{} // a bucket has no windows of its own
	}
	unlimited := trial{demand: d, limits: slices.Repeat([]int64{engine.MaxUnits}, len(d.clients))}
	if unlimited.policy, err = engine.NewPolicy(config); err == nil {
		err = unlimited.run()
	}
	if err == nil {
		needs, err = d.search(rule, unlimited.peaks)
	}
	return unlimited.peaks, needs, err
}

func (d *demand) peaksInFlight() ([]int64, error) {
	peaks, inFlight, costs := make([]int64, len(d.clients)), make([]int64, len(d.clients)), make([]int64, d.slots)
	return peaks, d.each(func(e event) {
		if e.kind == openClaim {
			costs[e.slot], inFlight[e.client] = e.units, inFlight[e.client]+e.units
			peaks[e.client] = max(peaks[e.client], inFlight[e.client])
		} else {
			inFlight[e.client] -= costs[e.slot]
		}
	})
}

// bracket is the search for one client's lowest limit. It steps away from its first
// guess by ever longer steps until it has both ends, and then halves the distance.
type bracket struct {
	refused, spared int64 // the highest limit that has refused it, and the lowest that has not
	guess, step     int64
}

func (b *bracket) note(spared bool) {
	if spared {
		b.spared, b.guess = b.guess, b.guess-b.step
	} else {
		b.refused, b.guess = b.guess, b.guess+b.step
	}
	if b.step = min(4*b.step, never); b.guess <= b.refused || b.guess >= b.spared {
		b.guess, b.step = (b.refused+b.spared)/2, never
	}
}

// search tries all clients' guesses in each pass. Under a window, a client's peak is its need, and two passes show that.
func (d *demand) search(rule *rules.Rule, peaks []int64) ([]int64, error) {
	t := trial{demand: d, policy: rule.Policy, limits: make([]int64, len(peaks))}
	if rule.Burst != nil && !rule.Burst.Varies() {
		t.burst = rule.Burst.Units
	}
	brackets := make([]bracket, len(peaks))
	for i, peak := range peaks {
		brackets[i] = bracket{spared: never, guess: min(max(peak, 1), engine.MaxUnits), step: 1}
		if rule.Policy.Bursts() {
			brackets[i].step += peak / 2
		}
	}
	isOpen := func(b bracket) bool { return b.spared-b.refused > 1 }
	for slices.ContainsFunc(brackets, isOpen) {
		for i, b := range brackets {
			if t.limits[i] = 0; isOpen(b) {
				t.limits[i] = b.guess
			}
		}
		if err := t.run(); err != nil {
			return nil, err
		}
		for i := range brackets {
			if isOpen(brackets[i]) {
				brackets[i].note(t.limits[i] > 0)
			}
		}
	}
	needs := make([]int64, len(brackets))
	for i, b := range brackets {
		needs[i] = b.spared
	}
	return needs, nil
}

// trial plays a demand on the engine's driver, with a limit for each client.
type trial struct {
	*demand
	policy *engine.Policy
	burst  int64 // 0 if it follows the limit

	limits []int64 // 0 for a client that is left out, or has been refused
	peaks  []int64 // the most units that each client has had in use
}

func (t *trial) run() error {
	records, open := make([]engine.Record, len(t.clients)), make([]engine.Adjustment, t.slots)
	t.peaks = make([]int64, len(t.clients))
	claims, decisions := make([]engine.Claim, 1), make([]engine.Decision, 1)
	return t.each(func(e event) {
		limit, c := t.limits[e.client], &claims[0]
		if limit == 0 {
			return
		}
		record, peak := records[e.client:e.client+1], &t.peaks[e.client]
		if e.kind >= settled {
			a := open[e.slot].Claim.Settlement(open[e.slot].Stamp, e.units, e.kind == estimated)
			engine.Apply(&a, &record[0], e.time)
			*peak = max(*peak, record[0].Counter.Used)
			return
		}
		client := &t.clients[e.client]
		*c = t.policy.Claim("", e.units)
		c.SetQuota(limit*client.scale, cmp.Or(t.burst, limit)*client.scale)
		if c.Reserve = e.kind == openClaim; client.calendar != nil && *client.calendar != *c.Calendar() {
			_ = c.SetCalendar(client.calendar.Zone, client.calendar.ResetDay) // it was valid for the request
		}
		if engine.Decide(claims, record, e.time, decisions); !decisions[0].Allowed {
			t.limits[e.client] = 0
		} else if *peak = max(*peak, decisions[0].Used); c.Reserve {
			open[e.slot] = engine.Adjustment{Claim: *c, Stamp: decisions[0].Stamp}
		}
	})
}
