package observe

import (
	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

const exceededEvent = "ratelimit_exceeded"

// RefusalLog writes one handler's refusals and bans to the log, and emits them as events.
type RefusalLog struct {
	Logger  *zap.Logger
	Sampler *Sampler
	LogKey  bool

	Events *caddyevents.App
	Origin caddy.Context // of the events
}

// Refused reports a refusal, if the sampler picks it.
func (l *RefusalLog) Refused(address, rule string, claim *engine.Claim, d *engine.Decision) {
	if !l.Sampler.Pick(claim.Policy.ID(), claim.Key, claim.DryRun) {
		return
	}
	// Filters rely on this order, in which nothing that a client chooses comes before its address.
	fields := []zap.Field{
		zap.String("rule", rule),
		zap.String("client_ip", address),
		zap.Int64("limit", d.Limit),
		zap.Int64("retry_after", headers.Seconds(d.RetryAfter)),
		zap.Bool("banned", d.BannedFor > 0),
	}
	if l.LogKey {
		const longest = 256
		key := keyresolvers.ParseKey(claim.Key).Value
		fields = append(fields, zap.String("key", key[:min(len(key), longest)]))
	}
	if claim.DryRun {
		l.Logger.Info("dry run would refuse", fields...)
		return
	}
	l.Logger.Info("rate limit exceeded", fields...)
	l.emit(exceededEvent, fields)
}

func (l *RefusalLog) emit(event string, fields []zap.Field) {
	if l.Events.ShouldEmit(event) {
		data := zapcore.NewMapObjectEncoder()
		for _, field := range fields {
			field.AddTo(data)
		}
		l.Events.Emit(l.Origin, event, data.Fields)
	}
}
