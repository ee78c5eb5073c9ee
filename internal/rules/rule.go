// Package rules has the compiled form of rules, which requests only read, and
// the registry of all rules in a config.
package rules

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/client"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/manual"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/meter"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

// MissingKey says what a rule does with a request for which no key resolves.
type MissingKey string

// The choices of on_missing_key.
const (
	LimitByIP MissingKey = "ip"
	Skip      MissingKey = "skip"
	Reject    MissingKey = "reject"
)

// ByIP is the key of a rule that has none of its own, or lacks it.
var ByIP keyresolvers.Resolver = new(keyresolvers.IP)

// Rule is one limit. It does not change once its config has loaded.
type Rule struct {
	Name   string
	Policy *engine.Policy
	DryRun bool

	Matchers      caddyhttp.MatcherSets
	Keys          []keyresolvers.Resolver // tried in order
	MayLackKey    bool
	OnMissingKey  MissingKey
	ShowsKeys     bool // also those that may be secrets
	publicSources []string

	Limit          Value
	Burst          *Value // nil if it follows the limit
	Zone, ResetDay Value  // only their placeholders; the policy has the fallbacks
	Costs          []Cost
	ResponseCost   *ResponseCost // nil if the cost is final at once

	Exempt     *client.Networks // its handler's
	Inputs     []Input
	Body       BodyUse
	Site       []string // its hosts, or else its server's addresses
	Conditions []string // the matchers that a request must pass, as text

	Logger *zap.Logger
	Group  *Group // set by [Registry.Add]
}

// Input is a placeholder that an option reads.
type Input struct {
	Option, Placeholder string
	Guessed             bool     // from the text of a matcher
	Sources             []string // the placeholder, and all that map and vars make it of
}

// OwnMatcher is the option of an input that is read before the handler runs.
const OwnMatcher = "its matcher"

// Cost is the units that matching requests take. Without matchers it is the default.
type Cost struct {
	Matchers caddyhttp.MatcherSets
	Value
	Estimate meter.Kind // if it is not 0, the cost is the request's likely tokens
}

// AppendClaims appends what a request asks of the rule: nothing if the rule
// leaves it out, and otherwise a claim for each of its keys.
// If tokens is nil, a cost from the body is 0. lacksKey is for the metrics.
func (r *Rule) AppendClaims(claims []engine.Claim, req *http.Request, replacer *caddy.Replacer, tokens Estimator) (_ []engine.Claim, lacksKey bool, _ error) {
	if matches, err := r.Matchers.AnyMatchWithError(req); err != nil || !matches {
		return claims, false, err
	}
	preflight := IsPreflight(req)
	keys, missing, err := r.appendKeys(make([]keyresolvers.Key, 0, 1), req, preflight)
	if lacksKey = missing && !preflight; len(keys) == 0 {
		return claims, lacksKey, r.BadRequest(err)
	}
	var cost int64
	var isEstimate bool
	if tokens != nil || !r.Body.Cost {
		if cost, isEstimate, err = r.cost(req, replacer, tokens); err != nil {
			return claims, lacksKey, err
		}
	}
	plansLimit, plansBurst := r.quotas(replacer)
	for _, key := range keys {
		limit, burst := r.quotasOf(key, plansLimit, plansBurst)
		if preflight {
			if key = PreflightKey(key); limit != unlimited {
				limit, burst = preflightQuota(limit, missing), preflightQuota(burst, missing)
			}
		}
		claim := r.claim(key, cost, limit, burst)
		if isEstimate {
			claim.Cost = min(cost, claim.Burst) // an estimate alone must not refuse for ever
		}
		claims = append(claims, claim)
	}
	if r.Zone.Varies() || r.ResetDay.Varies() {
		r.setCalendar(claims[len(claims)-len(keys):], replacer)
	}
	return claims, lacksKey, nil
}

// UsageClaims returns a free claim for each of a request's keys, whether or not the rule is for that request.
func (r *Rule) UsageClaims(req *http.Request, replacer *caddy.Replacer) (claims []engine.Claim, _ error) {
	keys, missing, err := r.appendKeys(nil, req, false)
	if missing && len(keys) == 0 {
		return nil, nil
	}
	limit, burst := r.quotas(replacer)
	for _, key := range keys {
		limit, burst := r.quotasOf(key, limit, burst)
		claims = append(claims, r.claim(key, 0, limit, burst))
	}
	return claims, r.BadRequest(err)
}

