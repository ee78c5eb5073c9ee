package ratelimit

import (
	"cmp"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
)

// settle ends the pass's holds. returned is false if the next handler panicked.
func (p *pass) settle(r *http.Request, returned bool, err error) {
	defer p.handler.backend.release()
	status, complete := p.ending(r, returned, err)
	for i := range p.meetings {
		m := &p.meetings[i]
		if m.hold == nil {
			continue
		}
		var final int64 // slots go back whole
		if m.claim.Reserve {
			if final = m.cost; complete {
				final = p.finalCost(m, status)
			}
		}
		// This hold carries what the request's other charges to the account do not.
		others := m.account.paid - m.claim.Cost
		m.account.owed = max(m.account.owed, final)
		final = max(0, m.account.owed-others)
		m.account.paid = others + final
		if err := m.hold.Settle(r.Context(), final); err != nil {
			p.handler.backend.counts.Failures.Add(1)
		}
	}
}

// ending returns the response's status, and whether the client stayed for all of it.
func (p *pass) ending(r *http.Request, returned bool, err error) (status int, complete bool) {
	status = p.writer.Status
	if status == 0 && err != nil {
		failure, _ := errors.AsType[caddyhttp.HandlerError](err)
		status = cmp.Or(failure.StatusCode, http.StatusInternalServerError)
	}
	// A client may close as soon as it has read everything, so an ended context
	// only counts if nothing was written.
	left := p.writer.Status == 0 && r.Context().Err() != nil
	return cmp.Or(status, http.StatusOK), returned && !left && !p.writer.Broken && status != statusClientClosed
}

func (p *pass) finalCost(m *meeting, status int) int64 {
	rule := m.rule.ResponseCost
	listed := func(s Status) bool { return caddyhttp.StatusCodeMatches(status, int(s)) }
	if len(rule.Status) > 0 && !slices.ContainsFunc(rule.Status, listed) {
		return 0
	}
	if rule.Amount.name == "" {
		return rule.Amount.Units
	}
	text, isField := responseField(rule.Amount.name, p.writer.Header())
	if !isField {
		text = m.rule.lookUp(p.visit.replacer, rule.Amount.name)
	}
	if units, ok := parseUnits(cmp.Or(text, m.responseCost)); ok {
		return units
	}
	return m.cost
}

// readResponseCosts reads the header before an outer handler can strip it.
func (p *pass) readResponseCosts(header http.Header) {
	for i := range p.meetings {
		if m := &p.meetings[i]; m.claim.Reserve {
			m.responseCost, _ = responseField(m.rule.ResponseCost.Amount.name, header)
		}
	}
}

// responseField returns the latest value of the header or trailer that a
// placeholder names. It returns false for other placeholders.
func responseField(name string, header http.Header) (string, bool) {
	field, ok := strings.CutPrefix(name, placeholder.ResponseHeader)
	if !ok {
		if field, ok = strings.CutPrefix(name, "http.response.trailer."); !ok {
			return "", false
		}
	}
	field = http.CanonicalHeaderKey(field)
	for _, values := range [][]string{header[http.TrailerPrefix+field], header[field]} {
		if len(values) > 0 {
			return values[len(values)-1], true
		}
	}
	return "", true
}
