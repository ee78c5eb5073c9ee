package redis

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

// How often a server is probed while it is up, and while it is down.
const (
	upInterval   = time.Second
	downInterval = 200 * time.Millisecond
)

// health is what is known of one server. A failed call proves nothing, since
// one connection can break alone: it only brings the next probe forward.
type health struct {
	outage     atomic.Pointer[outage] // nil while the server is up
	lastAnswer atomic.Int64           // an instant
	suspicion  chan error
	decisions  decisionRecord
	onDown     func(error) // gets outage.down
}

type outage struct {
	cause error

	// down is what requests get instead of being sent. It is nil for a server
	// that may still answer some: one that refuses writes, or passes its probe.
	down error
}

func (h *health) initHealth(onDown func(error)) {
	h.suspicion, h.onDown = make(chan error, 1), onDown
}

func (h *health) downError() error {
	if o := h.outage.Load(); o != nil {
		return o.down
	}
	return nil
}

func (h *health) answered() {
	h.lastAnswer.Store(int64(monotonic()))
}

func (h *health) answeredSince(t instant) bool {
	return h.lastAnswer.Load() > int64(t)
}

// suspect asks for a probe. If that passes, a non-nil err is reported on its own.
func (h *health) suspect(err error) {
	select {
	case h.suspicion <- err:
	default:
	}
}

// decisionRecord tells whether real decisions keep failing, which a probe can
// miss: an ACL can forbid other keys than the probe's, and a shard can lack them.
type decisionRecord struct {
	succeeded   atomic.Int64
	lastSuccess atomic.Int64 // an instant

	mu          sync.Mutex
	failures    int64
	first, last instant // of those failures
	cause       error   // of the last
	judged      instant
	verdict     error
}

func (d *decisionRecord) succeed(count int64) {
	if count > 0 {
		d.succeeded.Add(count)
		d.lastSuccess.Store(int64(monotonic()))
	}
}

func (d *decisionRecord) failed(cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.last, d.cause = monotonic(), cause
	if d.failures++; d.failures == 1 {
		d.first = d.last
	}
}

// judge returns an error once a quarter of the decisions, and three at least,
// have failed over a second or more. It returns nil again once fewer fail of
// ten or more, or none has for a minute.
func (d *decisionRecord) judge(now instant) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if now-d.judged < upInterval {
		return d.verdict
	}
	d.judged = now
	switch succeeded := d.succeeded.Load(); {
	case succeeded > 3*d.failures && (d.verdict == nil || succeeded >= 10), now-d.last > time.Minute:
		d.restart(nil)
	case d.failures >= 3 && d.last-d.first >= time.Second:
		d.restart(fmt.Errorf("decisions keep failing: %w", d.cause))
	}
	return d.verdict
}

// clear forgets failures that a failed probe explains.
func (d *decisionRecord) clear() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.restart(nil)
}

func (d *decisionRecord) restart(verdict error) {
	d.succeeded.Store(0)
	d.failures, d.verdict = 0, verdict
}

// watch probes a server until ctx ends, and reports when an outage starts and ends.
func (s *Store) watch(ctx context.Context, name string, h *health, probe func(context.Context) error) {
	var suspicion error
	for {
		start := monotonic()
		s.cpu.starved() // keeps its baseline recent
		s.refusals.prune()
		s.floods.prune()
		err := probe(ctx)
		if isSilence(err) && h.outage.Load() == nil {
			err = probe(ctx) // one pause is no outage
		}
		if ctx.Err() != nil {
			return
		}

		switch {
		case err == nil:
			if err = h.decisions.judge(monotonic()); err != nil {
				s.markDown(name, h, &outage{cause: err})
			} else if s.markUp(name, h); suspicion != nil {
				s.notice(Event{Kind: CallFailed, Server: name, Err: suspicion})
			}
		case errors.Is(err, errUnsaved):
			h.decisions.clear()
			s.markDown(name, h, &outage{cause: err})
		case h.answeredSince(start) && !goredis.IsReadOnlyError(err), isSilence(err) && s.cpu.starved():
			// The probe was unlucky, or lost to load.
		default:
			h.decisions.clear()
			s.markDown(name, h, &outage{cause: err, down: unavailable(err)})
		}

		suspicion = nil
		pause, early := upInterval, h.suspicion
		if err != nil {
			pause, early = downInterval, nil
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

func isSilence(err error) bool {
	return isTimeout(err) || errors.Is(err, goredis.ErrPoolTimeout)
}

func (s *Store) markDown(name string, h *health, o *outage) {
	before := h.outage.Swap(o)
	if before == nil {
		s.options.OnEvent(Event{Kind: Down, Server: name, Err: o.cause})
	}
	if o.down != nil && (before == nil || before.down == nil) {
		h.onDown(o.down)
	}
}

func (s *Store) markUp(name string, h *health) {
	if h.outage.Swap(nil) != nil {
		s.options.OnEvent(Event{Kind: Up, Server: name})
	}
}
