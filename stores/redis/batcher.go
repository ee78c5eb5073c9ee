package redis

import (
	"runtime"
	"slices"
	"sync"
	"time"
)

const (
	// A batch holds Redis up for a few milliseconds at most, and its keys stay
	// well below the 8,000 values that Lua can unpack.
	maxBatchClaims = 512

	maxQueue = 16384

	// callTime is what a call takes apart from its requests and the network. More
	// calls at once than fit in a round trip would only queue up in the server.
	callTime = 50 * time.Microsecond

	// A call is overdue this long after its round trip, and nobody waits for it any more.
	overdue = 2 * time.Millisecond

	// Up to this many callers are quicker in one call than in two that overlap.
	smallCrowd = 16
)

// batcher queues the requests for one server, and sends them in batches.
// Requests that arrive while calls are in flight go out together.
type batcher struct {
	maxCalls int
	timeout  time.Duration // of one call

	// connection returns an idle connection. If it has none it returns nil, and
	// sees to it that dispatch is called when there is one.
	connection func() *connection

	// send runs a batch. It finishes each request or requeues it, now or later.
	// It returns how long the server took to answer, or 0 if it did not.
	send func(*connection, []*request) time.Duration

	mu       sync.Mutex
	queue    []*request
	calls    int // in flight
	inFlight int // requests in those calls
	demand   int // the most requests lately under way at once
	closed   bool
	deadlines

	roundTrip time.Duration // about the quickest of late
	gap       time.Duration // the least time between calls; see setGap
	lastCall  instant
	waitTimer alarm

	// Workers outlive their calls, because growing a new goroutine's stack is a tenth of a call's work.
	workers int
	batches chan batch
}

// batch is the requests of one call.
type batch struct {
	conn     *connection
	requests []*request
}

// submit runs a request, and returns by its deadline.
func (b *batcher) submit(r *request) error {
	b.mu.Lock()
	// Adjustments skip the bound. Admitted requests bound them, and a lost one is a lost count.
	if full := len(b.queue) >= maxQueue && r.op != opAdjust; full || b.closed {
		b.mu.Unlock()
		if full {
			return errQueueFull
		}
		return errServerGone
	}
	b.queue = append(b.queue, r)
	b.watch(r)

	// A lone request is sent by its own goroutine, which saves two switches.
	// That is only for one whose deadline is as late as the call's.
	next := b.nextBatch()
	if len(next.requests) == 1 && next.requests[0] == r && r.deadline-r.start >= b.timeout {
		b.mu.Unlock()
		took := b.send(next.conn, next.requests)
		b.mu.Lock()
		next = b.endCall(next, took)
	}
	b.handOver(next)
	b.mu.Unlock()
	return r.wait()
}

// nextBatch takes a batch from the queue. It is empty if it is better to wait.
func (b *batcher) nextBatch() (next batch) {
	waiting := len(b.queue)
	b.demand = max(b.demand, waiting+b.inFlight)
	if waiting == 0 || b.calls >= b.maxCalls || b.calls > 0 && b.shouldWait(waiting) {
		return next
	}
	if next.conn = b.connection(); next.conn == nil {
		return next
	}
	size := 0
	for claims := 0; size < waiting && claims < maxBatchClaims; size++ {
		claims += len(b.queue[size].claims)
	}
	next.requests = slices.Clone(b.queue[:size])
	b.queue = slices.Delete(b.queue, 0, size)
	b.calls++
	b.inFlight += size
	b.lastCall = monotonic()
	return next
}

// shouldWait reports whether a batch should grow while other calls are in flight.
// The callers are shared out over as many calls as fit in a round trip, so they
// wait for a small part of it. Two always fit: Redis works on one while Go handles the other.
func (b *batcher) shouldWait(waiting int) bool {
	if waiting >= maxBatchClaims {
		return false
	}
	until := b.lastCall + b.gap
	if b.gap == 0 {
		calls := min(max(int(b.roundTrip/callTime), 2), b.maxCalls)
		if b.calls < calls && waiting >= b.demand/calls {
			return false
		}
		until += b.roundTrip + overdue
	}
	if b.waitTimer.at != 0 && b.waitTimer.at <= until {
		return true // it rings in time, which saves reading the clock
	}
	if monotonic() >= until {
		return false
	}
	b.waitTimer.set(until, b.waitEnded)
	return true
}

// setGap spaces calls out, for a server so distant that a request has no time
// to wait for another call's reply. That way a connection is always about to be free.
func (b *batcher) setGap(gap time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.gap = gap
}

func (b *batcher) waitEnded() {
	b.mu.Lock()
	b.waitTimer.stop()
	b.mu.Unlock()
	b.dispatch()
}

// dispatch starts the calls that can start.
func (b *batcher) dispatch() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for next := b.nextBatch(); next.conn != nil; next = b.nextBatch() {
		b.handOver(next)
	}
}

// handOver gives a batch to a worker, unless it is empty.
func (b *batcher) handOver(next batch) {
	if next.conn == nil {
		return
	}
	if b.batches == nil {
		b.batches = make(chan batch, b.maxCalls)
	}
	if b.workers < b.calls {
		b.workers++
		go b.work(b.batches)
	}
	b.batches <- next
}

// dismissWorkers lets them end once they have nothing to send.
func (b *batcher) dismissWorkers() {
	if b.batches != nil {
		close(b.batches)
	}
	b.batches, b.workers = nil, 0
}

func (b *batcher) work(batches <-chan batch) {
	for next := range batches {
		for next.conn != nil {
			took := b.send(next.conn, next.requests)
			if len(next.requests) <= smallCrowd {
				runtime.Gosched() // callers that come straight back then join the next batch
			}
			b.mu.Lock()
			next = b.endCall(next, took)
			b.mu.Unlock()
		}
	}
}

// endCall returns the next batch.
func (b *batcher) endCall(ended batch, took time.Duration) batch {
	switch {
	case took == 0:
	case took < b.roundTrip || b.roundTrip == 0:
		b.roundTrip = took
	case b.inFlight == 1: // other calls are also slow from load, which says nothing of the distance
		b.roundTrip = min(took, b.roundTrip+b.roundTrip/16)
	}
	b.calls--
	b.inFlight -= len(ended.requests)
	b.demand -= (b.demand + 15) / 16
	return b.nextBatch()
}

// requeue puts requests that have not run back at the head of the queue.
func (b *batcher) requeue(requests []*request) {
	b.mu.Lock()
	if b.closed {
		finishAll(requests, errServerGone)
	} else {
		b.queue = slices.Insert(b.queue, 0, stillWanted(requests, monotonic())...)
	}
	b.mu.Unlock()
	b.dispatch()
}

// failQueued finishes the requests that have not been sent.
func (b *batcher) failQueued(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	finishAll(b.queue, err)
	b.queue = nil
}

// close turns all further requests away.
func (b *batcher) close() {
	b.mu.Lock()
	b.closed = true
	b.mu.Unlock()
	b.failQueued(errServerGone)
	b.expire() // a pending alarm would keep a closed store in memory
}

// swamped reports whether more requests are under way than one call can carry.
func (b *batcher) swamped() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.demand > maxBatchClaims
}
