package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/client"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/manual"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

// nearAddress finds a mistyped address, which must not pass for some other key.
var nearAddress = regexp.MustCompile(`^(\d+\.){2,}\d*$`)

// networkOf returns the network that a query's key is, if it is one. An IPv6 address stands for its /64, as in keys.
func networkOf(query Query) (network netip.Prefix, _ error) {
	text := strings.TrimSpace(query.Key[0])
	start, _, hasLength := strings.Cut(text, "/")
	if _, isAddress := client.ParseAddress(start); !isAddress && !nearAddress.MatchString(start) || len(query.Key) > 1 {
		return network, nil
	}
	network, ok := client.ParseNetwork(text)
	if !ok {
		return network, apiError(http.StatusBadRequest, "%q is not an address or a network: write one such as 203.0.113.0/24", text)
	}
	if !hasLength && network.Addr().Is6() {
		network = netip.PrefixFrom(network.Addr(), 64).Masked()
	}
	return network, nil
}

func networkEntry(network netip.Prefix, rule string) manual.Entry {
	e := manual.Entry{Target: manual.Target{Network: network}, Rule: rule, Name: network.String()}
	if network.IsSingleIP() && network.Addr().Is4() {
		e.Name = network.Addr().String()
	}
	return e
}

// keyEntries returns an entry for each ID that the targets have.
func keyEntries(targets []target, rule string) (entries []manual.Entry) {
	for _, t := range targets {
		if !slices.ContainsFunc(entries, func(e manual.Entry) bool { return e.ID == t.ID }) {
			entries = append(entries, manual.Entry{Target: manual.Target{ID: t.ID}, Rule: rule, Source: t.key.Source, Name: t.Name})
		}
	}
	return entries
}

// start sets entries for a query's duration, and tells the backends.
func start(ctx context.Context, registry *rules.Registry, query Query, entries []manual.Entry) (_ []*manual.Entry, warnings []string, _ error) {
	duration := time.Duration(query.Duration)
	if duration < engine.MinWindow || duration > engine.MaxWindow {
		return nil, nil, errors.New("duration must be from 1ms to 366d")
	}
	registry.ShareManual(ctx) // so that this replaces what another node has just set
	started, err := registry.Manual.Set(duration, entries...)
	if err != nil {
		return nil, nil, apiError(http.StatusInsufficientStorage, "%v", err)
	}
	return started, registry.ShareManual(ctx), nil
}

// end removes the running entries of some targets that a function picks, and returns them as they were.
func end(ctx context.Context, registry *rules.Registry, of []manual.Entry, picks func(*manual.Entry) bool) (ended []Entry, warnings []string) {
	registry.ShareManual(ctx)
	ended = []Entry{}
	for _, wanted := range of {
		for _, e := range registry.Manual.Of(wanted.Target) {
			if !picks(e) {
				continue
			}
			// One key has an entry for each of its sources and backends.
			for _, e := range registry.Manual.SetTogether(e) {
				ended = append(ended, entriesOf(registry.Manual, []*manual.Entry{e})...)
				_, _ = registry.Manual.Set(0, *e) // removing never fails
			}
		}
	}
	return ended, registry.ShareManual(ctx)
}

func ban(ctx context.Context, registry *rules.Registry, query Query) (answer Listing, _ error) {
	if query.Remove || query.Limit != nil {
		return answer, errors.New("a ban takes neither remove nor limit")
	}
	network, mistake := networkOf(query)
	targets, err := targetsOf(registry, query)
	if err = cmp.Or(err, mistake); err != nil {
		return answer, err
	}
	if query.Rule != "" && !registry.Groups[query.Rule].Enforced {
		return answer, apiError(http.StatusBadRequest, "rule %q is a dry run, which refuses nobody", query.Rule)
	}
	targets = slices.DeleteFunc(targets, func(t target) bool { return t.rule.DryRun })
	entries := keyEntries(targets, query.Rule)
	if network.IsValid() {
		entries = []manual.Entry{networkEntry(network, query.Rule)}
	} else if len(entries) == 0 {
		return answer, errNoSource
	}
	started, warnings, err := start(ctx, registry, query, entries)
	for _, e := range started {
		ban := observe.Ban{Rule: cmp.Or(e.Rule, AllRules), Client: observe.Client{ID: e.ID, Name: e.Name}, Length: time.Duration(query.Duration)}
		if network.IsSingleIP() {
			ban.Address = network.Addr().String()
		}
		registry.Log.BanStarted(ban)
	}
	return Listing{Bans: entriesOf(registry.Manual, started), Warnings: slices.Concat(warnings, exemptions(registry, query.Rule, network), otherBackends(targets))}, err
}

// exemptions warns of the rules under which a network's ban has no effect.
func exemptions(registry *rules.Registry, rule string, network netip.Prefix) (warnings []string) {
	groups, _ := groupsOf(registry, rule) // the ban has found them
	for _, g := range groups {
		if network.IsValid() && slices.ContainsFunc(g.Rules, func(r *rules.Rule) bool { return r.Exempt.Contains(network.Addr().String()) }) {
			warnings = append(warnings, fmt.Sprintf("%s is exempt from rule %q, so the ban does not hold there", network.Addr(), g.Rules[0].Name))
		}
	}
	return warnings
}

