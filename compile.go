package ratelimit

// This file turns a rule's config into a rules.Rule. The Caddyfile adapter runs
// it too, with a nil context, to report mistakes with their line.

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/meter"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/routes"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

// ruleCompiler compiles one rule.
type ruleCompiler struct {
	ctx    *caddy.Context
	config *Rule
	rule   rules.Rule
}

func (c *ruleCompiler) reads(option string, guessed bool, placeholders ...string) {
	for _, name := range placeholders {
		c.rule.Inputs = append(c.rule.Inputs, rules.Input{Option: option, Placeholder: name, Guessed: guessed, Sources: []string{name}})
	}
}

func (r *Rule) compile(ctx *caddy.Context, hasJWT bool) (*rules.Rule, error) {
	if r.Name == "" {
		return nil, syntax.Mistakef("name", `is missing: in JSON a rule needs one, as in "name": "api"`)
	}
	if !syntax.IsName(r.Name) {
		return nil, syntax.Mistakef("name", "must be 1 to 64 letters, digits and _-.:/ such as api; to limit by a placeholder, put it in key")
	}
	c := &ruleCompiler{ctx: ctx, config: r, rule: rules.Rule{Name: r.Name, DryRun: r.DryRun}}
	for _, step := range []func() error{c.policy, c.responseCost, c.costs, c.keys} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	if len(r.MatcherSetsRaw) > 0 {
		c.rule.Conditions = []string{routes.Describe(r.MatcherSetsRaw, "")}
	}
	var err error
	if c.rule.Matchers, err = compileMatchers(c, "match", r, r.MatcherSetsRaw); err != nil {
		return nil, err
	}
	for _, in := range c.rule.Inputs {
		if !hasJWT && strings.HasPrefix(in.Placeholder, placeholder.JWT) {
			return nil, syntax.Mistakef(in.Option, "reads a JWT claim, but the handler has no jwt block: "+
				"add one with secret, public_key_file, jwks_url or unverified")
		}
	}
	return &c.rule, nil
}

func (c *ruleCompiler) policy() error {
	guest, err := findAlgorithm(c.config.Algorithm)
	if err != nil {
		return err
	}
	config := engine.PolicyConfig{
		Name: c.config.Name, Window: time.Duration(c.config.Window.Duration), BanAfter: int64(c.config.BanAfter),
		Wait: time.Duration(c.config.Wait), Queue: c.config.Queue, Prefetch: c.config.Prefetch,
	}
	for i, length := range c.config.Ban {
		if i == 0 {
			config.Ban = time.Duration(length)
		} else {
			config.LaterBans = append(config.LaterBans, time.Duration(length))
		}
	}
	if config.Calendar, err = c.calendar(); err != nil {
		return err
	}
	if config.Algorithm, err = guest.load(c.ctx); err != nil {
		return err
	}
	if !config.Algorithm.Traits().Leases && config.Calendar.Period == 0 {
		config.Window = cmp.Or(config.Window, defaultWindow)
	}
	// A fallback can be 0, which a policy cannot hold. Each claim gets the real figures.
	if c.rule.Limit, err = c.quota("limit", cmp.Or(c.config.Limit, &Quota{Units: defaultLimit})); err != nil {
		return err
	}
	if config.Limit = max(c.rule.Limit.Units, 1); c.config.Burst != nil {
		burst, err := c.quota("burst", c.config.Burst)
		if err != nil {
			return err
		}
		c.rule.Burst, config.Burst = &burst, max(burst.Units, 1)
	}
	c.rule.Policy, err = engine.NewPolicy(config)
	if mistake, ok := errors.AsType[*engine.PolicyError](err); ok {
		return syntax.Mistakef(mistake.Field, "%s", mistake.Problem)
	}
	return err
}

func (c *ruleCompiler) quota(option string, q *Quota) (rules.Value, error) {
	if q.Placeholder == "" && q.Units == 0 {
		return rules.Value{}, syntax.Mistakef(option, "must be from 1 to %d, not 0", int64(engine.MaxUnits))
	}
	return c.value(option, &Amount{Units: q.Units, Placeholder: q.Placeholder})
}

