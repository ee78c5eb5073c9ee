package ratelimit

import (
	"errors"
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
)

// statusClientClosed is what Caddy logs for a client that hung up.
const statusClientClosed = 499

// These are made once, and without caddyhttp.Error's ID and trace, which would
// slow a flood of refusals.
var (
	errRefused     error = caddyhttp.HandlerError{StatusCode: http.StatusTooManyRequests, Err: errors.New("rate limit exceeded")}
	errUnavailable error = caddyhttp.HandlerError{StatusCode: http.StatusServiceUnavailable, Err: errors.New("the rate limiter's backend gave no answer")}
)

// ServeHTTP implements caddyhttp.MiddlewareHandler.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	p := visitOf(r).begin(h, r)
	if isInclude(r) {
		return next.ServeHTTP(w, r)
	}
	if h.hintAtProxies(r); h.exempts(r) {
		return next.ServeHTTP(w, r)
	}
	if err := p.gather(r); err != nil {
		return p.stop(w, r, err)
	}
	if len(p.meetings) == 0 {
		return next.ServeHTTP(w, r)
	}

	switch p.evaluate(r) {
	case engine.Refused:
		p.Responding(w.Header())
		return p.stop(w, r, errRefused)
	case engine.Failed:
		if r.Context().Err() != nil {
			w.WriteHeader(statusClientClosed)
			return nil
		}
		return p.stop(w, r, errUnavailable)
	}
	return p.proceed(w, r, next)
}

// stop answers with an error's status, through the error routes where that works.
func (p *pass) stop(w http.ResponseWriter, r *http.Request, err error) error {
	failure, _ := errors.AsType[caddyhttp.HandlerError](err)
	status := failure.StatusCode
	switch {
	case status == 0:
		return err
	case p.handler.writeProblem && (status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable):
		headers.WriteProblem(w, status, p.quotas(nil))
	case r.Context().Value(caddyhttp.ErrorCtxKey) != nil:
		w.WriteHeader(status) // in an error route, Caddy would answer a second error with the first one's status
	case status == http.StatusServiceUnavailable && !p.handler.hasErrorRoutes:
		w.WriteHeader(status) // Caddy would log each request with its headers
	default:
		return err
	}
	return nil
}

// proceed serves an admitted request.
func (p *pass) proceed(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) (err error) {
	if p.handler.headerSets == 0 && p.holds == 0 {
		return next.ServeHTTP(w, r)
	}
	returned := false
	if p.holds > 0 {
		// An aborted stream panics, so this must be deferred.
		defer func() { p.settle(r, returned, err) }()
	}
	p.writer.ResponseWriter, p.writer.Observer = w, p
	err = next.ServeHTTP(&p.writer, r)
	returned = true
	if p.writer.Status == 0 {
		p.Responding(w.Header()) // Caddy or an error route will write the response
	}
	return err
}

// Responding implements [headers.Observer].
func (p *pass) Responding(header http.Header) {
	if p.holds > 0 {
		p.readResponseCosts(header)
	}
	p.handler.headerSets.Write(header, p.quotas(make([]headers.Quota, 0, 4)))
}

// quotas appends the decisions that the client is told of.
func (p *pass) quotas(quotas []headers.Quota) []headers.Quota {
	if p.outcome == engine.Unchecked || p.outcome == engine.Failed {
		return quotas
	}
	for i := range p.meetings {
		if m := &p.meetings[i]; !m.rule.DryRun && m.decision.Answered {
			quotas = append(quotas, headers.Quota{
				Name: m.rule.Name, Rate: m.claim.Limit, Window: m.rule.policy.Config().Window, Decision: &m.decision,
			})
		}
	}
	return quotas
}
