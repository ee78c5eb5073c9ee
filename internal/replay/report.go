package replay

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

// Report is what a config would have done.
type Report struct {
	From time.Time `json:"from"`
	To   time.Time `json:"to"`

	Requests     int64  `json:"requests"`
	Skipped      int64  `json:"skipped"` // lines
	FirstSkipped string `json:"first_skipped,omitempty"`

	Refused int64 `json:"refused"`
	Unknown int64 `json:"unknown"` // the other requests that an enforced rule could not be judged on

	Logged429    int64 `json:"logged_429"`
	RefusedAgain int64 `json:"refused_again"` // of those

	Notes []string     `json:"notes"`
	Rules []RuleReport `json:"rules"`

	timeline          timeline
	traffic, refusals []int64
}

// RuleReport is for the rules of one name. Its figures leave out the unknown requests.
type RuleReport struct {
	Name      string `json:"name"`
	Algorithm string `json:"algorithm"`
	Limit     int64  `json:"limit"`
	Window    string `json:"window,omitempty"`
	Site      string `json:"site"`
	Matcher   string `json:"matcher"`

	Requests   int64 `json:"requests"`
	Allowed    int64 `json:"allowed"`
	Rejected   int64 `json:"rejected"`
	DryRun     int64 `json:"dry_run"`
	Unknown    int64 `json:"unknown"`
	CloseCalls int64 `json:"close_calls"`

	Clients    int   `json:"clients"`
	ClientsHit int   `json:"clients_hit"`
	Bans       int64 `json:"bans"`

	MostRefused []RefusedClient `json:"most_refused"`
	Peak        *Peak           `json:"peak"`      // nil without clients
	Suggested   []Suggestion    `json:"suggested"` // for 99%, 99.9% and all of the clients
	Notes       []string        `json:"notes"`

	needs             []int64 // of all clients, in order
	traffic, refusals []int64
}

// RefusedClient is one of a rule's most refused.
type RefusedClient struct {
	Client   string    `json:"client"`
	Requests int64     `json:"requests"`
	Refusals int64     `json:"refusals"`
	First    time.Time `json:"first"`
	Last     time.Time `json:"last"`
	Where    string    `json:"where"` // its most frequent request among those
}

// Peak tells of the most units that each client has asked for in a window.
type Peak struct {
	Median  int64 `json:"median"`
	P99     int64 `json:"p99"`
	P999    int64 `json:"p99_9"`
	Highest int64 `json:"highest"`
}

// Suggestion is the lowest limit that spares a share of the clients.
type Suggestion struct {
	Spares float64 `json:"spares"` // in percent
	Limit  *int64  `json:"limit"`  // nil if the burst is too small for any
}

const mostRefused = 10

func instant(microseconds int64) time.Time {
	return time.UnixMicro(microseconds).UTC().Truncate(time.Second)
}

// atLeast returns the lowest of some sorted values that a share of them, in thousandths, is within.
func atLeast(sorted []int64, share int) int64 { return sorted[(len(sorted)*share+999)/1000-1] }

func (t *tally) report(g *rules.Group) (RuleReport, error) {
	rule := g.Rules[0]
	r := RuleReport{
		Name: rule.Name, Algorithm: rule.Policy.Config().Algorithm.Traits().Name, Limit: rule.Limit.Units, Window: rule.WindowText(),
		Requests: t.requests, Allowed: int64(g.Counts.Allowed.Load()), Rejected: int64(g.Counts.Rejected.Load()), DryRun: int64(g.Counts.DryRun.Load()),
		CloseCalls: t.closeCalls, Clients: len(t.clients), Bans: int64(g.Counts.Bans.Load()),
		MostRefused: []RefusedClient{}, Suggested: []Suggestion{}, Notes: t.notes(g), traffic: t.traffic, refusals: t.refusals,
	}
	r.Site, r.Matcher = g.Places()
	for _, count := range t.unknown {
		r.Unknown += count
	}
	var hit []*client
	for i := range t.clients {
		if t.clients[i].refused != nil {
			hit = append(hit, &t.clients[i])
		}
	}
	slices.SortStableFunc(hit, func(a, b *client) int { return cmp.Compare(b.refused.count, a.refused.count) })
	for _, c := range hit[:min(len(hit), mostRefused)] {
		r.MostRefused = append(r.MostRefused, RefusedClient{
			c.rule.ClientOf(c.key).Name, c.requests, c.refused.count, instant(c.refused.first), instant(c.refused.last), c.refused.usualPlace(),
		})
	}
	if r.ClientsHit = len(hit); r.Clients == 0 {
		return r, nil
	}

	peaks, needs, err := t.measure(rule)
	if err != nil {
		return r, err
	}
	slices.Sort(peaks)
	slices.Sort(needs)
	r.needs, r.Peak = needs, &Peak{atLeast(peaks, 500), atLeast(peaks, 990), atLeast(peaks, 999), atLeast(peaks, 1000)}
	for _, share := range []int{990, 999, 1000} {
		s := Suggestion{Spares: float64(share) / 10}
		if limit := max(atLeast(needs, share), lowestLoadable(g)); limit < never {
			s.Limit = &limit
		}
		r.Suggested = append(r.Suggested, s)
	}
	return r, nil
}