// ClaimOf returns the claim of a key that an operator names, at a cost of 1.
// Placeholders have their fallbacks, unless limit is not 0 and stands in for the rule's.
func (r *Rule) ClaimOf(key keyresolvers.Key, limit int64) engine.Claim {
	if limit == 0 {
		limit = r.Limit.Units
	}
	return r.claim(key, 1, limit, cmp.Or(r.Burst, &Value{Units: limit}).Units)
}

func (r *Rule) claim(key keyresolvers.Key, cost, limit, burst int64) engine.Claim {
	policy := r.Policy
	if r.DryRun && r.Group.Enforced {
		policy = r.Group.trial
	} else if r.Group.member != nil {
		policy = r.Group.member.currentPolicy()
	}
	claim := policy.Claim(key.String(), cost)
	claim.Reserve, claim.DryRun = r.ResponseCost != nil, r.DryRun
	if limit == unlimited {
		claim.SetUnlimited()
	} else if limit != claim.Limit || burst != claim.Burst {
		claim.SetQuota(limit, burst)
	}
	return claim
}

// Waits reports whether a request can wait under the rule.
func (r *Rule) Waits() bool { return r.Policy.Waits() && !r.DryRun }

// BadRequest turns an error that is not nil into a 400, unless it has a status of its own.
func (r *Rule) BadRequest(err error) error {
	if err == nil {
		return nil
	}
	status := http.StatusBadRequest
	if failure, ok := errors.AsType[caddyhttp.HandlerError](err); ok {
		status, err = failure.StatusCode, failure.Err
	}
	return caddyhttp.HandlerError{StatusCode: status, Err: fmt.Errorf("rate limit %s: %w", r.Name, err)}
}

// appendKeys appends a request's keys. missing is true if none of the rule's own has resolved.
func (r *Rule) appendKeys(keys []keyresolvers.Key, req *http.Request, preflight bool) (_ []keyresolvers.Key, missing bool, _ error) {
	for _, resolver := range r.Keys {
		key, err := resolver.Resolve(req)
		if err != nil {
			if several, ok := errors.AsType[keyresolvers.SeveralKeys](err); ok {
				return append(keys, several...), false, nil
			}
			return keys, false, err
		}
		if key.Value != "" {
			return append(keys, key), false, nil
		}
	}
	switch {
	case r.OnMissingKey == Skip:
		return keys, true, nil
	case r.OnMissingKey == Reject && !preflight:
		return keys, true, errors.New("the request has no key")
	}
	key, err := ByIP.Resolve(req)
	return append(keys, key), true, err
}

func (r *Rule) cost(req *http.Request, replacer *caddy.Replacer, tokens Estimator) (units int64, isEstimate bool, _ error) {
	chosen := &Cost{Value: Value{Units: 1}}
	for i := range r.Costs {
		cost := &r.Costs[i]
		matches, err := cost.Matchers.AnyMatchWithError(req)
		if err != nil {
			return 0, false, err
		}
		if matches {
			if chosen = cost; len(cost.Matchers) > 0 {
				break
			}
		}
	}
	if chosen.Estimate != 0 {
		return tokens.Estimate(chosen.Estimate), true, nil
	}
	value := &chosen.Value
	if !value.Varies() {
		return value.Units, false, nil
	}
	if units, ok := parseUnits(cmp.Or(r.lookUp(value, replacer), "1")); ok {
		return units, false, nil
	}
	return 0, false, r.BadRequest(errors.New("the request's cost is not a whole number"))
}

// unlimited is the limit of a request whose placeholder gives that word.
const unlimited = manual.Unlimited

// quotas returns a request's limit and burst.
func (r *Rule) quotas(replacer *caddy.Replacer) (limit, burst int64) {
	if limit = r.quota(&r.Limit, replacer); r.Burst == nil || limit == unlimited {
		return limit, limit
	}
	return limit, r.quota(r.Burst, replacer)
}

func (r *Rule) quota(value *Value, replacer *caddy.Replacer) int64 {
	if !value.Varies() {
		return value.Units
	}
	text := r.lookUp(value, replacer)
	if value == &r.Limit && strings.EqualFold(strings.TrimSpace(text), "unlimited") {
		return unlimited
	}
	if units, ok := syntax.Size(text); ok {
		return units
	}
	if units, ok := r.parse(value, text); ok {
		return units
	}
	return value.Units
}
