package engine

import (
	"fmt"
	"time"
)

// This file's twin is stores/redis/bans.lua. In a ban's cell, A is the end of the
// latest ban and B its number. C is the refusals that count towards the next,
// until the instant D. Since is when the latest ban began.

// Bounds of a policy's bans.
const (
	MaxBanLengths = 16
	MaxBanAfter   = 1_000_000
)

// shortestBanMemory is how long after its end a ban makes the next one longer, at least.
const shortestBanMemory = 24 * time.Hour

// BanTerms are a policy's bans, as a driver needs them. Times are microseconds.
type BanTerms struct {
	Lengths []int64 // of the first ban, the second, and so on; the last repeats
	After   int64   // the refusal that starts one, from 1
	Memory  int64   // for how long after a ban's end its number is kept
}

func (c *PolicyConfig) banLengths() []time.Duration {
	return append([]time.Duration{c.Ban}, c.LaterBans...)
}

func (c *PolicyConfig) banTerms() (terms BanTerms) {
	if c.Ban == 0 {
		return terms
	}
	terms.After = max(c.BanAfter, 1)
	for _, length := range c.banLengths() {
		if terms.Lengths = append(terms.Lengths, length.Microseconds()); len(c.LaterBans) > 0 {
			terms.Memory = max(terms.Memory, length.Microseconds(), shortestBanMemory.Microseconds())
		}
	}
	return terms
}

func (c *PolicyConfig) validateBans() error {
	switch {
	case c.Ban == 0 && c.BanAfter != 0:
		return &PolicyError{"ban_after", "needs ban: add its length, as in ban 10m"}
	case c.Ban == 0 && len(c.LaterBans) == 0:
		return nil
	case len(c.LaterBans) >= MaxBanLengths:
		return &PolicyError{"ban", fmt.Sprintf("takes at most %d lengths", MaxBanLengths)}
	case c.BanAfter < 0 || c.BanAfter > MaxBanAfter:
		return &PolicyError{"ban_after", fmt.Sprintf("must be from 1 to %d, not %d", MaxBanAfter, c.BanAfter)}
	}
	for _, length := range c.banLengths() {
		if length < MinWindow || length > MaxWindow {
			return &PolicyError{"ban", fmt.Sprintf(durationBounds, length)}
		}
	}
	return nil
}

// BanTerms returns the terms of the policy's bans, which must not be changed.
func (p *Policy) BanTerms() *BanTerms { return &p.bans }

// length returns that of the ban with a number, from 1.
func (t *BanTerms) length(number int64) int64 {
	return t.Lengths[min(number, int64(len(t.Lengths)))-1]
}

// BanStart tells of a ban that has just begun.
type BanStart struct {
	Claim  *Claim
	Number int // of the key's bans in a row, under a policy with LaterBans; otherwise 1
	Length time.Duration
	Local  bool // it is in [Limiter.Local]
}

// BanObserver is told of each ban that a limiter's own calls start, on any goroutine.
type BanObserver interface {
	BanStarted(BanStart)
}

func tellOfBan(observer BanObserver, c *Claim, number int32, local bool) {
	if observer != nil && number > 0 {
		observer.BanStarted(BanStart{c, int(number), duration(c.Policy.bans.length(int64(number))), local})
	}
}

// RunningBan is a ban that a store holds.
type RunningBan struct {
	Policy       *Policy
	ID           KeyID
	Name         string    // "" if it has been given none
	Since, Until time.Time // Since is zero if it is not known
}

func (r *Record) bannedFor(c *Claim, now int64) int64 {
	if c.Ban() == 0 {
		return 0
	}
	return max(0, r.Ban.A-now)
}

// offend counts a refusal, or settled units that have used the limit up, unless
// a ban runs. It returns the number of the ban that this starts, or 0.
func (r *Record) offend(c *Claim, now int64) int32 {
	ban, terms := &r.Ban, &c.Policy.bans
	if c.Ban() == 0 || ban.A > now {
		return 0
	}
	if now >= ban.A+terms.Memory {
		ban.B = 0
	}
	if now >= ban.D {
		ban.C, ban.D = 0, now+c.Policy.window
	}
	starts := ban.C+1 >= terms.After
	if ban.C++; starts {
		ban.B = min(ban.B+1, maxBanNumber)
		ban.A, ban.C, ban.D, ban.Since = now+terms.length(ban.B), 0, 0, now
	}
	if terms.expire(ban); !starts {
		return 0
	}
	return int32(ban.B)
}

const maxBanNumber = 1_000_000_000

func (t *BanTerms) expire(ban *Cell) {
	ban.Changed, ban.Expires = true, max(ban.A+t.Memory, ban.D)
}

// MoveBan is [MoveCounter] for a ban.
func MoveBan(p *Policy, cell Cell, from, to int64) Cell {
	for _, instant := range []*int64{&cell.A, &cell.D, &cell.Since} {
		*instant = max(0, *instant-from+to)
	}
	p.bans.expire(&cell)
	return cell
}