// lowestLoadable returns the lowest limit that holds each of the rules' fixed costs.
func lowestLoadable(g *rules.Group) (limit int64) {
	for _, rule := range g.Rules {
		for i := 0; i < len(rule.Costs) && rule.Burst == nil; i++ {
			limit = max(limit, rule.Costs[i].Units)
		}
	}
	return max(limit, 1)
}

type notes []string

func (n *notes) add(applies bool, format string, args ...any) {
	if applies {
		*n = append(*n, fmt.Sprintf(format, args...))
	}
}

func (t *tally) notes(g *rules.Group) []string {
	notes := notes{}
	for _, gap := range slices.SortedFunc(maps.Keys(t.unknown), func(a, b gap) int { return strings.Compare(a.what+a.why, b.what+b.why) }) {
		notes.add(true, "Not known for %s, which its figures leave out: it needs %s, and %s.", requests(t.unknown[gap]), gap.what, gap.why)
	}
	rule, missing := g.Rules[0], int64(g.Counts.MissingKey.Load())
	notes.add(missing > 0, "Its key was missing in %s, so on_missing_key %s applied. That is wrong if a log filter has removed the key.", requests(missing), rule.OnMissingKey)
	notes.add(t.behindProxy > 0, "The log has a trusted proxy in place of the client for %s, so the proxy counts as the client.", requests(t.behindProxy))
	notes.add(t.blind > 0, "It admits %s that got a 429 then. The real response is not known, so the 429 stands in for it.", requests(t.blind))
	notes.add(t.closeCalls > 0, "It refuses %s as a close call: so near another request of that client, or the end of its wait, that the log's clock cannot tell their order.", requests(t.closeCalls))
	notes.add(t.requests > 0 && rule.Limit.Varies(), "Its limit comes from %s. The suggested limits are for one limit that all clients share.", rule.Limit.Written)
	notes.add(t.requests > 0 && slices.ContainsFunc(g.Rules, (*rules.Rule).Waits), "The suggested limits are those under which a client does not even wait.")
	for _, earlier := range t.behind {
		notes.add(earlier.group.Counts.Rejected.Load() > 0, "It runs after %s, which refuses requests that it never sees. If you raise that limit, replay again for this one.", earlier.group.Rules[0].Name)
	}
	return notes
}

// timeline divides the log's time into steps of a round length.
type timeline struct {
	start int64 // in Unix microseconds
	step  time.Duration
	steps int
}

const mostSteps = 300

func newTimeline(first, last int64) (t timeline) {
	const minute, hour, day = time.Minute, time.Hour, 24 * time.Hour
	for _, t.step = range []time.Duration{time.Second, 5 * time.Second, 15 * time.Second, minute, 5 * minute, 15 * minute, hour, 6 * hour, day, 7 * day, 200 * day} {
		t.start = first - first%t.step.Microseconds()
		if t.steps = t.stepOf(last) + 1; t.steps <= mostSteps {
			break
		}
	}
	return t
}

func (t timeline) stepOf(instant int64) int { return int((instant - t.start) / t.step.Microseconds()) }
func (t timeline) series() []int64          { return make([]int64, t.steps) }

func requests(count int64) string {
	if count == 1 {
		return "1 request"
	}
	return printer.Sprintf("%d requests", count)
}

// percent writes a share, and never rounds one that is not 0 to 0.
func percent(part, whole int64) string {
	share := 100 * float64(part) / float64(max(whole, 1))
	if part > 0 && share < 0.01 {
		return "under 0.01%"
	}
	return fmt.Sprintf("%.2f%%", share)
}
