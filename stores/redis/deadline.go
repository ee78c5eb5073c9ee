package redis

import (
	"math"
	"slices"
	"time"
)

// instant is a reading of the monotonic clock, which costs half of time.Now.
type instant = time.Duration

const forever = time.Duration(math.MaxInt64)

var processStart = time.Now()

// monotonic starts at a century, so that the zero instant is long ago, also on a test's fake time.
func monotonic() instant { return time.Since(processStart) + 100*365*24*time.Hour }

// alarm is a timer that only ever moves to an earlier instant.
type alarm struct {
	timer *time.Timer
	at    instant // 0 while it is off
}

// set always gets the same function, which must call stop.
func (a *alarm) set(at instant, ring func()) {
	if a.at != 0 && a.at <= at {
		return
	}
	if a.at = at; a.timer == nil {
		a.timer = time.AfterFunc(at-monotonic(), ring)
	} else {
		a.timer.Reset(at - monotonic())
	}
}

func (a *alarm) stop() {
	if a.at != 0 {
		a.timer.Stop()
		a.at = 0
	}
}

// deadlines wakes the callers of a batcher whose time is up. One timer for all
// costs a third less CPU than a timer for each. The batcher's lock guards it.
type deadlines struct {
	watched []watched
	alarm   alarm
	ring    func() // expire, bound once
}

// watched is a request that may since have finished and been used again.
type watched struct {
	request  *request
	ticket   uint64
	deadline instant
}

func (w watched) finished() bool { return w.request.open.Load() != w.ticket }

func (b *batcher) watch(r *request) {
	if len(b.watched) == cap(b.watched) {
		b.watched = slices.DeleteFunc(b.watched, watched.finished)
		b.watched = slices.Grow(b.watched, len(b.watched)) // so that the next pruning is far off
		b.ring = b.expire
	}
	b.watched = append(b.watched, watched{r, r.ticket, r.deadline})
	b.alarm.set(r.deadline, b.ring)
}

// expire wakes the callers that are due, and leaves the alarm on only if others wait.
func (b *batcher) expire() {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := monotonic()
	b.alarm.stop()
	b.dismissWorkers() // this runs a timeout after each request, so an idle store has none
	b.queue = slices.DeleteFunc(b.queue, func(r *request) bool {
		due := r.deadline <= now
		if due {
			r.finish(errNotSent)
		}
		return due
	})
	b.watched = slices.DeleteFunc(b.watched, func(w watched) bool {
		if w.deadline <= now {
			w.request.abandon(w.ticket, errTimeout)
		}
		return w.finished()
	})
	for _, w := range b.watched {
		b.alarm.set(max(w.deadline, now+time.Millisecond), b.ring)
	}
}
