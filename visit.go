package ratelimit

import (
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/hint"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
)

const visitVar = "ratelimit_engine.visit"

// visit is what all ratelimit_engine handlers know of one request, error routes included.
type visit struct {
	replacer *caddy.Replacer
	bearer   *bearer // of the latest handler with a jwt block
	latest   *pass

	// turnedAway is set by a 400, so that a limiter in the error route does not repeat it.
	turnedAway bool

	// What {http.ratelimit.*} tells of.
	outcome outcome
	subject *meeting

	first pass // most requests have one, and so one allocation
}

// outcome is a value of {http.ratelimit.outcome}. Between rules the highest wins.
type outcome uint8

const (
	outcomeAllowed outcome = iota + 1
	outcomeDryRun
	outcomeFailed
	outcomeRejected
)

func (o outcome) String() string {
	return [...]string{"", "allowed", "dry_run", "failed", "rejected"}[o]
}

func visitOf(r *http.Request) *visit {
	vars := r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	v, known := vars[visitVar].(*visit)
	if !known {
		v = &visit{replacer: r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)}
		vars[visitVar] = v
		v.replacer.Map(v.placeholder)
	}
	return v
}

// String keeps keys out of anything that prints the request's variables.
func (v *visit) String() string { return v.outcome.String() }

// begin starts the request's way through one handler.
func (v *visit) begin(h *Handler, r *http.Request) *pass {
	p := &v.first
	if v.latest != nil {
		p = &pass{earlier: v.latest}
	}
	p.handler, p.visit, v.latest = h, v, p
	if h.JWT != nil {
		v.bearer = &bearer{config: h.JWT, request: r}
	}
	return p
}

// tell offers a rule's result to the placeholders.
func (v *visit) tell(o outcome, m *meeting) {
	if o > v.outcome || o == v.outcome && outranks(m, v.subject) {
		v.outcome, v.subject = o, m
	}
}

func outranks(a, b *meeting) bool {
	if a.rule.DryRun != b.rule.DryRun {
		return b.rule.DryRun
	}
	return headers.Tighter(&a.decision, &b.decision)
}

func (v *visit) placeholder(name string) (any, bool) {
	if claim, ok := strings.CutPrefix(name, placeholder.JWT); ok {
		if v.bearer != nil {
			return v.bearer.claim(claim), true
		}
		hint.Once(v.latest.handler.logger, "a claim was read before any handler with a jwt block had run, so it has no value",
			placeholder.JWT+"*", "add a jwt block to ratelimit_engine")
	}
	name, ok := strings.CutPrefix(name, "http.ratelimit.")
	if !ok {
		return nil, false
	}
	var rule string
	var d engine.Decision
	if v.subject != nil {
		rule, d = v.subject.rule.Name, v.subject.decision
	}
	number := func(value int64, known bool) (any, bool) {
		if !known {
			return nil, true
		}
		return value, true
	}
	switch name {
	case "outcome":
		return v.outcome.String(), true
	case "rule":
		return rule, true
	case "limit":
		return number(d.Limit, d.Answered)
	case "remaining":
		return number(d.Remaining, d.Answered)
	case "reset_after":
		return number(headers.Seconds(d.ResetAfter), d.Answered)
	case "retry_after":
		return number(headers.Seconds(d.RetryAfter), d.RetryAfter > 0)
	}
	return nil, false
}
