// Package headers tells clients about their limits, in response headers and
// problem documents.
package headers

import (
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

// The fields, spelled as net/http keeps them.
const (
	limitField      = "X-Ratelimit-Limit"
	remainingField  = "X-Ratelimit-Remaining"
	resetAfterField = "X-Ratelimit-Reset-After"
	resetField      = "X-Ratelimit-Reset"
	policyField     = "Ratelimit-Policy"
	stateField      = "Ratelimit"
)

var xFields = [...]string{limitField, remainingField, resetAfterField, resetField}

// Sets is a choice of header sets. Its zero value is none.
type Sets uint8

const (
	standard Sets = 1 << iota
	reset
	draft11
	draft12
)

var setsByName = map[string]Sets{"standard": standard, "reset": standard | reset, "draft-11": draft11, "draft-12": draft12}

// Parse reads the names of sets. No names mean the standard set.
func Parse(names []string) (sets Sets, err error) {
	if len(names) == 0 {
		return standard, nil
	}
	for _, name := range names {
		if name, err = syntax.Choose("headers", name, "standard", "reset", "draft-11", "draft-12", "none"); err != nil {
			return 0, err
		}
		if name == "none" && len(names) > 1 {
			return 0, syntax.Mistakef("headers", "lists none beside other sets: keep one or the other")
		}
		sets |= setsByName[name]
	}
	if sets&draft11 != 0 && sets&draft12 != 0 {
		return 0, syntax.Mistakef("headers", "lists draft-11 and draft-12, which write the same field: keep one")
	}
	return sets, nil
}

// HasDraft reports whether one of the IETF sets is chosen.
func (s Sets) HasDraft() bool { return s&(draft11|draft12) != 0 }

// HasReset reports whether X-RateLimit-Reset is chosen.
func (s Sets) HasReset() bool { return s&reset != 0 }

// Quota is one rule's decision on a request.
type Quota struct {
	Name     string
	Policy   *engine.Policy
	Rate     int64         // units in each window
	NextUnit time.Duration // the wait for one, if the request was allowed and none is left; 0 if unknown
	*engine.Decision
}

// window returns the time for which the remaining units are all that a client can count on.
func (q *Quota) window() time.Duration {
	switch {
	case q.RetryAfter > 0:
		return q.RetryAfter
	case q.NextUnit > 0:
		return q.NextUnit
	case q.Remaining > 0 && q.Policy.Traits().Bursts:
		// A bucket refills all the while. Spread over the time until it is full,
		// its last units would set a far slower pace than it allows.
		refill := float64(q.Remaining) / float64(q.Rate) * float64(q.Policy.Config().Window)
		return time.Duration(min(float64(q.ResetAfter), refill))
	}
	return q.ResetAfter
}

// Seconds rounds a duration up.
func Seconds(d time.Duration) int64 {
	return int64((d + time.Second - 1) / time.Second)
}

// Tighter reports whether a says more about a request's fate than b: it refuses
// with a longer wait or, if neither refuses, has fewer units left.
func Tighter(a, b *engine.Decision) bool {
	switch {
	case a.Allowed != b.Allowed:
		return b.Allowed
	case a.Allowed:
		return a.Remaining < b.Remaining
	case a.Never || b.Never:
		return !b.Never
	}
	return a.RetryAfter > b.RetryAfter
}

func tightest(quotas []Quota) *engine.Decision {
	d := quotas[0].Decision
	for _, q := range quotas[1:] {
		if Tighter(q.Decision, d) {
			d = q.Decision
		}
	}
	return d
}

// Write adds the sets to a response, and Retry-After if it is a refusal.
// decided is when the quotas were read, which only [Sets.HasReset] needs.
func (s Sets) Write(h http.Header, quotas []Quota, decided time.Time) {
	if len(quotas) == 0 {
		return
	}
	tightest := tightest(quotas)
	if tightest.RetryAfter > 0 {
		h["Retry-After"] = []string{strconv.FormatInt(Seconds(tightest.RetryAfter), 10)}
	}
	if s&standard != 0 && oursAreTighter(h, tightest.Remaining) {
		s.writeXFields(h, tightest, decided)
	}
	if s.HasDraft() {
		s.writeDraft(h, quotas)
	}
}

// oursAreTighter reports whether our fields have fewer units left than those
// that an upstream or another handler wrote. It leaves one value for each field.
func oursAreTighter(h http.Header, remaining int64) bool {
	theirs := -1
	for i, value := range h[remainingField] {
		if left, err := strconv.ParseUint(strings.TrimSpace(value), 10, 63); err == nil && int64(left) <= remaining {
			theirs, remaining = i, int64(left)
		}
	}
	if theirs < 0 {
		delete(h, resetField) // we overwrite the others
		return true
	}
	for _, name := range xFields {
		if values := h[name]; len(values) > 1 {
			h[name] = []string{values[min(theirs, len(values)-1)]}
		}
	}
	return false
}

func (s Sets) writeXFields(h http.Header, d *engine.Decision, decided time.Time) {
	numbers := []int64{d.Limit, d.Remaining, Seconds(d.ResetAfter), 0}[:3]
	if s&reset != 0 {
		// Clocks differ a little, which must not round a window's end up to the next second.
		numbers = append(numbers, decided.Add(d.ResetAfter+time.Second-2*time.Millisecond).Unix())
	}
	// One string and one slice serve all the fields.
	var ends [len(xFields) + 1]int
	digits := make([]byte, 0, 64)
	for i, number := range numbers {
		digits = strconv.AppendInt(digits, number, 10)
		ends[i+1] = len(digits)
	}
	text, values := string(digits), make([]string, len(numbers))
	for i := range values {
		values[i] = text[ends[i]:ends[i+1]]
		h[xFields[i]] = values[i : i+1 : i+1]
	}
}

// writeDraft adds an item for each rule that the lists lack. A rule with
// units left has no window that would outlast Retry-After, whoever has written that.
func (s Sets) writeDraft(h http.Header, quotas []Quota) {
	longest := int64(math.MaxInt64)
	if values := h["Retry-After"]; len(values) > 0 {
		if seconds, err := strconv.ParseUint(values[0], 10, 63); err == nil {
			longest = int64(seconds)
		}
	}
	available, window := ";r=", ";t="
	if s&draft12 != 0 {
		available, window = ";a=", ";w="
	}
	policies, states := make([]byte, 0, 128), make([]byte, 0, 128)
	for _, q := range quotas {
		name := `"` + q.Name + `"` // a rule's name needs no escapes
		if slices.ContainsFunc(h[stateField], func(list string) bool { return strings.Contains(list, name+";") }) {
			continue
		}
		if len(states) > 0 {
			policies, states = append(policies, ", "...), append(states, ", "...)
		}
		policies = appendParameter(append(policies, name...), ";q=", q.Rate)
		states = appendParameter(append(states, name...), available, q.Remaining)
		if q.Policy.Leases() {
			policies = append(policies, `;qu="concurrent-requests"`...)
			continue
		}
		policies = appendParameter(policies, ";w=", Seconds(time.Duration(q.Policy.Window())*time.Microsecond))
		if seconds := Seconds(q.window()); seconds <= longest || q.Remaining == 0 {
			states = appendParameter(states, window, seconds)
		}
	}
	if len(states) > 0 {
		h[policyField], h[stateField] = append(h[policyField], string(policies)), append(h[stateField], string(states))
	}
}

func appendParameter(item []byte, name string, value int64) []byte {
	return strconv.AppendInt(append(item, name...), value, 10)
}
