package ratelimit

import (
	"cmp"
	"crypto/sha256"
	"fmt"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/metrics"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

// ruleGroup is the rules of one name in one config. They share counters.
type ruleGroup struct {
	rules   []*Rule
	backend *backend
	counts  *metrics.Rule

	// If a name is enforced in one place and a dry run in another, the dry run
	// counts under trial, where it cannot spend what is enforced.
	enforced bool
	trial    *engine.Policy
}

// join adds a rule to the group of its name, if it agrees with those before it.
func (a *App) join(r *Rule, backend *backend) (group *ruleGroup, err error) {
	if group = a.groups[r.Name]; group == nil {
		group = &ruleGroup{backend: backend}
		group.counts, _ = share(a, r.Name, func() (*metrics.Rule, error) { return new(metrics.Rule), nil }, nil)
		a.groups[r.Name] = group
	} else {
		ours, theirs := r.terms(backend), group.rules[0].terms(group.backend)
		for i, term := range ours {
			if term != theirs[i] {
				return nil, fmt.Errorf("it has %s here and %s elsewhere, but rules of one name share counters: make them agree, or rename one",
					term, theirs[i])
			}
		}
	}
	group.rules = append(group.rules, r)
	group.enforced = group.enforced || !r.DryRun
	if r.DryRun && group.trial == nil {
		config := r.policy.Config()
		config.Name += "(dry)"
		if !r.policy.Traits().Bursts {
			config.Burst = 0
		}
		group.trial, err = engine.NewPolicy(config)
	}
	return group, err
}

// terms returns what rules of one name must agree on.
func (r *Rule) terms(backend *backend) [6]string {
	config, limit := r.policy.Config(), r.limit()
	quota := func(q *Quota) string {
		if q.varies() {
			return fmt.Sprintf("{%s} %d", q.name, q.Units)
		}
		return fmt.Sprint(q.Units)
	}
	return [...]string{
		"algorithm " + r.policy.Traits().Name,
		"limit " + quota(limit),
		"window " + syntax.FormatDuration(config.Window),
		"burst " + quota(cmp.Or(r.Burst, limit)),
		"ban " + syntax.FormatDuration(config.Ban),
		"backend " + backend.name,
	}
}

// counters returns the policy that a rule's requests count under.
func (r *Rule) counters() *engine.Policy {
	if r.DryRun && r.group.enforced {
		return r.group.trial
	}
	return r.policy
}

// deriveName names a rule by what it is, so that the name is the same on every
// node and after unrelated edits. A change to what is digested would reset the
// counters of every unnamed rule.
func deriveName(h httpcaddyfile.Helper, matcherSet caddy.ModuleMap, rule Rule) string {
	rule.Limit, rule.Burst = nil, nil
	rule.Algorithm, rule.OnMissingKey = syntax.Fold(rule.Algorithm), syntax.Fold(rule.OnMissingKey)
	// Named routes are read with a State of their own, and so are counted apart.
	sum := sha256.Sum256(fmt.Appendf(nil, "%s %s %t", h.JSON(matcherSet), h.JSON(rule), h.IsNamedRoute()))
	name := fmt.Sprintf("rule_%x", sum[:5])

	twins, _ := h.State[moduleName+"."+name].(int)
	h.State[moduleName+"."+name] = twins + 1
	if twins > 0 {
		return fmt.Sprint(name, "_", twins+1)
	}
	return name
}
