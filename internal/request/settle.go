package request

import (
	"cmp"
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/body"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/meter"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

// startMeter returns the writer that later handlers must use, so that the rules' final costs can be read from the body.
func (e *evaluation) startMeter(w http.ResponseWriter, r *http.Request) http.ResponseWriter {
	for i := range e.charges {
		cost := e.charges[i].rule.ResponseCost
		if cost == nil || cost.Source.Kind == 0 {
			continue
		}
		if e.meter == nil {
			e.meter = meter.NewWriter(w, r)
			w = e.meter
		}
		if e.meter.Add(cost.Source, r); cost.Source.Kind&meter.Tokens != 0 && e.state.body.askForUsage() {
			e.meter.HideUsage(r)
		}
	}
	return w
}

// settle replaces the reservations with their final costs, gives the slots
// back, and ends the session.
func (e *evaluation) settle(r *http.Request) {
	if e.meter != nil {
		e.meter.Close()
	}
	settlements := make([]backend.Settlement, 0, 4)
	for i := range e.charges {
		c := &e.charges[i]
		final, known := int64(0), true // slots go back whole
		if c.claim.Reserve && e.proceeds() {
			final, known = e.finalCost(c, r)
		}
		if c.held {
			settlements = append(settlements, backend.Settlement{Cost: c.account.settle(c.claim.Cost, final), Estimated: !known})
		}
	}
	e.session.End(r.Context(), settlements)
	if e.early != nil {
		e.early.release()
	}
	if e.reserves {
		e.state.finishLog(e, r)
	}
}

// finalCost also enters the cost in the charge and in the metrics.
func (e *evaluation) finalCost(c *charge, r *http.Request) (cost int64, known bool) {
	response := e.response(r)
	if response.Sent = c.sentCost; c.rule.ResponseCost.Source.Kind != 0 && e.meter != nil {
		response.Body = e.meter.Reading(c.rule.ResponseCost.Source)
	}
	cost, known, missing := c.rule.FinalCost(c.cost, &response, e.state.replacer)
	if c.cost = min(cost, engine.MaxUnits); c.own.status == admitted && e.isFirstOfRule(c) {
		if c.countUnits(); missing {
			c.rule.Group.Counts.MissingCost.Add(1)
		}
	}
	return cost, known
}

// isFirstOfRule lets a request with several keys count once.
func (e *evaluation) isFirstOfRule(c *charge) bool {
	for i := range e.charges {
		if e.charges[i].rule == c.rule {
			return c == &e.charges[i]
		}
	}
	return false
}

func (e *evaluation) response(r *http.Request) rules.Response {
	w, gone := &e.writer, r.Context().Err() != nil
	// A later limiter's refusal of a gRPC call goes out as a 200.
	response := rules.Response{Status: cmp.Or(int(e.state.grpcRefusal), w.Status, int(e.errorStatus))}
	switch {
	case response.Status == body.StatusClientClosed || w.ResponseWriter == nil:
		return rules.Response{}
	case w.Status == 0 && (gone || !e.returned):
		return response
	case w.Broken || !e.returned && gone:
		response.Ending = rules.HungUp
	case !e.returned:
		response.Ending = rules.Broken
	default: // even if the client is gone: it may close as soon as it has read everything
		response.Ending = rules.Complete
	}
	response.Status, response.Header = cmp.Or(response.Status, http.StatusOK), w.Header()
	return response
}

// finishLog runs the log_append handlers that an aborted stream's panic will
// skip, once the outermost reservation is settled. A bill must have those requests too.
func (s *state) finishLog(e *evaluation, r *http.Request) {
	for earlier := e.earlier; earlier != nil; earlier = earlier.earlier {
		if earlier.reserves && !earlier.returned {
			return
		}
	}
	if !e.returned {
		for _, field := range s.latest.handler.Surroundings.LogFields {
			_ = field.ServeHTTP(e.writer.ResponseWriter, r, caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error { return nil }))
		}
	}
}
