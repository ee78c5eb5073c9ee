package request

import (
	"net/http"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/client"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/manual"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

func (e *evaluation) addressBans() []*manual.Entry {
	if network, ok := client.ParseNetwork(e.address); ok {
		return e.handler.Manual.Covering(network)
	}
	return nil
}

// refusesAddress reports whether the client's address is banned by hand under a
// rule that matches the request, whatever that rule's key is.
func (e *evaluation) refusesAddress(r *http.Request) bool {
	bans := e.addressBans()
	for i := 0; len(bans) > 0 && i < len(e.handler.Rules); i++ {
		rule := e.handler.Rules[i]
		if ban := manual.LongestBan(bans, rule.Name); ban != nil && !rule.DryRun {
			matches, _ := rule.Matchers.AnyMatchWithError(r) // matching in earnest reports any error
			if _, _ = e.state.token.TakeConflict(), e.body.takeProblem(); matches {
				key, _ := rules.ByIP.Resolve(r) // it never fails
				return e.refuseByHand(rule, rule.ClaimOf(key, 0), ban)
			}
		}
	}
	return false
}

// refusesKeys reports whether the key of any of a rule's claims is banned by hand.
func (e *evaluation) refusesKeys(rule *rules.Rule, claims []engine.Claim) bool {
	for i := range claims {
		if ban := rule.BanByHand(claims[i].Key); ban != nil {
			claim := claims[i]
			if claim.Unlimited() {
				claim = rule.ClaimOf(keyresolvers.ParseKey(claim.Key), 0)
			}
			return e.refuseByHand(rule, claim, ban)
		}
	}
	return false
}

// refuseByHand returns false for the error page of a request that has been refused already.
func (e *evaluation) refuseByHand(rule *rules.Rule, claim engine.Claim, ban *manual.Entry) bool {
	if shown := e.state.shown; shown != nil && shown.claim.Outcome(&shown.decision) == engine.Refused {
		return false
	}
	left := e.handler.Manual.Left(ban)
	e.refuseAtOnce(rule, claim, engine.Decision{Answered: true, Limit: claim.Burst, ResetAfter: left, RetryAfter: left, BannedFor: left})
	return true
}

// refuseAtOnce makes a refusal the request's only charge, so that nothing is asked of the store.
func (e *evaluation) refuseAtOnce(rule *rules.Rule, claim engine.Claim, refusal engine.Decision) {
	e.charges, e.outcome = append(e.oneCharge[:0], charge{rule: rule, cost: claim.Cost, claim: claim, decision: refusal}), engine.Refused
	e.decided = e.handler.Clock.Now().UnixMicro()
	c := &e.charges[0]
	c.account = e.state.ledger.open(&c.own, &c.claim)
	c.account.enter(&c.claim, c.cost, &c.decision, false)
}

// BanStarted implements [engine.BanObserver].
func (e *evaluation) BanStarted(start engine.BanStart) {
	for i := 0; i < len(e.charges) && !start.Claim.DryRun; i++ {
		if c := &e.charges[i]; c.claim.Policy.Fingerprint() == start.Claim.Policy.Fingerprint() {
			banned := c.rule.ClientOf(start.Claim.Key)
			c.rule.Group.Counts.Bans.Add(1)
			e.handler.Log.BanStarted(observe.Ban{Rule: c.rule.Name, Address: e.address, Client: banned, Length: start.Length, Number: start.Number})
			e.handler.Backend.NameBan(start, observe.BanName(banned, start.Local))
			return
		}
	}
}
