package request

import (
	"cmp"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/body"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
)

// These are made once, and without caddyhttp.Error's ID and trace, which would
// slow a flood of refusals.
var (
	errRefused     error = caddyhttp.HandlerError{StatusCode: http.StatusTooManyRequests, Err: errors.New("rate limit exceeded")}
	errUnavailable error = caddyhttp.HandlerError{StatusCode: http.StatusServiceUnavailable, Err: errors.New("the rate limiter's backend gave no answer")}
)

// refuse answers a request that does not proceed.
func (e *evaluation) refuse(w http.ResponseWriter, r *http.Request) error {
	for i := range e.charges {
		e.charges[i].cost = 0
	}
	if e.early != nil {
		e.early.abandon(w)
	}
	switch {
	case e.outcome == engine.Refused:
		e.Responding(w.Header())
		return e.stop(w, r, errRefused)
	case r.Context().Err() != nil:
		w.WriteHeader(body.StatusClientClosed)
		return nil
	}
	return e.stop(w, r, errUnavailable)
}

var ourStatuses = []int{
	http.StatusTooManyRequests, http.StatusServiceUnavailable,
	http.StatusBadRequest, http.StatusRequestTimeout, http.StatusRequestEntityTooLarge, http.StatusUnsupportedMediaType,
}

// stop answers with an error's status, through the error routes if there are any.
func (e *evaluation) stop(w http.ResponseWriter, r *http.Request, err error) error {
	failure, _ := errors.AsType[caddyhttp.HandlerError](err)
	status := failure.StatusCode
	if !slices.Contains(ourStatuses, status) {
		return err // a matcher's own, or that of a client which has left
	}
	around, cause, grpcType := e.handler.Surroundings, cmp.Or(failure.Err, err), headers.GRPCType(r)
	headers.ForbidCaching(w.Header())
	if grpcType == "" && e.handler.RejectBody == nil && around.wantError(status) && r.Context().Value(caddyhttp.ErrorCtxKey) == nil {
		return err // but in an error route, Caddy would answer a second error with the first one's status
	}
	if around.DeferredHeaders {
		headers.KeepCachingForbidden(w.Header())
	}
	switch {
	case grpcType != "":
		e.state.grpcRefusal = int16(status)
		headers.WriteGRPC(w, grpcType, status, cause, e.quotas(nil))
	case e.handler.RejectBody != nil:
		e.handler.RejectBody(w, status, cause, e.quotas(nil))
	default:
		w.WriteHeader(status)
	}
	return nil
}

// wantError reports whether a status goes to Caddy as an error. For each one
// Caddy prepares a log line with the whole request, and for a 503 it writes it.
func (s Surroundings) wantError(status int) bool {
	if status == http.StatusTooManyRequests {
		return s.ErrorRoutes || s.Intercept
	}
	return s.ErrorRoutes || status != http.StatusServiceUnavailable
}

// forward serves a request that proceeds, and notes how it has ended.
func (e *evaluation) forward(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	for i := range e.charges {
		e.reserves = e.reserves || e.charges[i].claim.Reserve
	}
	if e.reserves {
		w = e.startMeter(w, r)
	} else if e.handler.Headers == 0 {
		return next.ServeHTTP(w, r)
	}
	e.writer.ResponseWriter, e.writer.Observer = w, e
	err := next.ServeHTTP(&e.writer, r)
	if e.returned = true; err != nil {
		failure, _ := errors.AsType[caddyhttp.HandlerError](err)
		e.errorStatus = int32(cmp.Or(failure.StatusCode, http.StatusInternalServerError))
	}
	if e.writer.Status == 0 {
		e.Responding(w.Header()) // Caddy or an error route will write the response
	}
	return err
}

// Responding implements [headers.Observer].
func (e *evaluation) Responding(header http.Header) {
	for i := range e.charges {
		if c := &e.charges[i]; e.reserves && c.claim.Reserve {
			c.sentCost = c.rule.ResponseCost.ReadField(header) // before an outer handler can strip it
		}
	}
	if e.meter != nil {
		e.meter.Begin(header)
	}
	e.handler.Headers.Write(header, e.quotas(make([]headers.Quota, 0, 4)), time.UnixMicro(e.decided))
}

// quotas appends the decisions that the client is told of.
func (e *evaluation) quotas(quotas []headers.Quota) []headers.Quota {
	if e.outcome == engine.Unchecked || e.outcome == engine.Failed || e.preflight && e.outcome == engine.Admitted {
		return quotas
	}
	for c := range e.eachRule {
		if !c.claim.DryRun && c.decision.Answered {
			quotas = append(quotas, headers.Quota{
				Name: c.rule.Name, Rate: c.claim.Limit, Policy: c.rule.Policy, Decision: &c.decision, NextUnit: time.Duration(c.nextUnit) * time.Second,
			})
		}
	}
	return quotas
}
