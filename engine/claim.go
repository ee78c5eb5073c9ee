package engine

import "time"

// Claim is what one request asks of one policy. Make one with [Policy.Claim].
type Claim struct {
	Policy *Policy
	Key    string
	Cost   int64

	// Limit and Burst are the figures for this request. Change them with
	// [Claim.SetQuota].
	Limit, Burst int64

	// Reserve marks Cost as an estimate that a [Hold] will settle. Such a
	// claim needs a unit to be left even at no cost, and its refusal starts no
	// ban unless the policy has a BanAfter.
	Reserve bool

	// DryRun makes a claim that is decided and charged as usual, but whose
	// refusal does not stop the other claims of its request.
	DryRun bool

	// Tentative marks a claim that will be made again if it is refused, so that
	// its refusal starts no ban.
	Tentative bool

	unlimited bool
	calendar  *Calendar // nil for the policy's
}

// SetQuota gives the claim its own limit and burst, as a customer's plan does.
// Units that the key has spent stay spent. A figure of 0 refuses the claim, and
// one that is too large is lowered to the largest allowed. An algorithm that
// has no burst ignores it.
func (c *Claim) SetQuota(limit, burst int64) {
	c.Limit = min(max(limit, 0), MaxUnits)
	c.Burst = c.Limit
	if c.Policy.traits.Bursts {
		c.Burst = min(max(burst, 0), largestBurst(c.Limit, c.Policy.window))
	}
}

// SetUnlimited makes a claim that is counted and never refused, not even during
// a ban. It also sets DryRun, so that the claim cannot make its request fail.
//
// A bucket keeps the claim's rate, and counts until it is empty. A higher rate
// would wipe out what is used, and a debt could last for years.
func (c *Claim) SetUnlimited() {
	if !c.Policy.traits.Bursts {
		c.SetQuota(MaxUnits, MaxUnits)
	}
	c.unlimited, c.DryRun = true, true
}

// Unlimited reports whether [Claim.SetUnlimited] has been called.
func (c *Claim) Unlimited() bool { return c.unlimited }

// Ban returns the length of a first ban under the claim in microseconds, or 0.
func (c *Claim) Ban() int64 {
	if c.unlimited {
		return 0
	}
	return c.Policy.ban
}

// SetCalendar gives the claim its own zone and reset day, as a customer's
// account does. If they do not fit the policy, it changes nothing.
func (c *Claim) SetCalendar(zone *time.Location, resetDay int) error {
	calendar := Calendar{Period: c.Policy.config.Calendar.Period, Zone: zone, ResetDay: resetDay}
	err := calendar.validate()
	if err == nil {
		c.calendar = &calendar
	}
	return err
}

// Calendar returns the claim's calendar, which must not be changed, or nil if it has none.
func (c *Claim) Calendar() *Calendar {
	if c.calendar != nil {
		return c.calendar
	}
	return c.Policy.calendar
}

// Need returns the units that must be free for the claim to pass.
func (c *Claim) Need() int64 {
	if c.Reserve {
		return max(c.Cost, 1)
	}
	return c.Cost
}

// StartsBan reports whether a refusal of the claim counts towards its policy's ban.
func (c *Claim) StartsBan() bool { return !c.Tentative && !c.bansBySettling() }

func (c *Claim) bansBySettling() bool { return c.Reserve && c.Policy.config.BanAfter == 0 }

func (c *Claim) neverFits() bool {
	return c.Burst == 0 || c.Need() > c.Burst
}

func (c *Claim) moment(now int64) Moment {
	return Moment{Now: now, Limit: c.Limit, Window: c.Policy.window, calendar: c.Calendar()}
}

