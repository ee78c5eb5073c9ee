package replay

import (
	"cmp"
	"container/heap"
	"iter"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// scheduler is the log's clock. It runs one request at a time, each on a coroutine
// that is parked while the request waits or its response lasts. So a replay always has the same result.
type scheduler struct {
	now atomic.Int64 // in Unix microseconds; only Now is for other goroutines

	timers   timers
	made     uint64 // timers and tasks so far
	runnable []*task

	running *task
	idle    []*task
}

// task is a coroutine, which serves one request after another.
type task struct {
	arrival uint64
	work    func() // nil while it is idle
	resume  func() (struct{}, bool)
	park    func(struct{}) bool
	stop    func()
}

// Now implements [engine.Clock].
func (s *scheduler) Now() time.Time { return time.UnixMicro(s.now.Load()) }

// AfterFunc implements [engine.Clock].
func (s *scheduler) AfterFunc(d time.Duration, f func()) engine.Timer {
	s.made++
	t := &timer{scheduler: s, due: s.now.Load() + max(0, d+time.Microsecond-1).Microseconds(), order: s.made, call: f}
	heap.Push(&s.timers, t)
	return t
}

// Waker implements [engine.Scheduler].
func (s *scheduler) Waker() func() {
	t := s.running
	return func() { s.runnable = append(s.runnable, t) }
}

// Park implements [engine.Scheduler].
func (s *scheduler) Park() { s.running.park(struct{}{}) }

// sleep parks the running request for a time.
func (s *scheduler) sleep(d time.Duration) {
	end := s.now.Load() + d.Microseconds()
	if d >= time.Microsecond {
		s.AfterFunc(d, s.Waker())
	}
	for s.now.Load() < end {
		s.Park()
	}
}

// start runs a function until it returns or parks, and then whatever it has woken.
func (s *scheduler) start(work func()) {
	if len(s.idle) == 0 {
		t := new(task)
		t.resume, t.stop = iter.Pull(func(park func(struct{}) bool) {
			for t.park = park; ; {
				t.work()
				if t.work, s.idle = nil, append(s.idle, t); !park(struct{}{}) {
					return
				}
			}
		})
		s.idle = append(s.idle, t)
	}
	t := s.idle[len(s.idle)-1]
	s.made++
	s.idle, t.work, t.arrival = s.idle[:len(s.idle)-1], work, s.made
	s.running = t
	t.resume()
	s.runWoken()
}

func (s *scheduler) runWoken() {
	for len(s.runnable) > 0 {
		woken := s.runnable
		s.runnable = nil
		slices.SortFunc(woken, func(a, b *task) int { return cmp.Compare(a.arrival, b.arrival) })
		for _, t := range woken {
			if t.work != nil { // a request can be woken just before its end
				s.running = t
				t.resume()
			}
		}
	}
}

// advance moves the clock to an instant, and calls each timer on the way at its time.
func (s *scheduler) advance(to int64) {
	for len(s.timers) > 0 && s.timers[0].due <= to {
		s.callNext()
	}
	s.now.Store(to)
}

func (s *scheduler) callNext() {
	t := heap.Pop(&s.timers).(*timer)
	s.now.Store(t.due)
	t.call()
	s.runWoken()
}

// finish lets every request end.
func (s *scheduler) finish() {
	for len(s.timers) > 0 {
		s.callNext()
	}
	for _, t := range s.idle {
		t.stop()
	}
}

type timer struct {
	scheduler *scheduler
	due       int64
	order     uint64
	position  int // in the heap, or -1
	call      func()
}

func (t *timer) Stop() bool {
	return t.position >= 0 && heap.Remove(&t.scheduler.timers, t.position) != nil
}

// timers is a [heap.Interface].
type timers []*timer

func (h timers) Len() int { return len(h) }

func (h timers) Less(i, j int) bool {
	return cmp.Or(cmp.Compare(h[i].due, h[j].due), cmp.Compare(h[i].order, h[j].order)) < 0
}

func (h timers) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].position, h[j].position = i, j
}

func (h *timers) Push(t any) {
	t.(*timer).position, *h = len(*h), append(*h, t.(*timer))
}

func (h *timers) Pop() any {
	last := (*h)[len(*h)-1]
	last.position, *h = -1, (*h)[:len(*h)-1]
	return last
}
