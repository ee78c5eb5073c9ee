package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/client"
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
	address netip.Prefix // as the operator gave it, or as the ID's client is named
}

// targetsOf returns what a query's key can mean under its rule, or under any.
func targetsOf(registry *rules.Registry, query Query) (targets []target, _ error) {
	groups, err := groupsOf(registry, query.Rule)
	if err != nil {
		return nil, err
	}
	switch id, isID := observe.ParseID(query.Key[0]); {
	case len(query.Key) > 1:
	case isID:
		return targetsOfID(groups, id), nil
	case strings.HasPrefix(query.Key[0], "id:"):
		return nil, apiError(http.StatusBadRequest, "the id is cut short or mistyped: copy it whole from top or bans")
	}
	for _, group := range groups {
		targets = append(targets, targetsOfValues(group, query.Key)...)
	}
	for i := 0; i < len(targets) && len(query.Key) == 1; i++ {
		targets[i].address, _ = client.ParseNetwork(query.Key[0])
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
				targets = append(targets, target{rule: r, key: key, Client: r.ClientOf(key.String())})
			}
		}
	}
	return targets
}

func targetsOfID(groups []*rules.Group, id engine.KeyID) (targets []target) {
	named := observe.Client{ID: id}
	for _, e := range groups[0].Manual.Of(manual.Target{ID: id}) {
		named.Name = cmp.Or(named.Name, e.Name)
	}
	for i := 0; i < len(groups) && named.Name == ""; i++ {
		named.Name = groups[i].Counts.Top.NameOf(id)
	}
	address, _ := client.ParseNetwork(named.Name)
	for _, g := range groups {
		for i, r := range g.Rules {
			if !slices.ContainsFunc(g.Rules[:i], func(earlier *rules.Rule) bool { return earlier.DryRun == r.DryRun }) {
				targets = append(targets, target{rule: r, Client: named, address: address})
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
	if t.rule.DryRun {
		return nil
	}
	entries := t.rule.Group.Manual.Of(manual.Target{ID: t.ID})
	if t.address.IsValid() {
		entries = append(entries, t.rule.Group.Manual.Covering(t.address)...)
	}
	return manual.LongestBan(entries, t.rule.Name)
}

// inLocal returns the target as the local store knows it. An ID finds a ban there through that ban's name.
func (t target) inLocal(ctx context.Context, local engine.Store) target {
	if directory, ok := local.(engine.Directory); ok && t.isID() && t.rule.Group.Backend.Store() != local {
		_ = directory.Bans(ctx, []*engine.Policy{t.rule.ClaimOf(t.key, 0).Policy}, func(ban engine.RunningBan) bool { // memory does not fail
			_, id := observe.ReadBanName(ban)
			if id == observe.FormatID(t.ID) {
				t.ID = ban.ID
			}
			return t.ID != ban.ID
		})
	}
	return t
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
