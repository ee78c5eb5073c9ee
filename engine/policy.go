package engine

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"time"
)

// Bounds of a policy.
const (
	MaxUnits  = 1_000_000_000_000 // for a limit or a burst
	MinWindow = time.Millisecond
	MaxWindow = 366 * 24 * time.Hour // also for a ban
	MaxWait   = time.Hour
)

// DefaultQueue is the default of [PolicyConfig.Queue].
const DefaultQueue = 100

// leaseWindow is the window of an algorithm that leases. Units that nobody
// renews last between one and two of them.
const leaseWindow = 14 * time.Second

// PolicyConfig describes a [Policy].
type PolicyConfig struct {
	// Policies with the same Name, Algorithm and Window share counters.
	Name string

	// Algorithm defaults to [FixedWindow].
	Algorithm Algorithm

	// Limit is the units in each window, from 1 to MaxUnits.
	Limit int64

	// Window is from MinWindow to MaxWindow, and zero for [Concurrency] or with a Calendar.
	Window time.Duration

	// Calendar, if it has a period, gives a [FixedWindow] days, weeks, months or
	// years. A new zone or reset day applies from each key's next window on.
	Calendar Calendar

	// Burst is the capacity of [TokenBucket] and [GCRA]. It defaults to Limit.
	Burst int64

	// Ban, if set, shuts a key out for this long once it is refused or, for
	// claims that reserve, once settled units alone have used the limit up.
	Ban time.Duration

	// LaterBans are the lengths of a key's second ban, its third, and so on. The
	// last repeats. A key starts again at Ban after a day without a ban, or after
	// the longest length if that is more.
	LaterBans []time.Duration

	// BanAfter, if set, starts a ban only at this many refusals, within one Window
	// from the first of them. That holds for claims that reserve too, whose
	// settled units then start none.
	BanAfter int64

	// Prefetch lets a process take units of a busy key from Redis ahead of time,
	// and spend them without asking. The limit still holds, but a decision's
	// figures can be a second old. It is not for an algorithm that logs or
	// leases, and changes nothing for claims that reserve or in memory.
	Prefetch bool

	// Wait, if set, lets a claim that does not fit wait up to this long for its
	// turn, from 1ms to MaxWait. It needs [Limiter.Queues].
	Wait time.Duration

	// Queue is the most requests that wait for one key in one process, up to
	// MaxWaiting. It defaults to DefaultQueue.
	Queue int
}

// PolicyError reports a field of a [PolicyConfig] that is out of bounds.
type PolicyError struct {
	Field   string // in lower case
	Problem string
}

func (e *PolicyError) Error() string { return e.Field + " " + e.Problem }

// Policy is a validated limit. It is immutable.
type Policy struct {
	config      PolicyConfig
	algorithm   Algorithm // the config's, or the one for its calendar
	calendar    *Calendar
	traits      Traits
	window, ban int64
	bans        BanTerms
	linger      int64
	capacity    int64
	id          string
	fingerprint Fingerprint
}

// NewPolicy validates a config. Its errors are of type [*PolicyError].
func NewPolicy(config PolicyConfig) (*Policy, error) {
	if config.Algorithm == nil {
		config.Algorithm = FixedWindow{}
	}
	traits := config.Algorithm.Traits()
	if err := cmp.Or(config.validate(traits), config.validateBans()); err != nil {
		return nil, err
	}
	if traits.Bursts {
		config.Burst = cmp.Or(config.Burst, config.Limit)
	}
	if config.Wait > 0 {
		config.Queue = cmp.Or(config.Queue, DefaultQueue)
	}
	p := &Policy{config: config, algorithm: config.Algorithm, ban: config.Ban.Microseconds(), capacity: cmp.Or(config.Burst, config.Limit)}
	p.bans, p.config.LaterBans = config.banTerms(), slices.Clone(config.LaterBans)
	p.window = cmp.Or(config.Window, leaseWindow).Microseconds()
	var window fmt.Stringer = time.Duration(p.window) * time.Microsecond
	if period := config.Calendar.Period; period != 0 {
		p.algorithm, p.calendar, window = calendarWindow{}, &p.config.Calendar, period
		p.window = (periods[period].days * 24 * time.Hour).Microseconds()
		p.linger = shortest(p.window)
	}
	p.traits, p.id = p.algorithm.Traits(), fmt.Sprintf("%s:%s:%s", config.Name, traits.Name, window)
	sum := sha256.Sum256([]byte(p.id))
	p.fingerprint = Fingerprint{binary.LittleEndian.Uint64(sum[:]), binary.LittleEndian.Uint64(sum[8:])}
	return p, nil
}

const durationBounds = "must be from 1ms to 366d, not %s"

