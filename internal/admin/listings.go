package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/manual"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

// maxListed bounds the bans that are listed of one backend.
const maxListed = 100_000

func entriesOf(table *manual.Table, entries []*manual.Entry) []Entry {
	listed := []Entry{}
	for _, e := range entries {
		entry := Entry{
			Rule: cmp.Or(e.Rule, AllRules), Client: e.Name, Source: e.Source, ID: observe.FormatID(e.ID),
			Since: e.Since.UTC().Truncate(time.Second), Left: headers.Seconds(table.Left(e)), ByHand: true,
		}
		if e.Override {
			entry.Limit = new(Limit(e.Limit))
		}
		listed = append(listed, entry)
	}
	return listed
}

// byHand returns the running overrides, or else the running bans, of all nodes.
func byHand(ctx context.Context, registry *rules.Registry, overrides bool) (_ []Entry, warnings []string) {
	if registry.Manual == nil {
		return []Entry{}, nil
	}
	warnings = registry.ShareManual(ctx)
	return entriesOf(registry.Manual, slices.DeleteFunc(registry.Manual.All(), func(e *manual.Entry) bool { return e.Override != overrides })), warnings
}

func listOverrides(registry *rules.Registry, r *http.Request) (answer Listing, _ error) {
	answer.Overrides, answer.Warnings = byHand(r.Context(), registry, true)
	return answer, nil
}

func listBans(registry *rules.Registry, r *http.Request) (answer Listing, _ error) {
	answer.Bans, answer.Warnings = byHand(r.Context(), registry, false)
	for _, name := range slices.Sorted(maps.Keys(registry.Backends)) {
		bans, err := bansIn(r.Context(), registry, registry.Backends[name])
		if answer.Bans = append(answer.Bans, bans...); err != nil {
			answer.Warnings = append(answer.Warnings, fmt.Sprintf("bans in backend %q are missing: %v", name, err))
		}
	}
	slices.SortStableFunc(answer.Bans, func(a, b Entry) int {
		return cmp.Or(b.Since.Compare(a.Since), cmp.Compare(a.Rule, b.Rule), cmp.Compare(a.Client, b.Client))
	})
	return answer, nil
}

// bansIn returns those that rules have started. In the local store, that includes the bans from an outage.
func bansIn(ctx context.Context, registry *rules.Registry, b *backend.Backend) (bans []Entry, _ error) {
	names := map[*engine.Policy]string{}
	for name, g := range registry.Groups {
		standsIn := b.Name == backend.MemoryName && g.Backend.Health() != nil
		if at := slices.IndexFunc(g.Rules, func(r *rules.Rule) bool { return !r.DryRun }); at >= 0 && (g.Backend == b || standsIn) {
			if p := g.Rules[at].ClaimOf(keyresolvers.Key{}, 0).Policy; p.Ban() > 0 {
				names[p] = name
			}
		}
	}
	if len(names) == 0 {
		return nil, nil
	}
	directory, ok := b.Store().(engine.Directory)
	if !ok {
		return nil, errors.New("this type of backend cannot list them")
	}
	err := directory.Bans(ctx, slices.Collect(maps.Keys(names)), func(ban engine.RunningBan) bool {
		name, id := observe.ReadBanName(ban)
		bans = append(bans, Entry{
			Rule: names[ban.Policy], Client: name, ID: id,
			Since: ban.Since.UTC().Truncate(time.Second), Left: max(1, headers.Seconds(ban.Until.Sub(registry.Now()))),
		})
		return len(bans) <= maxListed
	})
	if len(bans) > maxListed {
		return bans[:maxListed], fmt.Errorf("only %d are listed", maxListed)
	}
	return bans, err
}
