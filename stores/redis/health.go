package redis

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// How often a server is probed while it is well, and while it is not.
const (
	wellInterval = time.Second
	illInterval  = 200 * time.Millisecond
)

// health is what is known of one server. A failed call proves nothing, since
// one connection can break alone: it only brings the next probe forward.
type health struct {
	ailment    atomic.Pointer[ailment] // nil while the server is well
	lastAnswer atomic.Int64            // an instant
	suspicion  chan error
}

type ailment struct {
	cause error

	// down is what requests get instead of being sent. It is nil for a server
	// that only refuses writes, which can still refuse requests.
	down error
}

func newHealth() health {
	return health{suspicion: make(chan error, 1)}
}

func (h *health) downError() error {
	if a := h.ailment.Load(); a != nil {
		return a.down
	}
	return nil
}

func (h *health) answered() {
	h.lastAnswer.Store(int64(monotonic()))
}

func (h *health) answeredSince(t instant) bool {
	return h.lastAnswer.Load() > int64(max(t, 0))
}

// suspect asks for a probe. If that passes, a non-nil err is reported on its own.
func (h *health) suspect(err error) {
	select {
	case h.suspicion <- err:
	default:
	}
}

// watch probes a server until ctx ends, and reports when an outage starts and ends.
func (s *Store) watch(ctx context.Context, name string, h *health, probe func(context.Context) error) {
	var suspicion error
	for {
		start := monotonic()
		s.cpu.starved() // keeps its baseline recent
		err := s.attempt(ctx, probe)
		if isSilence(err) && h.ailment.Load() == nil {
			err = s.attempt(ctx, probe) // one pause is no outage
		}
		if ctx.Err() != nil {
			return
		}

		switch {
		case err == nil:
			s.heal(name, h)
			if suspicion != nil {
				s.notice(Event{Kind: CallFailed, Server: name, Err: suspicion})
			}
		case errors.Is(err, errUnsaved):
			s.sicken(name, h, &ailment{cause: err})
		case h.answeredSince(start) && !goredis.IsReadOnlyError(err), isSilence(err) && s.cpu.starved():
			// The probe was unlucky, or lost to load.
		default:
			s.sicken(name, h, &ailment{cause: err, down: fmt.Errorf("%w: %v", engine.ErrUnavailable, err)}) //nolint:errorlint // the cause is old news
		}

		suspicion = nil
		pause, early := wellInterval, h.suspicion
		if err != nil {
			pause, early = illInterval, nil
			s.refreshSlots()
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
			select {
			case <-h.suspicion: //nolint:errcheck // it is from the outage, which has been reported
			default:
			}
		case suspicion = <-early:
		}
	}
}

func (s *Store) attempt(ctx context.Context, probe func(context.Context) error) error {
	// Each step has the timeout, but a new connection takes several steps.
	ctx, cancel := context.WithTimeout(ctx, s.options.dialTimeout()+2*s.options.Timeout)
	defer cancel()
	return probe(ctx)
}

func isSilence(err error) bool {
	return isTimeout(err) || errors.Is(err, goredis.ErrPoolTimeout)
}

func (s *Store) sicken(name string, h *health, a *ailment) {
	if h.ailment.Swap(a) == nil {
		s.options.OnEvent(Event{Kind: Down, Server: name, Err: a.cause})
	}
}

func (s *Store) heal(name string, h *health) {
	if h.ailment.Swap(nil) != nil {
		s.options.OnEvent(Event{Kind: Up, Server: name})
	}
}

// probePolicy never refuses, so that each probe writes. No rule can have its name.
var probePolicy, _ = engine.NewPolicy(engine.PolicyConfig{Name: "(probe)", Limit: engine.MaxUnits, Window: time.Second})

// probe charges a counter as a request would. PING would also pass on a
// replica, on a full server and for a user who may not run scripts.
func (l *lane) probe(ctx context.Context) error {
	group := []*request{{
		claims:   []claim{{policy: probePolicy, digest: l.home, limit: engine.MaxUnits, burst: engine.MaxUnits, cost: 1}},
		readings: make([]engine.Reading, 1),
	}}
	cmd := l.store.command(group, false)
	err := l.client.Process(ctx, cmd)
	if goredis.HasErrorPrefix(err, "NOSCRIPT") {
		cmd = l.store.command(group, true)
		err = l.client.Process(ctx, cmd)
	}
	switch {
	case err == nil:
		return decode(cmd.Val(), group)
	case isRedirect(err) && l.store.cluster == nil:
		return errClusterNode
	case isRedirect(err):
		l.store.refreshSlots()
		return nil
	}
	return err
}
