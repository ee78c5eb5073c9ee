package request

import (
	"cmp"
	"encoding/json"
	"net/http"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/manual"
)

// usage is the answer at a handler's usage path.
type usage struct {
	Rules []ruleUsage `json:"rules"`
}

type ruleUsage struct {
	Name       string `json:"name"`
	Limit      *int64 `json:"limit"` // null if unlimited, as is Remaining
	Used       int64  `json:"used"`
	Remaining  *int64 `json:"remaining"`
	ResetAfter int64  `json:"reset_after"`
	BannedFor  int64  `json:"banned_for,omitempty"`
}

func (h *Handler) isUsage(r *http.Request) bool {
	return h.UsagePath != "" && r.URL.Path == h.UsagePath && (r.Method == http.MethodGet || r.Method == http.MethodHead)
}

// matchAll finds the caller's keys under each enforced rule, whatever requests that rule is for.
func (e *evaluation) matchAll(r *http.Request) error {
	for _, rule := range e.handler.Rules {
		if rule.DryRun {
			continue
		}
		claims, err := rule.UsageClaims(r, e.state.replacer)
		if conflict := e.state.token.TakeConflict(); conflict != nil {
			err = rule.BadRequest(conflict)
		}
		if err != nil {
			e.charges, e.state.gotBadRequest = nil, true
			return err
		}
		for _, claim := range claims {
			e.charges = append(e.charges, charge{rule: rule, claim: claim})
		}
	}
	return nil
}

// serveUsage answers with the caller's state under the rules that matchAll has found.
func (e *evaluation) serveUsage(w http.ResponseWriter, r *http.Request) error {
	claims, decisions := make([]engine.Claim, len(e.charges)), make([]engine.Decision, len(e.charges))
	for i := range e.charges {
		claims[i] = e.charges[i].claim
	}
	if err := e.handler.Backend.Inspect(r.Context(), claims, decisions); err != nil {
		return e.stop(w, r, errUnavailable)
	}
	addressBans := e.addressBans()
	for i := range e.charges {
		c := &e.charges[i]
		c.decision = decisions[i]
		if ban := cmp.Or(c.rule.BanByHand(c.claim.Key), manual.LongestBan(addressBans, c.rule.Name)); ban != nil {
			left := max(c.decision.BannedFor, e.handler.Manual.Left(ban))
			c.decision.Remaining, c.decision.BannedFor, c.decision.ResetAfter = 0, left, max(c.decision.ResetAfter, left)
		}
	}

	answer := usage{Rules: []ruleUsage{}}
	for c := range e.eachRule {
		d := &c.decision
		rule := ruleUsage{Name: c.rule.Name, Used: d.Used, ResetAfter: headers.Seconds(d.ResetAfter), BannedFor: headers.Seconds(d.BannedFor)}
		if !c.claim.Unlimited() {
			rule.Limit, rule.Remaining = &d.Limit, &d.Remaining
		}
		answer.Rules = append(answer.Rules, rule)
	}
	if headers.ForbidCaching(w.Header()); e.handler.Surroundings.DeferredHeaders {
		headers.KeepCachingForbidden(w.Header())
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(answer) // it fails only if the client has left
	return nil
}
