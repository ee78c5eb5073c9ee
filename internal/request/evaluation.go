package request

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/client"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/meter"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

// evaluation is one handler's work on one request.
type evaluation struct {
	handler *Handler
	state   *state
	address string // the client's
	charges []charge
	session backend.Session
	writer  headers.Writer
	early   *earlyBody    // nil unless the request has waited
	body    *bodyReader   // nil unless a rule can read the request's body
	meter   *meter.Writer // nil unless a cost is in the response's body
	earlier *evaluation   // of the same request

	decided     int64 // in Unix microseconds, if a header needs it
	outcome     engine.Outcome
	preflight   bool
	reserves    bool  // it has gone on under a rule with response_cost
	returned    bool  // the next handler did, and did not panic
	errorStatus int32 // of the error that it returned

	oneCharge [1]charge // saves a handler with one rule an allocation
}

// charge is one rule that applies to a request.
type charge struct {
	rule     *rules.Rule
	cost     int64        // the final one, once that is known
	claim    engine.Claim // for the part of cost that the request has not paid yet
	decision engine.Decision
	asks     bool // false if nothing is left to ask the store
	held     bool
	nextUnit uint32 // seconds, for the IETF fields of a rule with no unit left

	account *account // own, unless the request has met this name and key before
	own     account

	sentCost string // as the response's header had it
}

// match finds the rules that apply to the request, and what it owes each.
func (e *evaluation) match(r *http.Request, notCaddys bool) error {
	if notCaddys {
		defer client.SetAddress(r, client.Address(r))
		client.SetAddress(r, e.address)
	}
	if e.handler.isUsage(r) {
		return e.matchAll(r)
	}
	if e.body != nil {
		e.body.matching = e.body
		defer func() { e.body.matching = nil }()
	}
	byHand := e.handler.Manual.Contents()
	if byHand.HasNetworks() && e.refusesAddress(r) || e.body != nil && e.refusesUnread(r) {
		return nil
	}
	e.charges = e.oneCharge[:0]
	if n := len(e.handler.Rules); n > 1 {
		e.charges = make([]charge, 0, n)
	}
	for _, rule := range e.handler.Rules {
		claims, err := e.claimsOf(rule, r, make([]engine.Claim, 0, 1))
		if byHand.Bans > 0 && e.refusesKeys(rule, claims) {
			return nil
		}
		if len(e.charges)+len(claims) > engine.MaxClaims {
			err = rule.BadRequest(errTooManyKeys)
		}
		if err == nil {
			for i := range claims {
				e.addCharge(rule, &claims[i])
			}
		} else if !rule.DryRun && !e.state.gotBadRequest {
			e.charges, e.state.gotBadRequest = nil, true
			return err
		}
	}
	e.preflight = rules.IsPreflight(r)
	return nil
}

// claimsOf appends what the request asks of one rule.
func (e *evaluation) claimsOf(rule *rules.Rule, r *http.Request, claims []engine.Claim) ([]engine.Claim, error) {
	claims, lacksKey, err := rule.AppendClaims(claims, r, e.state.replacer, e.body)
	if len(claims) > 0 && rule.Body.Any {
		e.body.prepare(rule.ResponseCost)
	}
	isKnown := e.handler.Witness == nil || e.handler.Witness.Knows(r, rule, slices.Clone(claims))
	// An ambiguous token or field reads as none, which must not take a request out of a rule.
	if conflict := cmp.Or(e.state.token.TakeConflict(), e.body.takeProblem()); conflict != nil {
		err = rule.BadRequest(conflict)
	}
	if !isKnown {
		return nil, nil
	}
	if lacksKey {
		rule.Group.Counts.MissingKey.Add(1)
	}
	return claims, err
}

var errTooManyKeys = fmt.Errorf("the request has over %d keys under all rules together", engine.MaxClaims)

func (e *evaluation) addCharge(rule *rules.Rule, claim *engine.Claim) {
	earlier, skip := e.state.ledger.find(claim, e.handler.Backend.OnFailure)
	if skip {
		return
	}
	e.charges = append(e.charges, charge{rule: rule, cost: claim.Cost, claim: *claim, account: earlier, asks: true})
	if c := &e.charges[len(e.charges)-1]; earlier != nil {
		c.claim.Cost, c.asks = earlier.due(claim)
	}
}

