package request

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/hint"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/token"
)

const stateVar = "ratelimit_engine.state"

// state is what all ratelimit_engine handlers know of one request, error routes included.
type state struct {
	replacer *caddy.Replacer
	token    *token.Bearer // of the latest handler with a jwt block
	body     *bodyState    // nil unless a handler can read the body
	ledger   ledger
	shown    *charge // the one that {http.ratelimit.*} tells of
	latest   *evaluation
	waited   time.Duration

	// gotBadRequest is set by a 400, so that a limiter in the error route does not repeat it.
	gotBadRequest bool
	grpcRefusal   int16 // the HTTP status that it stands for

	first evaluation // most requests have one, and so one allocation
}

func stateOf(r *http.Request) *state {
	vars := r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	s, known := vars[stateVar].(*state)
	if !known {
		s = &state{replacer: r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)}
		vars[stateVar] = s
		s.replacer.Map(s.placeholder)
	}
	return s
}

func (s *state) newEvaluation(h *Handler, r *http.Request) *evaluation {
	e := &s.first
	if e.handler != nil {
		e = new(evaluation)
	}
	e.handler, e.state, e.earlier, s.latest = h, s, s.latest, e
	if h.Token != nil {
		s.token = h.Token.BearerOf(r)
	}
	return e
}

// String is the outcome. It keeps keys out of anything that prints the request's variables.
func (s *state) String() string {
	return s.shown.outcome()
}

// offer shows a charge in the placeholders, if it says more than the one that they show.
func (s *state) offer(c *charge) {
	if s.shown == nil || saysMore(c, s.shown) {
		s.shown = c
	}
}

func saysMore(a, b *charge) bool {
	switch first, second := a.claim.Outcome(&a.decision), b.claim.Outcome(&b.decision); {
	case first != second:
		return first.WorseThan(second)
	case a.claim.DryRun != b.claim.DryRun:
		return b.claim.DryRun
	}
	return headers.Tighter(&a.decision, &b.decision)
}

func (s *state) placeholder(name string) (any, bool) {
	if path, ok := strings.CutPrefix(name, placeholder.JWT); ok {
		if s.token != nil {
			return s.token.Get(path), true
		}
		hint.Once(s.first.handler.Log.Logger, "a claim was read before any handler with a jwt block had run, so it has no value",
			placeholder.JWT+"*", "add a jwt block to ratelimit_engine")
	}
	if path, ok := strings.CutPrefix(name, placeholder.Body); ok && s.body != nil {
		return s.body.field(path), true
	}
	name, ok := strings.CutPrefix(name, "http.ratelimit.")
	if !ok {
		return nil, false
	}
	if name == "waited" {
		return float64(s.waited.Milliseconds()) / 1000, true
	}
	if name == "cost" {
		return s.billed().placeholder(name)
	}
	if rule, ok := strings.CutPrefix(name, "rules."); ok {
		dot := strings.LastIndexByte(rule, '.') // a rule's name can have dots too
		return s.chargeOf(rule[:max(dot, 0)]).placeholder(rule[dot+1:])
	}
	return s.shown.placeholder(name)
}

// billed returns the charge that {http.ratelimit.cost} tells of: the first whose
// cost is measured, else the first with a response_cost, else the one that is shown.
func (s *state) billed() *charge {
	billed, best := s.shown, 0
	for e := s.latest; e != nil; e = e.earlier {
		for i := range slices.Backward(e.charges) {
			c, rank := &e.charges[i], 0
			if cost := c.rule.ResponseCost; cost != nil && c.account != nil {
				if rank = 1; cost.Varies() || cost.Source.Kind != 0 {
					rank = 2
				}
			}
			if rank > 0 && rank >= best {
				billed, best = c, rank
			}
		}
	}
	return billed
}

// chargeOf returns the latest charge under a rule's name, or nil.
func (s *state) chargeOf(rule string) *charge {
	for e := s.latest; e != nil; e = e.earlier {
		for c := range e.eachRule {
			if c.rule.Name == rule && c.account != nil {
				return c
			}
		}
	}
	return nil
}

func (c *charge) outcome() string {
	if c == nil {
		return ""
	}
	return c.claim.Outcome(&c.decision).String()
}

// placeholder returns one of a charge's figures. Those of a nil charge are known, and empty.
func (c *charge) placeholder(name string) (any, bool) {
	var rule string
	var d engine.Decision
	var limited bool
	if c != nil {
		rule, d, limited = c.rule.Name, c.decision, c.decision.Answered && !c.claim.Unlimited()
	}
	number := func(value int64, known bool) (any, bool) {
		if !known {
			return nil, true
		}
		return value, true
	}
	switch name {
	case "outcome":
		return c.outcome(), true
	case "rule":
		return rule, true
	case "cost":
		if c == nil {
			return nil, true
		}
		return c.cost, true
	case "limit":
		return number(d.Limit, limited)
	case "used":
		return number(d.Used, d.Answered)
	case "remaining":
		return number(d.Remaining, limited)
	case "reset_after":
		return number(headers.Seconds(d.ResetAfter), d.Answered)
	case "retry_after":
		return number(headers.Seconds(d.RetryAfter), d.RetryAfter > 0)
	}
	return nil, false
}