// Decision is the answer to one claim.
type Decision struct {
	// Answered is false if the store failed. The other fields are then zero.
	Answered bool

	// Allowed is true if this claim fits. It is charged only if the other
	// claims of its request fit too.
	Allowed bool

	// Never is true if no wait would make the claim fit.
	Never bool

	// Local is true if the answer came from [Limiter.Local].
	Local bool

	// BanStarted is 0 unless this decision has started a ban. It is then [BanStart.Number].
	BanStarted int32

	// Limit is the capacity: the burst, where there is one.
	Limit int64

	// Used is the units in use, which settling can take past Limit.
	Used int64

	// Remaining is the units left, and 0 during a ban.
	Remaining int64

	// ResetAfter is the time until no units are in use and any ban has ended.
	ResetAfter time.Duration

	// RetryAfter is the exact wait after which this same claim fits. It is 0
	// if Allowed or Never.
	RetryAfter time.Duration

	// BannedFor is the time that the key's ban still has to run.
	BannedFor time.Duration

	// Stamp is the receipt for an [Adjustment], and 0 if nothing was charged.
	Stamp int64
}

// Outcome returns what a decision means for this claim alone.
func (c *Claim) Outcome(d *Decision) Outcome {
	switch {
	case !d.Answered:
		return Failed
	case d.Allowed:
		return Admitted
	case c.DryRun:
		return WouldRefuse
	}
	return Refused
}

// Reading is what a driver finds for one claim, in Go or in Lua.
type Reading struct {
	Used      int64 // with the claim's cost, if that was charged
	Wait      int64 // until the counter has room for the claim
	Reset     int64 // until no units are in use
	BannedFor int64
	Stamp     int64

	BanStarted int32
}

// Interpret writes the decision that a reading amounts to.
func (c *Claim) Interpret(r *Reading, d *Decision) {
	// Field by field, since a composite literal would be built apart and copied.
	d.Answered, d.Local, d.Never, d.BanStarted = true, false, c.neverFits(), r.BanStarted
	d.Allowed = !d.Never && r.Wait == 0 && r.BannedFor == 0
	d.Limit, d.Used, d.Remaining, d.Stamp = c.Burst, r.Used, max(0, c.Burst-r.Used), r.Stamp
	d.ResetAfter, d.RetryAfter, d.BannedFor = duration(r.Reset), duration(r.Wait), 0
	if c.Policy.traits.Leases {
		// Slots come back when work ends, which nobody can foresee.
		d.ResetAfter, d.RetryAfter = min(d.ResetAfter, 1)*time.Second, min(d.RetryAfter, 1)*time.Second
	}
	if r.BannedFor > 0 {
		d.Remaining, d.BannedFor = 0, duration(r.BannedFor)
		d.ResetAfter, d.RetryAfter = max(d.ResetAfter, d.BannedFor), max(d.RetryAfter, d.BannedFor)
	}
	if c.unlimited {
		d.Allowed, d.Never, d.RetryAfter = true, false, 0
	} else if d.Never {
		d.RetryAfter = 0
	}
}

func duration(microseconds int64) time.Duration {
	return time.Duration(min(microseconds, horizon)) * time.Microsecond
}

// Adjustment changes a charge after the fact. It serves to settle a
// reservation, to renew or release a slot, and to give a charge back.
type Adjustment struct {
	Claim Claim
	Stamp int64 // of the charge

	// Refund is given back first, as far as the charge still counts.
	Refund int64

	// Charge is then taken at the present moment, even past the limit.
	Charge int64

	// Settled is the final cost of a reservation. It counts towards a ban.
	Settled int64

	// BanStarted, unless it is nil, gets what [Decision.BanStarted] would.
	BanStarted *int32
}

// Settlement returns the adjustment that replaces a charged claim's cost with the
// final one. An estimate does not count towards a ban.
func (c *Claim) Settlement(stamp, final int64, isEstimate bool) Adjustment {
	a := Adjustment{Claim: *c, Stamp: stamp, Refund: max(0, c.Cost-final), Charge: max(0, final-c.Cost)}
	if c.Ban() > 0 && c.Policy.config.BanAfter == 0 && !isEstimate {
		a.Settled = final
	}
	return a
}
