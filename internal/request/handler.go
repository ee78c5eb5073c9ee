// Package request takes one request through one handler's rules: it matches
// them, charges them, responds, and settles. It needs no server.
package request

import (
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/logging"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/client"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/manual"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/token"
)

// Handler is a compiled ratelimit_engine handler. Requests only read it.
type Handler struct {
	Rules   []*rules.Rule
	Backend backend.Access
	Manual  *manual.Table
	Clients client.Finder
	Exempt  *client.Networks
	Token   *token.Source // nil without a jwt block

	Bodies *Bodies // nil unless a rule reads the request's body

	UsagePath string // "" for none

	Headers      headers.Sets
	RejectBody   headers.BodyWriter // nil for none
	Surroundings Surroundings

	Clock   engine.Clock
	Log     observe.RefusalLog
	Witness Witness // nil in a server
}

// Surroundings are the other handlers that may get hold of a response.
type Surroundings struct {
	ErrorRoutes     bool // they take errors
	Intercept       bool // it takes what is written
	DeferredHeaders bool // they change what is written

	LogFields []logging.LogAppend // which are skipped if the response is aborted
}

// ServeHTTP implements caddyhttp.MiddlewareHandler.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	e := stateOf(r).newEvaluation(h, r)
	if h.Bodies != nil {
		e.body = e.state.newBodyReader(h.Bodies, r)
		defer e.body.release()
	}
	address, notCaddys := h.Clients.Find(r)
	if e.address = address; !h.Exempt.Contains(address) && !client.IsInclude(r) {
		if err := e.match(r, notCaddys); err != nil {
			return e.stop(w, r, err)
		}
	}
	if h.isUsage(r) {
		return e.serveUsage(w, r)
	}
	if len(e.charges) == 0 {
		return next.ServeHTTP(w, r)
	}

	if e.outcome != engine.Refused { // by hand, or without reading the body
		e.session = h.Backend.Begin(e)
		defer e.settle(r) // deferred, because an aborted stream panics
		e.decide(r)
	}
	e.report(r)
	if !e.proceeds() {
		return e.refuse(w, r)
	}
	return e.forward(w, r, next)
}
