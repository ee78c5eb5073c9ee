package redis

import (
	"context"
	"slices"
	"time"
)

// instant is a reading of the monotonic clock, which costs half of time.Now.
type instant = time.Duration

var processStart = time.Now()

func monotonic() instant { return time.Since(processStart) }

func until(parent context.Context, deadline instant) (context.Context, context.CancelFunc) {
	return context.WithDeadline(parent, processStart.Add(deadline))
}

// watchdog wakes the callers of a lane whose deadline has passed. One timer for
// all costs a third less CPU than a timer for each. The lane's lock guards it.
type watchdog struct {
	watched []watched
	alarm   *time.Timer
	alarmAt instant // 0 while the alarm is off
}

// watched is a request that may since have finished and been used again.
type watched struct {
	request  *request
	ticket   uint64
	deadline instant
}

func (w watched) finished() bool { return w.request.open.Load() != w.ticket }

func (l *lane) watchDeadline(r *request) {
	if len(l.watched) == cap(l.watched) {
		l.watched = slices.DeleteFunc(l.watched, watched.finished)
		l.watched = slices.Grow(l.watched, len(l.watched)) // so that the next pruning is far off
	}
	l.watched = append(l.watched, watched{r, r.ticket, r.deadline})
	l.setAlarm(r.deadline)
}

func (l *lane) setAlarm(at instant) {
	if l.alarmAt != 0 && l.alarmAt <= at {
		return
	}
	l.alarmAt = at
	if l.alarm == nil {
		l.alarm = time.AfterFunc(at-monotonic(), l.expire)
	} else {
		l.alarm.Reset(at - monotonic())
	}
}

// expire wakes the callers that are due, and leaves the alarm on only if others wait.
func (l *lane) expire() {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := monotonic()
	if l.alarmAt != 0 {
		l.alarm.Stop()
		l.alarmAt = 0
	}
	l.watched = slices.DeleteFunc(l.watched, func(w watched) bool {
		if w.deadline <= now {
			w.request.abandon(w.ticket)
		}
		return w.finished()
	})
	for _, w := range l.watched {
		l.setAlarm(max(w.deadline, now+time.Millisecond))
	}
}
