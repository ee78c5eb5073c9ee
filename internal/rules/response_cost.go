package rules

import (
	"cmp"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/hint"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/meter"
)

// ResponseCost is the final cost of a request.
type ResponseCost struct {
	Value
	Field     string       // the response header or trailer that Value names, if it names one
	Source    meter.Source // if the cost is in the response's body
	BodyPaths []string     // the fields of the request that Value is made of
	Statuses  []int        // codes, or classes from 1 to 5; any other status costs 0
}

// Ending is how far a response has got.
type Ending uint8

// The endings.
const (
	Unanswered Ending = iota // the client left, or the handler broke, before any response
	Broken                   // the upstream broke off in the body
	HungUp                   // the client left in the body
	Complete
)

// Response is how a request has ended.
type Response struct {
	Ending Ending
	Status int // 0 if there is none; an unanswered request can have that of an error
	Header http.Header
	Sent   string // what ReadField gave when it began
	Body   meter.Reading
}

// ReadField returns the latest value of the cost's header or trailer.
func (c *ResponseCost) ReadField(header http.Header) string {
	if c.Field == "" {
		return ""
	}
	for _, values := range [][]string{header[http.TrailerPrefix+c.Field], header[c.Field]} {
		if len(values) > 0 {
			return values[len(values)-1]
		}
	}
	return ""
}

// FinalCost returns what a request costs under a rule with a ResponseCost. If the
// request was cut short before its cost was known, known is false, and the
// reservation stands. missing is true if a whole response has not told its cost.
func (r *Rule) FinalCost(reserved int64, response *Response, replacer *caddy.Replacer) (cost int64, known, missing bool) {
	c := r.ResponseCost
	listed := slices.ContainsFunc(c.Statuses, func(status int) bool { return caddyhttp.StatusCodeMatches(response.Status, status) })
	switch {
	case response.Ending == Unanswered && listed:
		// A client that closes only its sending side seems gone, but still reads its 401.
		return max(reserved, c.Units), true, false
	case response.Ending == Unanswered:
		return reserved, false, false
	case len(c.Statuses) > 0 && !listed:
		return 0, true, false
	case !c.Varies() && c.Source.Kind == 0:
		return c.Units, true, false
	}

	reading := response.Body
	if c.Source.Kind == 0 {
		reading = r.readPlaceholder(response, replacer)
	}
	switch {
	case reading.Found && (reading.Final || response.Ending == Complete):
		return reading.Units, true, false
	case !reading.Found && response.Status >= http.StatusBadRequest && !listed:
		return 0, true, false // a call that has failed has used nothing
	case response.Ending != Complete:
		return max(reserved, reading.Least), reading.Found && c.Source.Kind == 0, false
	case c.Source.Kind != 0:
		hint.Once(r.Logger, "a response had no usage in its body, so the reserved cost stands", r.Name+" "+c.Source.String(),
			"check that the upstream reports it, in a body whose Content-Type is JSON or text/event-stream; missing_cost_total counts further ones")
	}
	return max(reserved, reading.Least), true, true
}

func (r *Rule) readPlaceholder(response *Response, replacer *caddy.Replacer) meter.Reading {
	c := r.ResponseCost
	text := cmp.Or(c.ReadField(response.Header), response.Sent)
	if c.Field == "" {
		text = r.lookUp(&c.Value, replacer)
	}
	if text == "" && response.Ending == Complete && response.Status < http.StatusBadRequest {
		hint.Once(r.Logger, "a response lacked the value that response_cost reads, so the reserved cost stands", r.Name+" {"+c.Placeholder+"}",
			"check that the upstream sends it, and strip it with header -Name, not with header_down")
	}
	units, ok := r.parse(&c.Value, text)
	// If the upstream broke off, a trailer might have said more.
	return meter.Reading{Units: units, Least: units, Found: ok, Final: response.Ending != Broken}
}
