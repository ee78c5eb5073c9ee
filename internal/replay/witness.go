package replay

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/accesslog"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/body"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/meter"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

// finestOrder is how far apart two logged times must be to be in their true order. A request
// meets the limiter a little after its start, and is logged a little after its end.
const finestOrder = 500 * time.Microsecond

// witness implements [request.Witness], and keeps the figures of each rule.
type witness struct {
	clock    *scheduler
	timeline timeline
	tallies  map[*rules.Group]*tally
}

// tally is what has happened under the rules of one name.
type tally struct {
	demand

	requests, closeCalls int64
	unknown              map[gap]int64
	blind                int64 // requests whose cost depends on a response that a 429 stood in for
	behindProxy          int64 // requests whose client the log does not tell
	traffic, refusals    []int64

	group  *rules.Group
	behind []*tally // the rules of earlier directives that its requests have passed
}

// client is one key of a rule.
type client struct {
	key      string
	rule     *rules.Rule
	calendar *engine.Calendar
	scale    int64 // of its limit to the rule's, which is more than 1 for preflights

	requests  int64
	lastEvent int64 // a charge or a settlement
	refused   *refusals
}

type refusals struct {
	count, first, last int64
	places             [4]place // the most frequent, by the Space-Saving algorithm
}

type place struct {
	text  string
	count int64
}

func newTally(g *rules.Group, times timeline) *tally {
	return &tally{demand: demand{numbers: map[string]int{}}, group: g, unknown: map[gap]int64{}, traffic: times.series(), refusals: times.series()}
}

// Knows implements [request.Witness].
func (w *witness) Knows(r *http.Request, rule *rules.Rule, claims []engine.Claim) bool {
	g := gapIn(r, rule, claims)
	if g.what != "" {
		x := exchangeOf(r)
		x.isUnknown = x.isUnknown || !rule.DryRun
		w.tallies[rule.Group].unknown[g]++
	}
	return g.what == ""
}

// Asks implements [request.Witness]. It notes what the request would cost if it were admitted.
func (w *witness) Asks(r *http.Request, rule *rules.Rule, claim *engine.Claim) {
	t, x := w.tallies[rule.Group], exchangeOf(r)
	for _, earlier := range x.passed {
		if earlier != t && !slices.Contains(t.behind, earlier) {
			t.behind = append(t.behind, earlier)
		}
	}
	number := t.numberOf(r, rule, claim)
	if !claim.Reserve && !claim.Policy.Leases() {
		t.take(w.clock.now.Load(), number, claim, false)
		return
	}
	x.holds = true
	slot, final, known := t.take(w.clock.now.Load(), number, claim, true), int64(0), true
	if claim.Reserve {
		final, known, _ = rule.FinalCost(claim.Cost, x.response(rule), r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer))
	}
	w.clock.AfterFunc(x.Duration, func() { t.settle(w.clock.now.Load(), number, slot, final, known) })
}

// response returns the logged one, as a rule with response_cost would have seen it.
func (x *exchange) response(rule *rules.Rule) *rules.Response {
	if x.Status == body.StatusClientClosed {
		return new(rules.Response)
	}
	response := &rules.Response{Ending: rules.Complete, Status: x.status(), Body: meter.Reading{Units: x.Size, Found: true}}
	if rule.ResponseCost.Field != "" {
		response.Header = http.Header{}
		x.copyResponseHeaders(response.Header)
	}
	return response
}

// Decided implements [request.Witness].
func (w *witness) Decided(r *http.Request, rule *rules.Rule, claim *engine.Claim, d *engine.Decision) {
	t, x, now := w.tallies[rule.Group], exchangeOf(r), w.clock.now.Load()
	c, step := &t.clients[t.numberOf(r, rule, claim)], w.timeline.stepOf(x.Start)
	t.requests, t.traffic[step], c.requests = t.requests+1, t.traffic[step]+1, c.requests+1
	if x.Format != accesslog.Caddy && x.server.trustsProxies && r.Header["X-Forwarded-For"] == nil && caddyhttp.GetVar(r.Context(), caddyhttp.TrustedProxyVarKey) == true {
		t.behindProxy++
	}
	if d.Allowed {
		x.passed = append(x.passed, t)
		if c.lastEvent = now; x.Status == http.StatusTooManyRequests && (claim.Reserve || claim.Policy.Leases()) {
			t.blind++
		}
		return
	}
	x.isRefused, t.refusals[step] = x.isRefused || !claim.DryRun, t.refusals[step]+1
	if margin := max(x.Resolution, finestOrder); now-c.lastEvent < margin.Microseconds() || !d.Never && d.RetryAfter < margin {
		t.closeCalls++
	}
	if c.refused == nil {
		c.refused = &refusals{first: now}
	}
	c.refused.add(now, x)
}

func (r *refusals) add(now int64, x *exchange) {
	r.count, r.last = r.count+1, now
	path, _, _ := strings.Cut(x.URI, "?") // a query can hold a secret
	text, least := x.Method+" "+x.Host+path, &r.places[0]
	text = text[:min(len(text), 100)]
	for i := range r.places {
		if p := &r.places[i]; p.text == text {
			p.count++
			return
		} else if p.count < least.count {
			least = p
		}
	}
	*least = place{strings.Clone(text), least.count + 1}
}

func (r *refusals) usualPlace() string {
	return observe.Printable(slices.MaxFunc(r.places[:], func(a, b place) int { return cmp.Compare(a.count, b.count) }).text)
}
