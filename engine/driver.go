package engine

// This file is the driver of stores that decide in Go. Its twin is
// stores/redis/driver.lua. A store locks the records, reads its clock, calls
// Decide, Apply or Inspect, and saves the cells that changed.

// maxUsed bounds an overdraft, so that sums of units stay exact in Lua.
const maxUsed = 4 * MaxUnits

// Cell is one stored value. The zero Cell is a new one.
type Cell struct {
	State

	// Since is when the cell was last as new. A charge from before then has
	// lapsed, and a refund of it would free somebody else's units.
	Since int64

	// The driver sets these, and a store need not keep them.
	Changed bool  // the cell must be saved
	Expires int64 // the instant from which a changed cell can be dropped
	Used    int64 // the units in use
}

// Record is all that is stored for one policy and key.
type Record struct {
	Counter Cell

	// Ban holds the key's ban, and what counts towards the next. Only a policy with a ban uses it.
	Ban Cell

	// Tally counts settled units alone, under the same algorithm as Counter.
	// Only Apply uses it, and only for a policy with a ban.
	Tally Cell
}

func (cell *Cell) advance(algorithm Algorithm, m Moment) {
	cell.Used, cell.Changed = algorithm.Advance(&cell.State, m)
	if cell.Used == 0 {
		cell.Since = m.Now
	}
}

func (cell *Cell) take(algorithm Algorithm, m Moment, units int64) (stamp int64) {
	cell.Used += units
	cell.Changed = true
	return algorithm.Take(&cell.State, m, units)
}

// overdraw takes units without asking whether they fit.
func (cell *Cell) overdraw(algorithm Algorithm, m Moment, units int64) (stamp int64) {
	if units = min(units, maxUsed-cell.Used); units <= 0 {
		return 0
	}
	return cell.take(algorithm, m, units)
}

// expire sets Expires, and returns the time until no units are in use.
func (cell *Cell) expire(p *Policy, m Moment) int64 {
	reset := p.algorithm.Wait(&cell.State, m, 0)
	cell.Expires = m.Now + reset + p.linger
	return reset
}

func (r *Record) hasRoom(c *Claim) bool {
	need := c.Need()
	return need == 0 || need <= c.Burst-r.Counter.Used
}

func (r *Record) fits(c *Claim, now int64) bool {
	return c.Burst > 0 && r.hasRoom(c) && r.bannedFor(c, now) == 0
}

// conclude charges an advanced record if asked to, and completes the decision.
func (r *Record) conclude(c *Claim, now int64, charge bool, d *Decision) {
	if c.Burst == 0 {
		c.Interpret(&Reading{}, d)
		return
	}
	reading := Reading{BanStarted: d.BanStarted}
	algorithm, m, counter := c.Policy.algorithm, c.moment(now), &r.Counter
	if charge && c.Cost > 0 {
		reading.Stamp = counter.take(algorithm, m, c.Cost)
	} else if !r.hasRoom(c) && !c.neverFits() {
		reading.Wait = algorithm.Wait(&counter.State, m, c.Burst-c.Need())
	}
	reading.Used, reading.Reset = counter.Used, counter.expire(c.Policy, m)
	reading.BannedFor = r.bannedFor(c, now)
	c.Interpret(&reading, d)
}

// Decide is [Store.Take] on the claims' records.
func Decide(claims []Claim, records []Record, now int64, decisions []Decision) {
	admit := true
	for i := range claims {
		c, r := &claims[i], &records[i]
		if c.Burst > 0 {
			r.Counter.advance(c.Policy.algorithm, c.moment(now))
		}
		fits := r.fits(c, now)
		decisions[i].Allowed, decisions[i].BanStarted = fits, 0
		if !fits {
			admit = admit && c.DryRun
			if c.Burst > 0 && c.StartsBan() {
				decisions[i].BanStarted = r.offend(c, now)
			}
		}
	}
	for i := range claims {
		records[i].conclude(&claims[i], now, admit && decisions[i].Allowed, &decisions[i])
	}
}

// Inspect is [Store.Inspect] on a copy of the claim's record.
func Inspect(c Claim, r Record, now int64) (d Decision) {
	if c.Burst > 0 {
		r.Counter.advance(c.Policy.algorithm, c.moment(now))
	}
	r.conclude(&c, now, false, &d)
	return d
}

// Apply is [Store.Adjust] on the claim's record.
func Apply(a *Adjustment, r *Record, now int64) (stamp int64) {
	p := a.Claim.Policy
	algorithm, m := p.algorithm, a.Claim.moment(now)

	r.Counter.advance(algorithm, m)
	if a.Refund > 0 && r.Counter.Used > 0 && a.Stamp >= r.Counter.Since {
		algorithm.Refund(&r.Counter.State, m, a.Stamp, a.Refund)
		r.Counter.advance(algorithm, m)
		r.Counter.Changed = true
	}
	stamp = r.Counter.overdraw(algorithm, m, a.Charge)
	r.Counter.expire(p, m)

	if a.Settled > 0 && a.Claim.Ban() > 0 {
		r.Tally.advance(algorithm, m)
		r.Tally.overdraw(algorithm, m, a.Settled)
		r.Tally.expire(p, m)
		if r.Tally.Used >= a.Claim.Burst {
			if number := r.offend(&a.Claim, now); a.BanStarted != nil {
				*a.BanStarted = number
			}
		}
	}
	return stamp
}

// MoveCounter returns a counter with as many units in use at the instant to as
// a cell has at from. It is for a store whose clock is set back.
func MoveCounter(p *Policy, cell Cell, from, to int64) (moved Cell) {
	algorithm, claim := p.algorithm, p.Claim("", 0)
	cell.advance(algorithm, claim.moment(from))
	m := claim.moment(to)
	moved.advance(algorithm, m)
	moved.overdraw(algorithm, m, cell.Used)
	moved.expire(p, m)
	moved.Changed = true
	return moved
}
