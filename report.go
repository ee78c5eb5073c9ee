package ratelimit

import (
	"context"
	"net/http"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/refusals"
)

const exceededEvent = "ratelimit_exceeded"

// sampler serves the whole process, so that its bound does too.
var sampler refusals.Sampler

func outcomeOf(claim *engine.Claim, d *engine.Decision) outcome {
	switch {
	case !d.Answered:
		return outcomeFailed
	case d.Allowed:
		return outcomeAllowed
	case claim.DryRun:
		return outcomeDryRun
	}
	return outcomeRejected
}

// report gives the pass's results to the placeholders, the metrics and the log.
func (p *pass) report(r *http.Request) {
	for i := range p.meetings {
		m := &p.meetings[i]
		o, counts := outcomeOf(&m.claim, &m.decision), m.rule.group.counts
		switch o {
		case outcomeFailed:
			if m.rule.DryRun {
				continue
			}
		case outcomeAllowed:
			if m.own.admitted {
				counts.Allowed.Add(1)
			}
		case outcomeDryRun:
			counts.DryRun.Add(1)
			p.handler.logRefusal(r, m)
		case outcomeRejected:
			counts.Rejected.Add(1)
			p.handler.logRefusal(r, m)
		}
		p.visit.tell(o, m)
	}
}

func (h *Handler) logRefusal(r *http.Request, m *meeting) {
	if !sampler.Pick(m.claim.Policy.ID(), m.claim.Key, m.rule.DryRun, time.Now()) {
		return
	}
	// Filters rely on this order, in which nothing that a client chooses comes before its address.
	fields := []zap.Field{
		zap.String("rule", m.rule.Name),
		zap.String("client_ip", clientIP(r)),
		zap.Int64("limit", m.decision.Limit),
		zap.Int64("retry_after", headers.Seconds(m.decision.RetryAfter)),
		zap.Bool("banned", m.decision.BannedFor > 0),
	}
	if h.LogKey {
		const longest = 256
		fields = append(fields, zap.String("key", m.key.Value[:min(len(m.key.Value), longest)]))
	}
	if m.rule.DryRun {
		h.logger.Info("dry run would refuse", fields...)
		return
	}
	h.logger.Info("rate limit exceeded", fields...)
	if h.app.events.ShouldEmit(exceededEvent) {
		data := zapcore.NewMapObjectEncoder()
		for _, field := range fields {
			field.AddTo(data)
		}
		h.app.events.Emit(h.ctx, exceededEvent, data.Fields)
	}
}

// startSpan returns nil unless Caddy is tracing the request.
func startSpan(ctx context.Context) trace.Span {
	parent := trace.SpanFromContext(ctx)
	if !parent.IsRecording() {
		return nil
	}
	_, span := parent.TracerProvider().Tracer(moduleName).Start(ctx, "ratelimit.evaluate")
	return span
}

func endSpan(span trace.Span, backend string, claims []engine.Claim, decisions []engine.Decision, err error) {
	var worst outcome
	var rules, refusing []string
	for i := range claims {
		name, o := claims[i].Policy.Config().Name, outcomeOf(&claims[i], &decisions[i])
		if rules, worst = append(rules, name), max(worst, o); o == outcomeRejected {
			refusing = append(refusing, name)
		}
	}
	span.SetAttributes(
		attribute.String("ratelimit.backend", backend),
		attribute.String("ratelimit.outcome", worst.String()),
		attribute.StringSlice("ratelimit.rules", rules),
		attribute.StringSlice("ratelimit.refused_by", refusing),
	)
	if err != nil {
		span.SetStatus(codes.Error, err.Error())
	}
	span.End()
}
