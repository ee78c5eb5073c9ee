package observe

import (
	"time"

	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
)

const (
	banEvent      = "ratelimit_ban_started"
	bansPerSecond = 1000
)

// Ban is a ban that has just started.
type Ban struct {
	Rule    string // "*" for every rule
	Address string // of the request that has started it, or the one banned by hand
	Client  Client
	Length  time.Duration
	Number  int // 0 for a ban by hand
}

// BanStarted logs and emits a ban, unless there have been too many in this second.
func (l *RefusalLog) BanStarted(ban Ban) {
	skipped, picked := l.Sampler.pickBan()
	if !picked {
		return
	}
	// Filters rely on this order, in which nothing that a client chooses comes before its address.
	fields := []zap.Field{
		zap.String("rule", ban.Rule),
		zap.String("client_ip", ban.Address),
		zap.Int64("duration", headers.Seconds(ban.Length)),
		zap.Int("number", ban.Number),
		zap.Bool("by_hand", ban.Number == 0),
		zap.String("id", FormatID(ban.Client.ID)),
		zap.String("client", ban.Client.Name),
	}
	if skipped > 0 {
		fields = append(fields, zap.Int("skipped", skipped))
	}
	l.Logger.Info("ban started", fields...)
	l.emit(banEvent, fields)
}

// pickBan has a budget apart from that of refusals. It also returns how many bans it has left out since the last.
func (s *Sampler) pickBan() (skipped int, picked bool) {
	now := s.Clock.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	if now.Sub(s.banSecond).Abs() >= time.Second {
		s.banSecond, s.bans = now, 0
	}
	if s.bans++; s.bans > bansPerSecond {
		s.skippedBans++
		return 0, false
	}
	skipped, s.skippedBans = s.skippedBans, 0
	return skipped, true
}
