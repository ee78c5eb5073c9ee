package observe

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// StartSpan returns nil unless Caddy is tracing the request.
func StartSpan(ctx context.Context) trace.Span {
	parent := trace.SpanFromContext(ctx)
	if !parent.IsRecording() {
		return nil
	}
	_, span := parent.TracerProvider().Tracer("ratelimit_engine").Start(ctx, "ratelimit.evaluate")
	return span
}

// EndSpan ends a span with a backend's decisions.
func EndSpan(span trace.Span, backend string, claims []engine.Claim, decisions []engine.Decision, waited time.Duration, err error) {
	worst := engine.Admitted
	var rules, refusing []string
	for i := range claims {
		name, outcome := claims[i].Policy.Config().Name, claims[i].Outcome(&decisions[i])
		if rules = append(rules, name); outcome == engine.Refused {
			refusing = append(refusing, name)
		}
		if outcome.WorseThan(worst) {
			worst = outcome
		}
	}
	span.SetAttributes(
		attribute.String("ratelimit.backend", backend),
		attribute.String("ratelimit.outcome", worst.String()),
		attribute.StringSlice("ratelimit.rules", rules),
		attribute.StringSlice("ratelimit.refused_by", refusing),
	)
	if waited > 0 {
		span.SetAttributes(attribute.Float64("ratelimit.waited", waited.Seconds()))
	}
	if err != nil {
		span.SetStatus(codes.Error, err.Error())
	}
	span.End()
}
