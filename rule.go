package ratelimit

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

const (
	defaultAlgorithm = "fixed_window"
	defaultLimit     = 100
	defaultWindow    = time.Minute
)

// Rule is one limit.
type Rule struct {
	// The identity of the counters: rules of one name share them, across routes,
	// sites and nodes. Up to 64 letters, digits and `_-.:/`. Required.
	Name string `json:"name,omitempty"`

	// `fixed_window` (the default), `sliding_window`, `token_bucket`, `gcra`,
	// `sliding_counter`, `concurrency`, or another module in the namespace
	// http.ratelimit_engine.algorithms.
	Algorithm string `json:"algorithm,omitempty"`

	// Units in each window, from 1 to 10^12. Default: 100.
	Limit *Quota `json:"limit,omitempty"`

	// From 1ms to 366d or, for `fixed_window`, a calendar `day`, `week`, `month`
	// or `year`. Default: 1m.
	Window Window `json:"window,omitzero"`

	// The IANA zone at whose midnight a calendar window starts. Default: UTC.
	Timezone *Setting `json:"timezone,omitempty"`

	// The weekday that starts a `week`, or the day from 1 to 31 that starts a
	// `month` or, in January, a `year`. Default: Monday, or the 1st.
	ResetDay *Setting `json:"reset_day,omitempty"`

	// The capacity of `token_bucket` and `gcra`. Default: the limit.
	Burst *Quota `json:"burst,omitempty"`

	// The units that a request takes: the first cost that matches, else the
	// one without matchers, else 1.
	Cost Costs `json:"cost,omitempty"`

	// Who is limited: the first of these that resolves. Default: the client's IP.
	KeysRaw Keys `json:"key,omitempty" caddy:"namespace=http.ratelimit_engine.keys inline_key=resolver"`

	// What to do when no key resolves: `ip` (the default) limits by the
	// client's IP, `skip` leaves this rule out, and `reject` answers 400.
	OnMissingKey string `json:"on_missing_key,omitempty"`

	// The requests that this rule applies to. Default: all.
	MatcherSetsRaw caddyhttp.RawMatcherSets `json:"match,omitempty" caddy:"namespace=http.matchers"`

	// The final cost. With it, `cost` is only reserved until the response ends.
	ResponseCost *ResponseCost `json:"response_cost,omitempty"`

	// How long a key is shut out once this rule refuses it or, with
	// `response_cost`, once settled units alone have used the limit up. With
	// several lengths, each new ban takes the next, and the last repeats. A key
	// starts again after a day without a ban, or the longest length if that is more.
	Ban Durations `json:"ban,omitempty"`

	// Start a ban only at this many refusals within one window, also with
	// `response_cost`. Default: the first.
	BanAfter int `json:"ban_after,omitempty"`

	// How long a request that does not fit may wait for its turn, up to 1h.
	// Default: it is refused at once.
	Wait Duration `json:"wait,omitempty"`

	// The most requests that wait for one key on one node, up to 20,000. Default: 100.
	Queue int `json:"queue,omitempty"`

	// Count, log and measure as if enforcing, but never refuse.
	DryRun bool `json:"dry_run,omitempty"`

	// Take units of a busy key from Redis ahead of time, and spend them on this
	// node. The limit still holds, but quota headers can be a second old. Not for
	// `sliding_window`, `concurrency` or `response_cost`.
	Prefetch bool `json:"prefetch,omitempty"`
}

// UnmarshalJSON implements json.Unmarshaler.
func (r *Rule) UnmarshalJSON(data []byte) error {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(data, &fields); err != nil {
		return errors.New(`a rule is an object such as {"name": "api", "limit": 100, "window": "1m"}`)
	}
	type plain Rule
	err := syntax.Object(data, (*plain)(r))
	if err == nil {
		return nil
	}
	// A value does not know its field, so find the field that fails alone.
	r.Name = syntax.Text(fields["name"])
	for name, value := range fields {
		alone, _ := json.Marshal(map[string]json.RawMessage{name: value})
		if err := syntax.Object(alone, new(plain)); err != nil {
			return r.wrap(syntax.Rename(err, name))
		}
	}
	return r.wrap(err)
}

// ruleError is an error in one rule, or in the handler that it is the first of.
type ruleError struct {
	rule      *Rule
	inHandler bool
	err       error
}

func (e *ruleError) Error() string {
	if e.inHandler {
		return fmt.Sprintf("the handler of rule %q: %v", e.rule.Name, e.err)
	}
	return fmt.Sprintf("rule %q: %v", e.rule.Name, e.err)
}

func (e *ruleError) Unwrap() error { return e.err }

func (r *Rule) wrap(err error) error        { return &ruleError{r, false, err} }
func (r *Rule) wrapHandler(err error) error { return &ruleError{r, true, err} }
