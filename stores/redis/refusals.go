package redis

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

const maxRefusals = 100_000

// refusal is what Redis last said of a client that it refused. Its ends are in
// microseconds, on the clock of refusals.
type refusal struct {
	used                      int64
	waitEnd, resetEnd, banEnd int64
	learnt                    instant
	banned                    bool

	// outdated is nil, or is set once this node knows that the counter has changed.
	outdated *atomic.Bool
}

func (r *refusal) outdate() {
	if r.outdated != nil {
		r.outdated.Store(true)
	}
}

// refusals remembers whom Redis has refused or banned, so that they can stay
// refused while it gives no answer. When it is full, the policy with the most
// loses its oldest, and bans go after waits.
type refusals struct {
	clock func() time.Time // nil for the monotonic clock
	count atomic.Int64

	mu       sync.Mutex
	policies map[engine.Fingerprint]*policyRefusals
}

type policyRefusals struct {
	waits, bans *simplelru.LRU[digest, refusal]
}

func (p *policyRefusals) len() int { return p.waits.Len() + p.bans.Len() }

func (p *policyRefusals) listOf(r *refusal) *simplelru.LRU[digest, refusal] {
	if r.banned {
		return p.bans
	}
	return p.waits
}

// now returns the time since some fixed instant.
func (m *refusals) now() time.Duration {
	if m.clock != nil {
		return time.Duration(m.clock().UnixNano())
	}
	return monotonic()
}

// learn takes note of the readings of a call.
func (m *refusals) learn(c *call) {
	var now int64
	locked := false
	for _, r := range c.requests {
		for i := range r.claims {
			claim, reading := &r.claims[i], &r.readings[i].Reading
			refused := reading.BannedFor > 0 || reading.Wait > 0 && r.op != opInspect
			if !refused && (m.count.Load() == 0 || claim.Burst == 0) {
				continue
			}
			if !locked {
				m.mu.Lock()
				defer m.mu.Unlock()
				now, locked = m.now().Microseconds(), true
			}
			if r.op == opAdjust || reading.Stamp != 0 {
				known, _ := m.find(claim.Policy, claim.digest)
				known.outdate()
			}
			if refused {
				m.remember(claim, reading, now)
			} else {
				m.relent(claim, reading.Stamp != 0 && r.op == opTake || r.op == opAdjust && r.refund > r.charge, c.sent)
			}
		}
	}
}

func (m *refusals) remember(c *claim, reading *engine.Reading, now int64) {
	wait := reading.Wait
	if c.Policy.Leases() {
		wait = min(wait, time.Second.Microseconds()) // as the client was told
	}
	known := m.remove(c.Policy, c.digest)
	if known.used != reading.Used || known.banned != (reading.BannedFor > 0) {
		known.outdate()
	}
	if m.count.Load() >= maxRefusals {
		m.evict()
	}
	p := m.policies[c.Policy.Fingerprint()]
	if p == nil {
		p = new(policyRefusals)
		p.waits, _ = simplelru.NewLRU[digest, refusal](maxRefusals, nil) // only a size below 1 fails
		p.bans, _ = simplelru.NewLRU[digest, refusal](maxRefusals, nil)
		m.policies[c.Policy.Fingerprint()] = p
	}
	known = refusal{reading.Used, now + wait, now + reading.Reset, now + reading.BannedFor, monotonic(), reading.BannedFor > 0, known.outdated}
	p.listOf(&known).Add(c.digest, known)
	m.count.Add(1)
}

// relent forgets a client that Redis shows to have no ban after all, or to have
// room again. Replies can overtake each other, so only a later call counts.
func (m *refusals) relent(c *claim, hasRoom bool, sent instant) {
	known, found := m.find(c.Policy, c.digest)
	if found && sent > known.learnt && (hasRoom || c.Ban() > 0 && known.banEnd > m.now().Microseconds()) {
		m.remove(c.Policy, c.digest)
		known.outdate()
	}
}

func (m *refusals) find(policy *engine.Policy, d digest) (refusal, bool) {
	p := m.policies[policy.Fingerprint()]
	if p == nil {
		return refusal{}, false
	}
	if known, found := p.bans.Peek(d); found {
		return known, true
	}
	return p.waits.Peek(d)
}

func (m *refusals) remove(policy *engine.Policy, d digest) refusal {
	known, found := m.find(policy, d)
	if found {
		m.policies[policy.Fingerprint()].listOf(&known).Remove(d)
		m.count.Add(-1)
	}
	return known
}

// watch returns a flag that is set once this node knows that a refused claim's
// counter has changed. It returns nil if the refusal has been lifted already.
func (m *refusals) watch(c *engine.Claim, neverFits bool) *atomic.Bool {
	key := digestOf(c.Key)
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, found := m.find(c.Policy, key); !found && neverFits { // with no units used, this refuses no other claim
		m.remember(&claim{*c, key}, &engine.Reading{Wait: floodMemory.Microseconds()}, m.now().Microseconds())
	}
	known, found := m.find(c.Policy, key)
	if found && (known.outdated == nil || known.outdated.Load()) {
		known.outdated = new(atomic.Bool)
		m.policies[c.Policy.Fingerprint()].listOf(&known).Add(key, known)
	}
	return known.outdated
}

func (m *refusals) evict() {
	var largest *policyRefusals
	for _, p := range m.policies {
		if largest == nil || p.len() > largest.len() {
			largest = p
		}
	}
	if largest.waits.Len() > largest.len()/8 {
		largest.waits.RemoveOldest()
	} else {
		largest.bans.RemoveOldest()
	}
	m.count.Add(-1)
}

func (m *refusals) forget(policy *engine.Policy, d digest) {
	m.mu.Lock()
	defer m.mu.Unlock()
	known := m.remove(policy, d)
	known.outdate()
}

// prune drops refusals that have ended: a bounded number, so that no reply waits for it.
func (m *refusals) prune() {
	m.mu.Lock()
	defer m.mu.Unlock()
	now, budget := m.now().Microseconds(), 4096
	for fingerprint, p := range m.policies {
		for _, list := range [...]*simplelru.LRU[digest, refusal]{p.waits, p.bans} {
			for ; budget > 0; budget-- {
				if _, oldest, found := list.GetOldest(); !found || max(oldest.waitEnd, oldest.banEnd) > now {
					break
				}
				list.RemoveOldest()
				m.count.Add(-1)
			}
		}
		if p.len() == 0 {
			delete(m.policies, fingerprint)
		}
	}
}

// Recall implements [engine.Recaller], for the 100,000 latest refusals and bans.
// A claim that would have fitted then, as under a larger plan, is not refused.
func (s *Store) Recall(c engine.Claim) (d engine.Decision, refused bool) {
	m, key := &s.refusals, digestOf(c.Key)
	m.mu.Lock()
	defer m.mu.Unlock()
	known, found := m.find(c.Policy, key)
	if !found {
		return d, false
	}
	now := m.now().Microseconds()
	reading := engine.Reading{Used: known.used, Reset: max(0, known.resetEnd-now)}
	if c.Ban() > 0 {
		reading.BannedFor = max(0, known.banEnd-now)
	}
	if need := c.Need(); need > 0 && need > c.Burst-known.used {
		reading.Wait = max(0, known.waitEnd-now)
	}
	if reading.Wait == 0 && reading.BannedFor == 0 {
		return d, false
	}
	c.Interpret(&reading, &d)
	return d, true
}

var _ engine.Recaller = (*Store)(nil)
