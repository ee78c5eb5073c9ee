package ratelimit

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"unicode"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/meter"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

type (
	// Strings is a list of strings. In JSON one string will do for a list of one.
	Strings = syntax.Strings

	// Duration is a string such as "500ms", "1m" or "7d", or a number of nanoseconds.
	Duration = syntax.Duration

	// Bytes is a number of bytes, or a string such as "32MB".
	Bytes = syntax.Bytes
)

// Durations is a list of durations. In JSON one will do for a list of one.
type Durations []Duration

// MarshalJSON implements json.Marshaler.
func (d Durations) MarshalJSON() ([]byte, error) {
	if len(d) == 1 { // the names of unnamed rules depend on this form
		return json.Marshal(d[0])
	}
	return json.Marshal([]Duration(d))
}

// UnmarshalJSON implements json.Unmarshaler.
func (d *Durations) UnmarshalJSON(data []byte) (err error) {
	*d, err = syntax.List[Duration](data)
	return err
}

// Keys are the JSON of a rule's key resolvers. One will do for a list of one,
// and a string for a resolver without options or for a placeholder's template.
type Keys []json.RawMessage

// UnmarshalJSON implements json.Unmarshaler.
func (k *Keys) UnmarshalJSON(data []byte) (err error) {
	*k, err = syntax.List[json.RawMessage](data)
	for i, raw := range *k {
		if raw[0] == '"' && strings.Contains(string(raw), "{") {
			(*k)[i] = fmt.Appendf(nil, `{"resolver":"placeholder","template":%s}`, raw)
		} else if raw[0] == '"' {
			(*k)[i] = fmt.Appendf(nil, `{"resolver":%s}`, raw)
		}
	}
	return err
}

// Quota is a limit or a burst. In JSON it is a number, a size such as "10GB", or
// an object with a placeholder that gives the figure for each request.
type Quota struct {
	// One placeholder, such as `{quota}`. A value of 0 refuses the request, and
	// under a limit of `unlimited` it is counted and never refused.
	Placeholder string `json:"placeholder"`

	// The fixed figure or, with a placeholder, the figure to use when its value
	// is missing or not a whole number.
	Units int64 `json:"fallback"`
}

// parseQuota reads "<n>" or "<placeholder> <fallback>".
func parseQuota(option, first, fallback string) (q *Quota, err error) {
	q = new(Quota)
	if strings.Contains(first, "{") {
		if fallback == "" {
			return nil, syntax.Mistakef(option, "%s needs a fallback for when its value is missing: write %s %[1]s 100, "+
				`or in JSON {"placeholder": %[1]q, "fallback": 100}`, first, option)
		}
		q.Placeholder, first = first, fallback
	}
	q.Units, err = syntax.Units(option, first)
	return q, err
}

// MarshalJSON implements json.Marshaler.
func (q Quota) MarshalJSON() ([]byte, error) {
	if q.Placeholder == "" {
		return json.Marshal(q.Units)
	}
	type plain Quota
	return json.Marshal(plain(q))
}

// UnmarshalJSON implements json.Unmarshaler.
func (q *Quota) UnmarshalJSON(data []byte) error {
	first, fallback, err := decodeWithFallback(data)
	if err != nil {
		return err
	}
	parsed, err := parseQuota("limit", first, fallback)
	if err == nil {
		*q = *parsed
	}
	return syntax.Rename(err, "limit or burst")
}

// decodeWithFallback reads a bare value, or an object with a placeholder and its fallback.
func decodeWithFallback(data []byte) (first, fallback string, err error) {
	if data[0] != '{' {
		return syntax.Text(data), fallback, nil
	}
	var object struct {
		Placeholder string
		Fallback    json.RawMessage
	}
	err = syntax.Object(data, &object)
	return object.Placeholder, syntax.Text(object.Fallback), err
}

// Amount is a cost. In JSON it is a number, or a string: one placeholder, or the
// words of the Caddyfile, such as "tokens", "bytes" or "json extensions.cost".
type Amount struct {
	Units       int64
	Placeholder string
	Meter       string
}

