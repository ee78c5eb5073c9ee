package admin

import (
	"cmp"
	"context"
	"errors"
	"net/http"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

func inspect(ctx context.Context, registry *rules.Registry, query Query) (Keys, error) {
	return lookUp(ctx, registry, query, false)
}

func reset(ctx context.Context, registry *rules.Registry, query Query) (Keys, error) {
	if query.Rule == "" {
		return Keys{}, errors.New("rule is missing")
	}
	return lookUp(ctx, registry, query, true)
}

// lookUp inspects a key under each source, and then resets it if asked to.
func lookUp(ctx context.Context, registry *rules.Registry, query Query, resets bool) (answer Keys, _ error) {
	targets, err := targetsOf(registry, query)
	if len(targets) == 0 {
		return answer, cmp.Or(err, errNoSource)
	}
	answer.Rule = query.Rule
	for _, t := range targets {
		err = cmp.Or(err, t.withStores(ctx, registry, func(store, local engine.Store) error {
			key, err := t.state(ctx, store, query.Limit)
			if answer.Keys = append(answer.Keys, key); resets {
				// The local store stands in during an outage, so it is cleared even then.
				return cmp.Or(t.inLocal(ctx, local).reset(ctx, local), t.reset(ctx, store), err)
			}
			return err
		}))
	}
	switch {
	case err != nil && resets:
		return answer, apiError(http.StatusServiceUnavailable, "%v; only what this node has counted locally was cleared", err)
	case err != nil:
		return answer, apiError(http.StatusServiceUnavailable, "%v", err)
	}
	return answer, nil
}

// limit returns the one that the key is under, as far as that is known. plan may be nil.
func (t target) limit(plan *Limit) (limit Limit, from string) {
	switch override := t.rule.Override(t.ID); {
	case override != nil:
		return Limit(override.Limit), FromOverride
	case t.rule.Limit.Varies() && plan != nil && *plan != 0:
		return *plan, ""
	case t.rule.Limit.Varies() || t.rule.Burst != nil && t.rule.Burst.Varies():
		return Limit(t.rule.Limit.Units), FromFallback
	}
	return Limit(t.rule.Limit.Units), ""
}

// claim returns one under a limit. If that admits nothing, a store would read neither
// the counter nor the ban, so the claim then has room for one unit.
func (t target) claim(limit Limit) (_ engine.Claim, admitsNothing bool) {
	claim := t.rule.ClaimOf(t.key, cmp.Or(int64(limit), 1))
	if admitsNothing = limit == 0 || claim.Burst == 0; admitsNothing {
		claim.SetQuota(max(claim.Limit, 1), 1)
	}
	return claim, admitsNothing
}

func (t target) state(ctx context.Context, store engine.Store, plan *Limit) (Key, error) {
	limit, from := t.limit(plan)
	claim, admitsNothing := t.claim(limit)
	d, err := t.inspect(ctx, store, claim)
	key := Key{
		Rule: t.rule.Name, Source: cmp.Or(t.key.Source, "id"), Key: t.Name, ID: observe.FormatID(t.ID), DryRun: t.rule.DryRun,
		Limit: Limit(d.Limit), LimitFrom: from, Used: d.Used, Remaining: d.Remaining,
	}
	if admitsNothing || claim.Unlimited() {
		key.Limit, key.Remaining = min(limit, 0), 0
	}
	if admitsNothing || from == FromFallback {
		d.RetryAfter = d.BannedFor
	}
	if ban := t.banByHand(); ban != nil {
		key.ByHand, key.Remaining, d.BannedFor = true, 0, max(d.BannedFor, t.rule.Group.Manual.Left(ban))
	}
	key.BannedFor = headers.Seconds(d.BannedFor)
	key.ResetAfter, key.RetryAfter = max(headers.Seconds(d.ResetAfter), key.BannedFor), max(headers.Seconds(d.RetryAfter), key.BannedFor)
	return key, err
}