// decide charges all the rules or none, and holds the costs that stay open.
func (e *evaluation) decide(r *http.Request) {
	ctx := r.Context()
	if e.handler.Headers.HasReset() {
		e.decided = e.handler.Clock.Now().UnixMicro() // before the call, so that a window's end is not rounded past
	}
	e.outcome = e.take(r)
	for i := range e.charges {
		c := &e.charges[i]
		switch {
		case c.account == nil:
			c.account = e.state.ledger.open(&c.own, &c.claim)
		case !c.asks:
			c.decision = *c.account.decision
			c.decision.Stamp = 0
		case !c.decision.Allowed && c.decision.Answered && !c.decision.Never:
			// The retry will have paid nothing, and so needs room for the whole cost.
			c.decision.RetryAfter = max(c.decision.RetryAfter, e.waitFor(ctx, c, c.cost))
		}
		if d := &c.decision; d.Allowed && d.Remaining == 0 && e.handler.Headers.HasDraft() && !c.claim.Policy.Leases() && !c.claim.DryRun {
			c.nextUnit = uint32(headers.Seconds(e.waitFor(ctx, c, 1)))
		}
		if c.held = c.account.enter(&c.claim, c.cost, &c.decision, e.proceeds()); c.held {
			e.session.Hold(c.claim, c.decision)
		}
	}
	if !e.session.HasHolds() {
		e.session.End(ctx, nil) // so that a long response keeps no old store open
	}
}

func (e *evaluation) proceeds() bool {
	return e.outcome == engine.Admitted || e.outcome == engine.Unchecked
}

// batch is the working memory of take.
type batch struct {
	claims    [engine.MaxClaims]engine.Claim
	decisions [engine.MaxClaims]engine.Decision
}

var batches = sync.Pool{New: func() any { return new(batch) }}

// take gets a decision for each charge that asks for one.
func (e *evaluation) take(r *http.Request) engine.Outcome {
	var claims []engine.Claim
	var decisions []engine.Decision
	var onWait func(int) func()
	if e.mayWait() { // a pooled batch is too large for thousands of requests to hold
		decisions, onWait = make([]engine.Decision, len(e.charges)), e.watchWaits(r)
	} else {
		b := batches.Get().(*batch)
		defer batches.Put(b)
		claims, decisions = b.claims[:0], b.decisions[:]
	}
	for i := range e.charges {
		if e.charges[i].asks {
			if claims = append(claims, e.charges[i].claim); e.handler.Witness != nil {
				e.handler.Witness.Asks(r, e.charges[i].rule, &e.charges[i].claim)
			}
		}
	}
	if len(claims) == 0 {
		return engine.Admitted
	}
	outcome := e.session.Take(r.Context(), claims, decisions[:len(claims)], onWait)
	for i := range e.charges {
		if e.charges[i].asks {
			e.charges[i].decision, decisions = decisions[0], decisions[1:]
		}
	}
	return outcome
}

// waitFor asks the store how long it will be until a cost fits. Without an answer it returns 0.
func (e *evaluation) waitFor(ctx context.Context, c *charge, cost int64) time.Duration {
	claim := c.claim
	claim.Cost = cost
	d, _ := e.session.Store(c.decision.Local).Inspect(ctx, claim)
	return d.RetryAfter
}

// eachRule yields one charge for each rule. Of a request's several keys, that is the tightest.
func (e *evaluation) eachRule(yield func(*charge) bool) {
	for i := 0; i < len(e.charges); {
		tightest := &e.charges[i]
		for i++; i < len(e.charges) && e.charges[i].rule == tightest.rule; i++ {
			if saysMore(&e.charges[i], tightest) {
				tightest = &e.charges[i]
			}
		}
		if !yield(tightest) {
			return
		}
	}
}

// countUnits is for a cost that has become final.
func (c *charge) countUnits() {
	c.rule.Group.Counts.Units.Add(uint64(c.cost))
	c.rule.Group.Counts.Top.Add(observe.Units, c.claim.Key, c.cost, c.rule)
}

// report gives the decisions to the metrics, the log and the placeholders.
func (e *evaluation) report(r *http.Request) {
	for c := range e.eachRule {
		outcome, counts := c.claim.Outcome(&c.decision), c.rule.Group.Counts
		if e.handler.Witness != nil && c.asks {
			e.handler.Witness.Decided(r, c.rule, &c.claim, &c.decision)
		}
		if outcome == engine.Refused || outcome == engine.WouldRefuse {
			counts.Top.Add(observe.Refusals, c.claim.Key, 1, c.rule)
		}
		switch outcome {
		case engine.Admitted:
			if c.own.status == admitted {
				if counts.Allowed.Add(1); !c.claim.Reserve {
					c.countUnits()
				}
			}
		case engine.WouldRefuse:
			counts.DryRun.Add(1)
			e.handler.Log.Refused(e.address, c.rule.Name, &c.claim, &c.decision)
		case engine.Refused:
			if counts.Rejected.Add(1); e.body != nil {
				e.handler.Bodies.refused.note(&c.claim, true)
			}
			e.handler.Log.Refused(e.address, c.rule.Name, &c.claim, &c.decision)
		}
		if outcome != engine.Failed || !c.claim.DryRun {
			e.state.offer(c)
		}
	}
}
