package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/manual"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

// target is one set of counters that an operator's key can mean.
type target struct {
	rule *rules.Rule
	key  keyresolvers.Key // zero if the operator gave an ID
	observe.Client
}

// targetsOf returns what a query's key can mean under its rule, or under any.
func targetsOf(registry *rules.Registry, query Query) (targets []target, _ error) {
	groups, err := groupsOf(registry, query.Rule)
	if err != nil {
		return nil, err
	}
	if id, isID := observe.ParseID(query.Key[0]); isID && len(query.Key) == 1 {
		return targetsOfID(groups, id), nil
	}
	for _, group := range groups {
		targets = append(targets, targetsOfValues(group, query.Key)...)
	}
	// What is a secret under one source must not show under another.
	if at := slices.IndexFunc(targets, func(t target) bool { return t.rule.IsSecret(t.key) }); at >= 0 {
		for i := range targets {
			targets[i].Name = targets[at].Name
		}
	}
	return targets, nil
}

var errNoSource = apiError(http.StatusBadRequest, "the key fits no key source of the rule: "+
	`give one address for ip, "global" for global, a separate value for each placeholder of a key, or an id`)

func targetsOfValues(g *rules.Group, values []string) (targets []target) {
	for _, r := range g.Rules {
		resolvers := r.Keys
		if r.OnMissingKey == rules.LimitByIP && r.MayLackKey {
			resolvers = append(slices.Clip(resolvers), rules.ByIP)
		}
		for _, resolver := range resolvers {
			key := resolver.KeyOf(values)
			listed := func(t target) bool { return t.key == key && t.rule.DryRun == r.DryRun }
			if key.Value != "" && !slices.ContainsFunc(targets, listed) {
				targets = append(targets, target{r, key, r.ClientOf(key.String())})
			}
		}
	}
	return targets
}

func targetsOfID(groups []*rules.Group, id engine.KeyID) (targets []target) {
	client := observe.Client{ID: id}
	for _, e := range groups[0].Manual.Of(manual.Target{ID: id}) {
		client.Name = cmp.Or(client.Name, e.Name)
	}
	for _, g := range groups {
		client.Name = cmp.Or(client.Name, g.Counts.Top.NameOf(id))
	}
	for _, g := range groups {
		for i, r := range g.Rules {
			if !slices.ContainsFunc(g.Rules[:i], func(earlier *rules.Rule) bool { return earlier.DryRun == r.DryRun }) {
				targets = append(targets, target{rule: r, Client: client})
			}
		}
	}
	return targets
}

func (t target) isID() bool { return t.key == keyresolvers.Key{} }

var errNoDirectory = errors.New("this type of backend cannot find a key by its id")

func (t target) inspect(ctx context.Context, store engine.Store, claim engine.Claim) (engine.Decision, error) {
	if !t.isID() {
		return store.Inspect(ctx, claim)
	}
	if directory, ok := store.(engine.Directory); ok {
		return directory.InspectID(ctx, claim, t.ID)
	}
	return engine.Decision{}, errNoDirectory
}

func (t target) reset(ctx context.Context, store engine.Store) error {
	claim := t.rule.ClaimOf(t.key, 0)
	if !t.isID() {
		return cmp.Or(store.Reset(ctx, claim.Policy, claim.Key), store.Reset(ctx, claim.Policy, rules.PreflightKey(t.key).String()))
	}
	if directory, ok := store.(engine.Directory); ok {
		return directory.ResetID(ctx, claim.Policy, t.ID)
	}
	return errNoDirectory
}

func (t target) banByHand() *manual.Entry {
	if t.isID() && !t.rule.DryRun {
		return manual.LongestBan(t.rule.Group.Manual.Of(manual.Target{ID: t.ID}), t.rule.Name)
	}
	return t.rule.BanByHand(t.key.String())
}

// withStores calls a function with the store of the target's rule, and with the one that stands in during an outage.
func (t target) withStores(ctx context.Context, registry *rules.Registry, use func(store, local engine.Store) error) error {
	access := backend.Access{Backend: t.rule.Group.Backend, Local: registry.Backends[backend.MemoryName].Store()}
	session := access.Begin(nil)
	defer session.End(ctx, nil)
	if err := use(session.Store(false), access.Local); err != nil {
		return fmt.Errorf("backend %q: %w", access.Name, err)
	}
	return nil
}
