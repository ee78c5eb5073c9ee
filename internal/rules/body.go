package rules

import (
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/meter"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
)

// Estimator tells how many tokens a request is likely to use.
type Estimator interface {
	Estimate(meter.Kind) int64
}

// BodyUse is which of a rule's options need the request's body.
type BodyUse struct {
	Any   bool
	Cost  bool     // its costs do
	Terms bool     // its matchers, keys, limits or calendar do
	Paths []string // of the fields that it reads
}

// NoteBodyUse sets Body, from Inputs.
func (r *Rule) NoteBodyUse() {
	use := BodyUse{Cost: slices.ContainsFunc(r.Costs, func(c Cost) bool { return c.Estimate != 0 })}
	for _, in := range r.Inputs {
		for _, name := range in.Sources {
			path, isField := strings.CutPrefix(name, placeholder.Body)
			if !isField {
				continue
			}
			switch use.Paths = append(use.Paths, path); in.Option {
			case "cost":
				use.Cost = true
			case "response_cost":
				r.ResponseCost.BodyPaths = append(r.ResponseCost.BodyPaths, path)
			default:
				use.Terms = true
			}
		}
	}
	use.Any = use.Cost || len(use.Paths) > 0 || r.ResponseCost != nil && r.ResponseCost.Source.Kind&meter.Tokens != 0
	if r.Body = use; len(use.Paths) > 0 {
		placeholdersLast(r.Matchers)
		for _, cost := range r.Costs {
			placeholdersLast(cost.Matchers)
		}
	}
}

// placeholdersLast keeps a body from being read for a request that a path or a
// method leaves out. Caddy loads the matchers of a set in any order.
func placeholdersLast(sets caddyhttp.MatcherSets) {
	rank := map[string]int{"not": 1, "vars": 2, "vars_regexp": 2, "expression": 2}
	for _, set := range sets {
		slices.SortStableFunc(set, func(a, b any) int { return rank[caddy.GetModuleName(a)] - rank[caddy.GetModuleName(b)] })
	}
}

// ClaimsWithoutBody returns claims that are refused only if the request's own will be,
// whatever its body holds. If the cost depends on the body, only a ban refuses them.
func (r *Rule) ClaimsWithoutBody(req *http.Request, replacer *caddy.Replacer) []engine.Claim {
	if r.DryRun || r.Body.Terms {
		return nil
	}
	claims, _, _ := r.AppendClaims(nil, req, replacer, nil) // matching in earnest reports any error
	for i := range claims {
		claims[i].Reserve = claims[i].Reserve && !r.Body.Cost
	}
	return claims
}