// readAmount returns the amount that some words begin with, and the words after it.
func readAmount(option string, words []string) (a Amount, rest []string, err error) {
	source, rest, err := meter.Parse(words)
	switch {
	case err != nil:
		return a, nil, syntax.Mistakef(option, "%v", err)
	case source.Kind != 0:
		return Amount{Meter: source.String()}, rest, nil
	case len(words) == 0 || words[0] == "":
		return a, nil, syntax.Mistakef(option, "needs a value")
	case strings.Contains(words[0], "{"):
		return Amount{Placeholder: words[0]}, words[1:], nil
	case option == "response_cost" && unicode.IsLetter(rune(words[0][0])):
		return a, nil, syntax.Mistakef(option, "%s is unknown: write a number, a placeholder, tokens, bytes or json <path>", syntax.Quote(words[0]))
	}
	a.Units, err = syntax.Units(option, words[0])
	return a, words[1:], err
}

// MarshalJSON implements json.Marshaler.
func (a Amount) MarshalJSON() ([]byte, error) {
	if text := cmp.Or(a.Placeholder, a.Meter); text != "" {
		return json.Marshal(text)
	}
	return json.Marshal(a.Units)
}

// UnmarshalJSON implements json.Unmarshaler.
func (a *Amount) UnmarshalJSON(data []byte) (err error) {
	var rest []string
	if *a, rest, err = readAmount("cost", strings.Fields(syntax.Text(data))); err == nil && len(rest) > 0 {
		return syntax.Mistakef("cost", "has too many words: write one amount")
	}
	return err
}

// Cost is the units that some requests take.
type Cost struct {
	// The requests that this cost is for. Default: those that no other cost matches.
	MatcherSetsRaw caddyhttp.RawMatcherSets `json:"match,omitempty" caddy:"namespace=http.matchers"`

	// A placeholder's missing value is 1. A value that is not a whole number
	// answers the request with a 400. `tokens` is an estimate for a call to a
	// language model. Required.
	Amount *Amount `json:"cost"`
}

// Costs are a rule's costs. In JSON they are a list, or a bare amount for all requests.
type Costs []Cost

// MarshalJSON implements json.Marshaler.
func (c Costs) MarshalJSON() ([]byte, error) {
	if len(c) == 1 && len(c[0].MatcherSetsRaw) == 0 {
		return json.Marshal(c[0].Amount)
	}
	return json.Marshal([]Cost(c))
}

// UnmarshalJSON implements json.Unmarshaler.
func (c *Costs) UnmarshalJSON(data []byte) (err error) {
	if data[0] == '[' || data[0] == '{' || string(data) == "null" {
		*c, err = syntax.List[Cost](data)
		return err
	}
	*c = Costs{{Amount: new(Amount)}}
	return (*c)[0].Amount.UnmarshalJSON(data)
}

// ResponseCost is the final cost of a request, known when its response ends. In
// JSON a bare amount will do for one with no statuses.
type ResponseCost struct {
	// `tokens`, `tokens input`, `tokens output`, `json <path>` and `bytes` read
	// the body. A placeholder can read response headers and trailers. With no usable
	// value the reserved cost stands, but a status of 400 or more that is not
	// listed costs 0. Required.
	Amount *Amount `json:"cost"`

	// Statuses such as 401 or "4xx". If any is listed, all others cost 0.
	Status []Status `json:"status,omitempty"`
}

// UnmarshalJSON implements json.Unmarshaler.
func (c *ResponseCost) UnmarshalJSON(data []byte) error {
	if data[0] != '{' {
		c.Amount = new(Amount)
		return syntax.Rename(c.Amount.UnmarshalJSON(data), "response_cost")
	}
	type plain ResponseCost
	return syntax.Rename(syntax.Object(data, (*plain)(c)), "response_cost")
}

// Status is a status code or, from 1 to 5, a class of them as in Caddy's
// response matchers. In JSON a class can be written as "4xx".
type Status int

func parseStatus(text string) (Status, error) {
	digits, isClass := strings.CutSuffix(strings.ToLower(text), "xx")
	code, err := syntax.Whole("status", digits)
	if err != nil || (code < 1 || code > 5) && (isClass || code < 100 || code > 999) {
		return 0, syntax.Mistakef("response_cost", "has %q for a status: write one such as 401 or 4xx", text)
	}
	return Status(code), nil
}

// UnmarshalJSON implements json.Unmarshaler.
func (s *Status) UnmarshalJSON(data []byte) (err error) {
	*s, err = parseStatus(syntax.Text(data))
	return err
}