// otherBackends warns of the rules whose kind of backend has not made an ID.
func otherBackends(targets []target) (warnings []string) {
	for _, t := range targets {
		if t.isID() && len(observe.FormatID(t.ID)) != len(observe.FormatID(t.rule.Group.Backend.IDOf(""))) {
			warnings = append(warnings, fmt.Sprintf("the id is from another backend than that of rule %q, so it does not hold there", t.rule.Name))
		}
	}
	return warnings
}

// unban ends a client's bans by hand, and those that rules have started.
func unban(ctx context.Context, registry *rules.Registry, query Query) (answer Listing, _ error) {
	network, mistake := networkOf(query)
	// A ban can outlive its rule, so a name that is unknown is an error only if it ends nothing.
	targets, unknown := targetsOf(registry, query)
	if mistake != nil || registry.Manual == nil {
		return answer, cmp.Or(mistake, unknown)
	}
	answer.Bans, answer.Warnings = end(ctx, registry, namedBy(query, network, targets), func(e *manual.Entry) bool {
		return !e.Override && (query.Rule == "" || e.Rule == query.Rule)
	})
	if unknown != nil && len(answer.Bans) == 0 {
		return answer, unknown
	}
	var staying []*manual.Entry
	if network.IsValid() {
		typed, _ := client.ParseNetwork(strings.TrimSpace(query.Key[0]))
		staying = slices.DeleteFunc(registry.Manual.Covering(typed), func(e *manual.Entry) bool { return query.Rule != "" && e.Rule != "" && e.Rule != query.Rule })
	}
	for _, t := range slices.DeleteFunc(targets, func(t target) bool { return t.rule.DryRun }) {
		if err := t.withStores(ctx, registry, func(store, local engine.Store) error {
			return cmp.Or(t.inLocal(ctx, local).lift(ctx, local, &answer), t.lift(ctx, store, &answer))
		}); err != nil {
			answer.Warnings = append(answer.Warnings, fmt.Sprintf("a ban that rule %q has started stays in its backend: %v", t.rule.Name, err))
		}
		if e := t.banByHand(); e != nil && !slices.Contains(staying, e) {
			staying = append(staying, e)
		}
	}
	for _, e := range staying {
		answer.Warnings = append(answer.Warnings, fmt.Sprintf("the client is still under the ban of %s on rule %s", cmp.Or(e.Name, observe.FormatID(e.ID)), cmp.Or(e.Rule, AllRules)))
	}
	answer.Warnings = slices.Compact(answer.Warnings)
	return answer, nil
}

// namedBy returns an entry for each target that a query's key can stand for.
func namedBy(query Query, network netip.Prefix, targets []target) []manual.Entry {
	entries := keyEntries(targets, "")
	if id, isID := observe.ParseID(query.Key[0]); isID && len(entries) == 0 {
		entries = append(entries, manual.Entry{Target: manual.Target{ID: id}})
	}
	if network.IsValid() {
		entries = append(entries, networkEntry(network, ""))
	}
	return entries
}

// lift resets the target if its rule has banned it, or else its next request would ban it again.
func (t target) lift(ctx context.Context, store engine.Store, answer *Listing) error {
	claim, _ := t.claim(1)
	if claim.Ban() == 0 {
		return nil
	}
	d, err := t.inspect(ctx, store, claim)
	if err != nil {
		return t.reset(ctx, store) // which at least makes this node forget the ban
	}
	if d.BannedFor == 0 {
		return nil
	}
	if err = t.reset(ctx, store); err == nil {
		answer.Bans = append(answer.Bans, Entry{Rule: t.rule.Name, Client: t.Name, Source: t.key.Source, ID: observe.FormatID(t.ID), Left: headers.Seconds(d.BannedFor)})
	}
	return err
}

func override(ctx context.Context, registry *rules.Registry, query Query) (answer Listing, _ error) {
	if query.Rule == "" || query.Limit == nil && !query.Remove {
		return answer, errors.New("rule or limit is missing")
	}
	targets, err := targetsOf(registry, query)
	if query.Remove && registry.Manual != nil {
		answer.Overrides, answer.Warnings = end(ctx, registry, namedBy(query, netip.Prefix{}, targets), func(e *manual.Entry) bool { return e.Override && e.Rule == query.Rule })
		if len(answer.Overrides) > 0 {
			return answer, nil
		}
	}
	if len(targets) == 0 {
		return answer, cmp.Or(err, errNoSource)
	}
	if query.Remove {
		return answer, nil
	}
	entries := keyEntries(targets, query.Rule)
	for i := range entries {
		entries[i].Override, entries[i].Limit = true, int64(*query.Limit)
	}
	started, warnings, err := start(ctx, registry, query, entries)
	return Listing{Overrides: entriesOf(registry.Manual, started), Warnings: append(warnings, otherBackends(targets)...)}, err
}