func (c *PolicyConfig) validate(traits Traits) error {
	const units = "must be from 1 to 1000000000000, not %d"
	switch {
	case c.Name == "":
		return &PolicyError{"name", "is missing"}
	case c.Limit < 1 || c.Limit > MaxUnits:
		return &PolicyError{"limit", fmt.Sprintf(units, c.Limit)}
	case c.Burst != 0 && !traits.Bursts:
		return &PolicyError{"burst", "does not apply to " + traits.Name + ": remove it, or use token_bucket or gcra"}
	case c.Burst < 0 || c.Burst > MaxUnits:
		return &PolicyError{"burst", fmt.Sprintf(units, c.Burst)}
	case c.Wait != 0 && (c.Wait < time.Millisecond || c.Wait > MaxWait):
		return &PolicyError{"wait", fmt.Sprintf("must be from 1ms to 1h, not %s", c.Wait)}
	case c.Queue != 0 && c.Wait == 0:
		return &PolicyError{"queue", "needs wait: add the longest that a request may wait, as in wait 10s"}
	case c.Queue < 0 || c.Queue > MaxWaiting:
		return &PolicyError{"queue", fmt.Sprintf("must be from 1 to %d, not %d", MaxWaiting, c.Queue)}
	case c.Prefetch && (traits.Leases || traits.Logs):
		return &PolicyError{"prefetch", "does not apply to " + traits.Name + ": remove it, or use fixed_window, sliding_counter, token_bucket or gcra"}
	case c.Calendar != Calendar{} && traits.Name != FixedWindow{}.Traits().Name:
		return &PolicyError{"window", "follows the calendar, which " + traits.Name + " cannot: use fixed_window, or write a duration such as 30d"}
	case c.Calendar != Calendar{} && c.Window != 0:
		return &PolicyError{"window", "cannot stand beside a calendar: keep one"}
	case traits.Leases && c.Window != 0:
		return &PolicyError{"window", "does not apply to " + traits.Name + ": remove it"}
	case traits.Leases && c.Ban != 0:
		return &PolicyError{"ban", "does not apply to " + traits.Name + ": remove it"}
	case traits.Leases:
		return nil
	case c.Calendar == Calendar{} && (c.Window < MinWindow || c.Window > MaxWindow):
		return &PolicyError{"window", fmt.Sprintf(durationBounds, c.Window)}
	case c.Calendar != Calendar{}:
		return c.Calendar.validate()
	case c.Burst > largestBurst(c.Limit, c.Window.Microseconds()):
		return &PolicyError{"burst", "would take over 100 years to refill: lower it, or raise the limit"}
	}
	return nil
}

// largestBurst returns the units that refill within the horizon.
func largestBurst(limit, window int64) int64 {
	units, _ := mulDiv(horizon, limit, 0, window)
	return min(units, MaxUnits)
}

// Config returns what the policy was made from, with its defaults filled in.
// [NewPolicy] makes an equal policy from it.
func (p *Policy) Config() PolicyConfig { return p.config }

// Traits returns the traits of the algorithm that a store runs for the policy.
func (p *Policy) Traits() Traits { return p.traits }

// Leases is [Traits.Leases], without a copy of the other traits.
func (p *Policy) Leases() bool { return p.traits.Leases }

// Bursts is [Traits.Bursts], likewise.
func (p *Policy) Bursts() bool { return p.traits.Bursts }

// Waits reports whether the policy has a [PolicyConfig.Wait].
func (p *Policy) Waits() bool { return p.config.Wait > 0 }

// Prefetches is [PolicyConfig.Prefetch], without a copy of the config.
func (p *Policy) Prefetches() bool { return p.config.Prefetch }

// ID names the policy's counters, as in "api:gcra:1m0s". It leaves out the
// limit and the burst, so that counters outlive a change of either.
func (p *Policy) ID() string { return p.id }

// Fingerprint is a digest of a policy's ID.
type Fingerprint struct{ High, Low uint64 }

// Fingerprint returns the digest of [Policy.ID].
func (p *Policy) Fingerprint() Fingerprint { return p.fingerprint }

// Window returns the window that the algorithm runs under, in microseconds.
// For a calendar it is the usual length.
func (p *Policy) Window() int64 { return p.window }

// Linger returns for how many microseconds a counter must be kept after its units have lapsed.
func (p *Policy) Linger() int64 { return p.linger }

// Ban returns the length of a first ban in microseconds, or 0.
func (p *Policy) Ban() int64 { return p.ban }

// Claim asks for cost units for a key, under the policy's own limit.
func (p *Policy) Claim(key string, cost int64) Claim {
	return Claim{Policy: p, Key: key, Cost: cost, Limit: p.config.Limit, Burst: p.capacity}
}
