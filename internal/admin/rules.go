package admin

import (
	"maps"
	"slices"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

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
	described.Site, described.Matcher = g.Places()
	if r.Burst != nil {
		described.Burst = r.Burst.Units
	}
	if config.Ban > 0 {
		described.Ban, described.BanAfter = r.BanText(), config.BanAfter
	}
	return described
}
