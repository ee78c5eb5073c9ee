package admin

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

const (
	defaultCount = 10
	maxCount     = 1000
)

func top(registry *rules.Registry, r *http.Request) (Top, error) {
	answer, name := Top{Rules: []RuleTop{}}, r.URL.Query().Get("rule")
	count, err := strconv.Atoi(cmp.Or(r.URL.Query().Get("count"), strconv.Itoa(defaultCount)))
	if err != nil || count < 1 || count > maxCount {
		return answer, apiError(http.StatusBadRequest, "count must be from 1 to %d", maxCount)
	}
	groups, err := groupsOf(registry, name)
	for _, g := range groups {
		if rule := topOf(g, count); len(rule.Clients) > 0 || name != "" {
			answer.Rules = append(answer.Rules, rule)
		}
	}
	return answer, err
}

// topOf returns a number of the heaviest clients, and as many of the most refused.
func topOf(g *rules.Group, count int) RuleTop {
	counts, errors := g.Counts.Top.Counts()
	order := func(first, second observe.Measure) func(a, b *observe.Count) int {
		return func(a, b *observe.Count) int {
			return cmp.Or(cmp.Compare(b.Least[first], a.Least[first]), cmp.Compare(b.Least[second], a.Least[second]), cmp.Compare(a.Name, b.Name))
		}
	}
	byUnits := order(observe.Units, observe.Refusals)
	slices.SortFunc(counts, order(observe.Refusals, observe.Units))
	mostRefused := slices.Clone(counts[:min(count, len(counts))])
	slices.SortFunc(counts, byUnits)

	rule := RuleTop{Name: g.Rules[0].Name, DryRun: !g.Enforced, Clients: []TopClient{}}
	for position, c := range counts {
		errors = [2]int64{max(errors[observe.Units], c.Error[observe.Units]), max(errors[observe.Refusals], c.Error[observe.Refusals])}
		if position < count || c.Least[observe.Refusals] > 0 && slices.Contains(mostRefused, c) {
			rule.Clients = append(rule.Clients, TopClient{
				Client: c.Name, ID: observe.FormatID(c.ID),
				Units: c.Least[observe.Units], UnitsError: c.Error[observe.Units], Refusals: c.Least[observe.Refusals], RefusalsError: c.Error[observe.Refusals],
			})
		}
	}
	rule.UnitsError, rule.RefusalsError = errors[observe.Units], errors[observe.Refusals]
	return rule
}