func (c *ruleCompiler) value(option string, a *Amount) (v rules.Value, err error) {
	if a == nil {
		return v, syntax.Mistakef(option, `lacks its amount: add "cost": 1`)
	}
	if v.Units, v.Written = a.Units, a.Placeholder; a.Placeholder == "" {
		return v, nil
	}
	if v.Placeholder, err = placeholder.Single(a.Placeholder); err != nil {
		return v, syntax.Mistakef(option, "%v", err)
	}
	if strings.HasPrefix(v.Placeholder, "http.response.") && (option != "response_cost" || placeholder.ResponseField(v.Placeholder) == "") {
		return v, syntax.Mistakef(option, "%s never has a value here: only response_cost reads the response, as {http.response.header.Name}", a.Placeholder)
	}
	c.reads(option, false, v.Placeholder)
	return v, nil
}

func (c *ruleCompiler) capacity() *rules.Value { return cmp.Or(c.rule.Burst, &c.rule.Limit) }

func (c *ruleCompiler) costs() (err error) {
	c.rule.Costs = make([]rules.Cost, len(c.config.Cost))
	hasDefault := false
	for i := range c.config.Cost {
		config, cost := &c.config.Cost[i], &c.rule.Costs[i]
		if cost.Value, err = c.value("cost", config.Amount); err != nil {
			return err
		}
		if cost.Estimate, err = c.estimate(config.Amount); err != nil {
			return err
		}
		switch isDefault := len(config.MatcherSetsRaw) == 0; {
		case cost.Units > c.capacity().Units && !c.capacity().Varies():
			return syntax.Mistakef("cost", "%d can never fit in %d units: lower it, or raise the limit or the burst", cost.Units, c.capacity().Units)
		case isDefault && hasDefault:
			return syntax.Mistakef("cost", "is given twice without a matcher: keep one, or add a matcher as in cost /export 10")
		case isDefault:
			hasDefault = true
		}
		if cost.Matchers, err = compileMatchers(c, "cost", config, config.MatcherSetsRaw); err != nil {
			return err
		}
	}
	return nil
}

// estimate returns the tokens that a cost stands for, if any. Plain "tokens" follows response_cost.
func (c *ruleCompiler) estimate(a *Amount) (meter.Kind, error) {
	source, _, err := meter.Parse(strings.Fields(a.Meter))
	switch final := c.rule.ResponseCost; {
	case err != nil || source.Kind&^meter.Tokens != 0:
		return 0, syntax.Mistakef("cost", "%s is known only from the response: write response_cost %[1]s", a.Meter)
	case source.Kind == meter.Tokens && final != nil && final.Source.Kind&meter.Tokens != 0:
		return final.Source.Kind, nil
	}
	return source.Kind, nil
}

func (c *ruleCompiler) responseCost() error {
	config := c.config.ResponseCost
	if config == nil {
		return nil
	}
	if c.rule.Policy.Leases() {
		return syntax.Mistakef("response_cost", "does not apply to %s: remove it", c.rule.Policy.Traits().Name)
	}
	if c.config.Prefetch {
		return syntax.Mistakef("prefetch", "does not apply with response_cost, which settles each request in the backend: remove one of them")
	}
	value, err := c.value("response_cost", config.Amount)
	if err != nil {
		return err
	}
	source, _, err := meter.Parse(strings.Fields(config.Amount.Meter))
	if units := value.Units; units > c.capacity().Units && units%100 != 0 && http.StatusText(int(min(units, 1000))) != "" {
		return syntax.Mistakef("response_cost", "%d is over the limit and looks like a status: the cost comes first, as in response_cost 1 %[1]d", units)
	}
	c.rule.ResponseCost = &rules.ResponseCost{Value: value, Source: source, Field: placeholder.ResponseField(value.Placeholder)}
	for _, status := range config.Status {
		c.rule.ResponseCost.Statuses = append(c.rule.ResponseCost.Statuses, int(status))
	}
	return err
}

