package request

import (
	"cmp"
	"net/http"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

// settle replaces the reservations with their final costs, gives the slots
// back, and ends the session.
func (e *evaluation) settle(r *http.Request) {
	settlements := make([]backend.Settlement, 0, 4)
	for i := range e.charges {
		if c := &e.charges[i]; c.held {
			final, known := int64(0), true // slots go back whole
			if c.claim.Reserve {
				response := e.response(r)
				final, known = c.rule.FinalCost(c.cost, &response, c.sentCost, e.state.replacer)
			}
			settlements = append(settlements, backend.Settlement{Cost: c.account.settle(c.claim.Cost, final), Estimated: !known})
		}
	}
	e.session.End(r.Context(), settlements)
	if e.body != nil {
		e.body.release()
	}
}

func (e *evaluation) response(r *http.Request) rules.Response {
	w, gone := &e.writer, r.Context().Err() != nil
	// A later limiter's refusal of a gRPC call goes out as a 200.
	response := rules.Response{Status: cmp.Or(int(e.state.grpcRefusal), w.Status, int(e.errorStatus))}
	switch {
	case response.Status == statusClientClosed || w.ResponseWriter == nil:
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
