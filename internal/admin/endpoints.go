package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

func init() {
	caddy.RegisterModule(router{})
}

// router serves the endpoints under /ratelimit_engine/.
type router struct{}

func (router) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.ratelimit_engine", New: func() caddy.Module { return new(router) }}
}

func (router) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{
		endpoint(http.MethodGet, RulesPath, func(*http.Request) (Rules, error) { return describe(rules.Running()), nil }),
		endpoint(http.MethodPost, InspectPath, func(r *http.Request) (Keys, error) { return lookUp(rules.Running(), r, false) }),
		endpoint(http.MethodPost, ResetPath, func(r *http.Request) (Keys, error) { return lookUp(rules.Running(), r, true) }),
	}
}

func apiError(status int, format string, args ...any) error {
	return caddy.APIError{HTTPStatus: status, Err: fmt.Errorf(format, args...)}
}

func endpoint[Answer Rules | Keys](method, path string, serve func(*http.Request) (Answer, error)) caddy.AdminRoute {
	return caddy.AdminRoute{Pattern: path, Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		if r.Method != method {
			w.Header().Set("Allow", method)
			return apiError(http.StatusMethodNotAllowed, "%s takes %s", path, method)
		}
		answer, err := serve(r)
		if err != nil {
			return err
		}
		w.Header().Set("Content-Type", "application/json")
		return json.NewEncoder(w).Encode(answer)
	})}
}

func describe(registry *rules.Registry) Rules {
	answer := Rules{Rules: []Rule{}, Backends: []Backend{}}
	for _, name := range slices.Sorted(maps.Keys(registry.Groups)) {
		answer.Rules = append(answer.Rules, describeGroup(registry.Groups[name]))
	}
	for _, name := range slices.Sorted(maps.Keys(registry.Backends)) {
		b := registry.Backends[name]
		described := Backend{Name: name, Type: b.Type, Up: true, Failures: b.Counts.Failures.Load()}
		if err := b.Health(); err != nil {
			described.Up, described.Error = false, err.Error()
		}
		answer.Backends = append(answer.Backends, described)
	}
	return answer
}

func describeGroup(g *rules.Group) Rule {
	r := g.Rules[0]
	config := r.Policy.Config()
	described := Rule{
		Name: r.Name, Algorithm: config.Algorithm.Traits().Name, Window: r.WindowText(), Backend: g.Backend.Name, DryRun: !g.Enforced,
		Limit: r.Limit.Units, LimitPlaceholder: r.Limit.Written,
		Totals: Totals{
			Allowed: g.Counts.Allowed.Load(), Rejected: g.Counts.Rejected.Load(),
			DryRun: g.Counts.DryRun.Load(), MissingKey: g.Counts.MissingKey.Load(),
		},
	}
	var sites, matchers []string
	for _, r := range g.Rules {
		sites, matchers = append(sites, r.Site...), append(matchers, cmp.Or(strings.Join(r.Conditions, " and "), "*"))
	}
	described.Site = strings.Join(slices.Compact(slices.Sorted(slices.Values(sites))), ", ")
	described.Matcher = strings.Join(slices.Compact(slices.Sorted(slices.Values(matchers))), "; ")
	if r.Burst != nil {
		described.Burst = r.Burst.Units
	}
	if config.Ban > 0 {
		described.Ban = syntax.FormatDuration(config.Ban)
	}
	return described
}

func readQuery(body io.Reader) (query Query, err error) {
	data, err := io.ReadAll(io.LimitReader(body, MaxBody+1))
	if len(data) > MaxBody {
		return query, apiError(http.StatusRequestEntityTooLarge, "the body is over %d bytes", MaxBody)
	}
	// A decoder would stop after the first value, and ignore the rest.
	data = []byte(syntax.Decode(string(data)))
	err = cmp.Or(err, json.Unmarshal(data, new(json.RawMessage)), syntax.Object(data, &query))
	if err == nil && (query.Rule == "" || len(query.Key) == 0 || query.Limit < 0) {
		err = errors.New("rule or key is missing, or limit is negative")
	}
	if err != nil {
		return query, apiError(http.StatusBadRequest, `%v: send a body such as {"rule": "api", "key": "203.0.113.7"}`, err)
	}
	return query, nil
}

// lookUp inspects a key under each of its rule's sources, and then resets it if asked to.
func lookUp(registry *rules.Registry, r *http.Request, reset bool) (answer Keys, err error) {
	query, err := readQuery(r.Body)
	if err != nil {
		return answer, err
	}
	group := registry.Groups[query.Rule]
	if group == nil {
		return answer, apiError(http.StatusNotFound, "no rule is named %q: caddy ratelimit rules lists them", query.Rule)
	}
	targets := targetsOf(group, query.Key)
	if len(targets) == 0 {
		return answer, apiError(http.StatusBadRequest, "the key fits no key source of rule %q: "+
			`give one address for ip, "global" for global, and a separate value for each placeholder of a key`, query.Rule)
	}
	access := backend.Access{Backend: group.Backend, Local: registry.Backends[backend.MemoryName].Store()}
	session := access.Begin()
	defer session.End(r.Context(), nil)

	answer.Rule = query.Rule
	for _, t := range targets {
		store, claim := session.Store(false), t.rule.ClaimOf(t.key, query.Limit)
		key, failure := t.inspect(r.Context(), store, claim)
		if reset {
			// The local store stands in during an outage, so it is cleared even then.
			for _, text := range []string{claim.Key, rules.PreflightKey(t.key).String()} {
				failure = cmp.Or(access.Local.Reset(r.Context(), claim.Policy, text), store.Reset(r.Context(), claim.Policy, text), failure)
			}
		}
		answer.Keys, err = append(answer.Keys, key), cmp.Or(err, failure)
	}
	if err != nil && reset {
		err = fmt.Errorf("%w; only what this node has counted locally was cleared", err)
	}
	if err != nil {
		return answer, apiError(http.StatusServiceUnavailable, "backend %q: %v", group.Backend.Name, err)
	}
	return answer, nil
}

// target is one set of counters that an operator's key can mean.
type target struct {
	rule *rules.Rule
	key  keyresolvers.Key
}

func targetsOf(g *rules.Group, values []string) (targets []target) {
	for _, r := range g.Rules {
		resolvers := r.Keys
		if r.OnMissingKey == rules.LimitByIP && r.MayLackKey {
			resolvers = append(slices.Clip(resolvers), rules.ByIP)
		}
		for _, resolver := range resolvers {
			key := resolver.KeyOf(values)
			listed := func(t target) bool { return t.key == key && t.rule.DryRun == r.DryRun }
			if key.Value != "" && !slices.ContainsFunc(targets, listed) {
				targets = append(targets, target{r, key})
			}
		}
	}
	return targets
}

func (t target) inspect(ctx context.Context, store engine.Store, claim engine.Claim) (Key, error) {
	d, err := store.Inspect(ctx, claim)
	return Key{
		Source: t.key.Source, Key: t.key.Value, DryRun: t.rule.DryRun,
		Limit: d.Limit, Used: d.Used, Remaining: d.Remaining,
		ResetAfter: headers.Seconds(d.ResetAfter), RetryAfter: headers.Seconds(d.RetryAfter), BannedFor: headers.Seconds(d.BannedFor),
	}, err
}

var _ caddy.AdminRouter = router{}
