package rules

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/client"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/hint"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/manual"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/reload"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

// FollowManual gives the registry its table of bans and overrides by hand, which it
// keeps in step with the backends while its config runs. They must all have been added.
func (r *Registry) FollowManual() {
	local := r.Backends[backend.MemoryName].Store().(manual.Replica)
	r.Manual = reload.Keep(r.scope, "", func() *manual.Table { return manual.NewTable(r.scope.Clock, local) }, nil)
	ctx, stop := context.WithCancel(context.Background())
	r.scope.OnCleanup(stop)
	r.scope.OnStart(func() {
		for b, replica := range r.replicas {
			go r.Manual.Follow(ctx, replica, func(err error) {
				if b.Health() == nil && !errors.Is(err, engine.ErrUnavailable) { // an outage has a line of its own
					hint.Once(r.Log.Logger, "bans and overrides by hand could not be exchanged with a backend; this node keeps its own, and tries again",
						b.Name, "see the error, if it lasts", zap.Error(err))
				}
			})
		}
	})
}

// replicas yields this node's own store, and each that other nodes can share.
func (r *Registry) replicas(yield func(*backend.Backend, manual.Replica) bool) {
	for _, name := range slices.Sorted(maps.Keys(r.Backends)) {
		b := r.Backends[name]
		if replica, ok := b.Store().(manual.Replica); ok && (b.Type != backend.MemoryName || name == backend.MemoryName) && !yield(b, replica) {
			return
		}
	}
}

// ShareManual syncs the table with the backends now, and returns a warning for each that has not taken it.
func (r *Registry) ShareManual(ctx context.Context) (warnings []string) {
	for b, replica := range r.replicas {
		if err := r.Manual.Sync(ctx, replica); err != nil {
			warnings = append(warnings, fmt.Sprintf("backend %q did not answer, so until it does, changes by hand stay on the node that took them: %v", b.Name, err))
		}
	}
	return warnings
}

// BanByHand returns the ban that shuts a key out of the rule, or nil. A key that is an address is also under the bans of its networks.
func (r *Rule) BanByHand(key string) *manual.Entry {
	table := r.Group.Manual
	contents := table.Contents()
	if contents.Bans == 0 || r.DryRun {
		return nil
	}
	var entries []*manual.Entry
	if contents.KeyBans > 0 {
		entries = table.Of(manual.Target{ID: r.Group.Backend.IDOf(key)})
	}
	if contents.HasNetworks() {
		if network, ok := client.ParseNetwork(keyresolvers.ParseKey(key).Value); ok {
			entries = append(entries, table.Covering(network)...)
		}
	}
	return manual.LongestBan(entries, r.Name)
}

// Override returns the entry that gives a key another limit, or nil.
func (r *Rule) Override(id engine.KeyID) *manual.Entry {
	for _, e := range r.Group.Manual.Of(manual.Target{ID: id}) {
		if e.Override && e.Rule == r.Name {
			return e
		}
	}
	return nil
}

// quotasOf returns a key's limit and burst, given those of its request.
func (r *Rule) quotasOf(key keyresolvers.Key, limit, burst int64) (_, _ int64) {
	if r.Group.Manual.Contents().Overrides == 0 {
		return limit, burst
	}
	override := r.Override(r.Group.Backend.IDOf(key.String()))
	switch {
	case override == nil:
		return limit, burst
	case r.Burst == nil || override.Limit == unlimited:
		return override.Limit, override.Limit
	case burst == unlimited:
		return override.Limit, r.Burst.Units
	}
	return override.Limit, burst
}
