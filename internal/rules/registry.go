package rules

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/manual"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/reload"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

// Group is the rules of one name in one config. They share counters.
type Group struct {
	Rules   []*Rule
	Backend *backend.Backend
	Counts  *observe.RuleCounts
	Manual  *manual.Table

	// If a name is enforced in one place and a dry run in another, the dry run
	// counts under trial, where it cannot spend what is enforced.
	Enforced bool
	trial    *engine.Policy

	member *member // of an unnamed rule, if its backend keeps the table of sites
}

// Places describes the sites of the group's rules, and their matchers. "*" is all requests.
func (g *Group) Places() (site, matcher string) {
	var sites, matchers []string
	for _, r := range g.Rules {
		sites, matchers = append(sites, r.Site...), append(matchers, cmp.Or(strings.Join(r.Conditions, " and "), "*"))
	}
	return strings.Join(slices.Compact(slices.Sorted(slices.Values(sites))), ", "), strings.Join(slices.Compact(slices.Sorted(slices.Values(matchers))), "; ")
}

// Registry is the rules and backends of one config. It grows while that config
// loads, and only then becomes visible to others, through [Running].
type Registry struct {
	Groups   map[string]*Group
	Backends backend.Set
	Tokens   *observe.TokenCounts // nil unless a handler has a jwt block
	Manual   *manual.Table
	Log      observe.RefusalLog // for what is done by hand

	scope *reload.Scope

	// Of the unnamed rules.
	names      map[string]string // by the name in the config
	applicants map[string]*applicant
	tables     map[*backend.Backend]*sharedTable
}

// started has the registries of the configs that have started and not ended. A
// reload makes them two for a moment.
var started struct {
	sync.Mutex
	registries []*Registry
}

// NewRegistry returns an empty registry, which is published when its config starts.
func NewRegistry(scope *reload.Scope) *Registry {
	r := &Registry{
		Groups: map[string]*Group{}, Backends: backend.Set{}, scope: scope,
		names: map[string]string{}, applicants: map[string]*applicant{}, tables: map[*backend.Backend]*sharedTable{},
	}
	scope.OnStart(r.updateQueues)
	scope.OnStart(func() {
		started.Lock()
		defer started.Unlock()
		started.registries = append(started.registries, r)
	})
	scope.OnCleanup(func() {
		started.Lock()
		defer started.Unlock()
		started.registries = slices.DeleteFunc(started.registries, func(other *Registry) bool { return other == r })
	})
	return r
}

func (r *Registry) updateQueues() {
	policies := map[*backend.Backend][]*engine.Policy{}
	for _, group := range r.Groups {
		rule := group.Rules[0]
		policy := rule.Policy
		if group.member != nil {
			policy = cmp.Or(group.member.policy.Load(), policy)
		}
		if !rule.Limit.Varies() && (rule.Burst == nil || !rule.Burst.Varies()) { // a fallback is no request's own limit
			policies[group.Backend] = append(policies[group.Backend], policy)
		}
	}
	for b, policies := range policies {
		b.UpdateQueues(policies)
	}
}

// Now returns the time on the config's clock.
func (r *Registry) Now() time.Time { return r.scope.Clock.Now() }

// Running returns the registry of the running config, which may be empty.
func Running() *Registry {
	started.Lock()
	defer started.Unlock()
	if len(started.registries) == 0 {
		return new(Registry)
	}
	return started.registries[len(started.registries)-1]
}

// Add puts a rule in the group of its name, if it agrees with those before it.
func (r *Registry) Add(rule *Rule, b *backend.Backend) (err error) {
	group := r.Groups[rule.Name]
	if group == nil {
		group = &Group{Backend: b, Manual: r.Manual}
		group.Counts = reload.Keep(r.scope, rule.Name, func() *observe.RuleCounts { return observe.NewRuleCounts(rule.Name, r.scope.Clock) },
			func(counts *observe.RuleCounts) { counts.Top.Stop() })
		r.Groups[rule.Name], group.member = group, r.join(rule, group)
	} else {
		theirs := append(group.Rules[0].Terms(), "backend "+group.Backend.Name)
		for i, term := range append(rule.Terms(), "backend "+b.Name) {
			if term != theirs[i] {
				return fmt.Errorf("it has %s here and %s elsewhere, but rules of one name share counters: make them agree, or rename one", term, theirs[i])
			}
		}
	}
	rule.Group, group.Rules, group.Enforced = group, append(group.Rules, rule), group.Enforced || !rule.DryRun
	if rule.DryRun && group.trial == nil {
		config := rule.Policy.Config()
		config.Name += "(dry)"
		group.trial, err = engine.NewPolicy(config)
	}
	return err
}

// Terms returns the options that rules of one name must agree on.
func (r *Rule) Terms() []string {
	config := r.Policy.Config()
	return []string{
		"algorithm " + config.Algorithm.Traits().Name,
		"limit " + r.Limit.String(),
		"window " + r.WindowText(),
		strings.Join(strings.Fields(fmt.Sprint("timezone ", r.Zone.Written, " ", config.Calendar.Zone)), " "),
		strings.Join(strings.Fields(fmt.Sprint("reset_day ", r.ResetDay.Written, " ", max(config.Calendar.ResetDay, 1))), " "),
		"burst " + cmp.Or(r.Burst, &r.Limit).String(),
		"ban " + r.BanText(),
		fmt.Sprint("ban_after ", config.BanAfter),
	}
}

// BanText returns the lengths of the rule's bans as the config has them, or "0s".
func (r *Rule) BanText() string {
	config := r.Policy.Config()
	text := syntax.FormatDuration(config.Ban)
	for _, length := range config.LaterBans {
		text += " " + syntax.FormatDuration(length)
	}
	return text
}

// Collect sends the metrics of the running config.
func Collect(scrape observe.Scrape) {
	r := Running()
	scrape.Tokens(r.Tokens)
	if r.Manual != nil {
		scrape.ByHand(r.Manual.Contents().Bans, r.Manual.Contents().Overrides)
	}
	for name, group := range r.Groups {
		scrape.Rule(name, group.Counts, slices.ContainsFunc(group.Rules, (*Rule).Waits))
	}
	for name, b := range r.Backends {
		scrape.Backend(name, b.Counts, b.Store(), b.Health())
	}
}