func (c *ruleCompiler) keys() error {
	choice, err := syntax.Choose("on_missing_key", cmp.Or(c.config.OnMissingKey, "ip"), "ip", "skip", "reject")
	if err != nil {
		return err
	}
	c.rule.OnMissingKey = rules.MissingKey(choice)
	for i, raw := range c.config.KeysRaw {
		if i > 0 && !c.rule.MayLackKey {
			return syntax.Mistakef("key", "is never tried after key ip or key global, since several keys are fallbacks: "+
				"put that one last, combine them as {client_ip}:{header.Name}, or write a rule for each")
		}
		var resolver keyresolvers.Resolver
		guest, err := parseGuest[keyresolvers.Resolver](keyresolvers.Namespace, "resolver", "", raw)
		if err == nil {
			resolver, err = guest.load(c.ctx)
		}
		if err != nil {
			return fmt.Errorf("key: %w", err)
		}
		var description keyresolvers.Description
		if describer, ok := resolver.(keyresolvers.Describer); ok {
			description = describer.Describe()
		}
		c.reads("key", false, description.Placeholders...)
		c.rule.Keys, c.rule.MayLackKey = append(c.rule.Keys, resolver), !description.NeverMissing
	}
	if len(c.rule.Keys) == 0 {
		c.rule.Keys = []keyresolvers.Resolver{rules.ByIP}
	}
	return nil
}

// compileMatchers loads an owner's field MatcherSetsRaw, which is raw.
func compileMatchers[Owner Rule | Cost](c *ruleCompiler, option string, owner *Owner, raw caddyhttp.RawMatcherSets) (sets caddyhttp.MatcherSets, err error) {
	if len(raw) == 0 {
		return nil, nil
	}
	c.reads(option, true, routes.InputsOf(raw...)...)
	if c.ctx == nil {
		return nil, nil
	}
	modules, err := c.ctx.LoadModule(owner, "MatcherSetsRaw")
	if err != nil {
		return nil, fmt.Errorf("%s: %w", option, err)
	}
	return sets, sets.FromInterface(modules)
}

// place checks a compiled rule against the routes around its handler, and notes where it stands.
func place(rule *rules.Rule, at *routes.Handler) error {
	if rule.Site = at.Hosts(); len(rule.Site) == 0 {
		rule.Site = at.Addresses()
	}
	for i := range rule.Inputs {
		in := &rule.Inputs[i]
		in.Sources = at.Sources(in.Placeholder)
		if err := checkInput(in, at); err != nil {
			return fmt.Errorf("in site %s: %w", strings.Join(rule.Site, " "), syntax.Mistakef(in.Option, "%v", err))
		}
	}
	rule.Conditions = append(at.Describe(), rule.Conditions...)
	return nil
}

func checkInput(in *rules.Input, at *routes.Handler) error {
	if !in.Guessed && !at.IsMapped(in.Placeholder) {
		if meant := placeholder.NearMiss(in.Placeholder); meant != "" {
			return fmt.Errorf("reads {%s}, which Caddy does not have and no map sets: write %s", in.Placeholder, meant)
		}
	}
	for _, name := range in.Sources {
		isEarly := in.Option == rules.OwnMatcher || strings.HasPrefix(in.Placeholder, "http.vars.")
		if isEarly && strings.HasPrefix(name, placeholder.Body) && !at.IsMapped(name) && !at.FollowsLimiter() {
			return fmt.Errorf("gets {%s} from before the body is read, so it is empty: use it in a rule's own options, directly or through map", name)
		}
	}
	if in.Option == "response_cost" {
		return nil // it is read after all other handlers
	}
	for _, name := range in.Sources {
		if in.Option == rules.OwnMatcher && strings.HasPrefix(name, placeholder.JWT) && !at.FollowsLimiter() {
			return fmt.Errorf("reads {%s} before the token is read, so it is empty: move the matcher into a match block", name)
		}
		if err := at.CheckOrder(name); err != nil {
			return err
		}
	}
	return nil
}
