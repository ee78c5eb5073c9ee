package engine

import (
	"container/list"
	"sync"
	"sync/atomic"
)

// MaxWaiting is the most requests that wait in one [Queues], under all keys together.
const MaxWaiting = 20_000

// Queues holds the requests that wait for their turn, in a queue for each policy
// and key. Give one to [Limiter.Queues], and the same to all limiters of one
// store. The zero value is ready for use.
type Queues struct {
	// Clock times the waits. It defaults to [SystemClock].
	Clock Clock

	waiting atomic.Int64 // changed under mu

	mu       sync.Mutex
	queues   map[queueID]*queue
	arrivals uint64
	closed   bool
	latest   map[Fingerprint]*Policy // from Update
	updates  uint64
}

type queueID struct {
	policy Fingerprint
	key    string
}

func queueOf(c *Claim) queueID { return queueID{c.Policy.fingerprint, c.Key} }

// queue is the waiters of one key, in the order of their arrival. Only those
// whose turn it is ask the store: the first, or as many as it had room for.
type queue struct {
	id      queueID
	waiters list.List
	turns   int   // waiters whose turn it is
	room    int64 // the fewest units that the store has had left during those turns, or -1

	units  int64 // that the waiters need
	asking int64 // those of them that the store may be granting right now

	forecast forecast // the latest
}

// waiter is a request's place in a queue: for the claim that holds it up, or
// one that it only keeps, and that is never woken. The lock of its Queues guards it.
type waiter struct {
	arrival uint64 // 0 until it first has to wait
	updates uint64 // that it has followed
	wake    chan struct{}
	unpark  func() // nil without a Scheduler

	queue   *queue
	place   *list.Element
	units   int64
	hasTurn bool
	asking  bool
}

func (w *waiter) signal() {
	select {
	case w.wake <- struct{}{}:
		if w.unpark != nil {
			w.unpark()
		}
	default:
	}
}

func (w *waiter) setTurn(has bool) {
	if w.hasTurn == has {
		return
	}
	if w.hasTurn = has; has {
		w.queue.turns++
		w.signal()
	} else {
		w.queue.turns--
	}
}

func (w *waiter) setAsking(asking bool) {
	if w.asking == asking || w.queue == nil {
		return
	}
	if w.asking = asking; asking {
		w.queue.asking += w.units
	} else {
		w.queue.asking -= w.units
	}
}

func (q *queue) first() *waiter { return q.waiters.Front().Value.(*waiter) }

// giveTurns calls the next waiters, once the last ones are done. Calling several
// lets a queue move faster than one request for each round trip.
func (q *queue) giveTurns() {
	if q.turns > 0 {
		return
	}
	for place, room := q.waiters.Front(), q.room; place != nil; place = place.Next() {
		w := place.Value.(*waiter)
		if room -= w.units; room < 0 && q.turns > 0 {
			break
		}
		w.setTurn(true)
	}
	q.room = -1
}

func (g *Queues) clock() Clock {
	if g.Clock == nil {
		return SystemClock{}
	}
	return g.Clock
}

// Waiting returns how many requests wait.
func (g *Queues) Waiting() int { return int(g.waiting.Load()) }

// Close refuses the requests that wait, and lets no more wait. Those refusals
// start no ban. Call it when a program begins to stop.
func (g *Queues) Close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	for _, q := range g.queues {
		for place := q.waiters.Front(); place != nil; place = place.Next() {
			place.Value.(*waiter).signal()
		}
	}
}

// Update tells of new policies with the IDs of old ones. The requests that wait
// go by their limits and bursts from now on, unless they have a quota of their own.
func (g *Queues) Update(policies ...*Policy) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.latest, g.updates = map[Fingerprint]*Policy{}, g.updates+1
	for _, p := range policies {
		g.latest[p.fingerprint] = p
	}
	for _, q := range g.queues {
		q.first().signal()
	}
}

// follow applies an Update that has come since a waiter joined. It needs the lock.
func (g *Queues) follow(w *waiter, claims []Claim) {
	for i := 0; w.updates != g.updates && i < len(claims); i++ {
		c := &claims[i]
		if p := g.latest[c.Policy.fingerprint]; p != nil && c.Limit == c.Policy.config.Limit && c.Burst == c.Policy.capacity {
			updated := *c.Policy // all else stays, so that the request keeps its time to wait
			updated.config.Limit, updated.config.Burst, updated.capacity = p.config.Limit, p.config.Burst, p.capacity
			c.Policy, c.Limit, c.Burst = &updated, p.config.Limit, p.capacity
		}
	}
	w.updates = g.updates
}

// freed wakes the first waiter for a key, some of whose units have come back.
func (g *Queues) freed(c *Claim) {
	if g == nil || g.waiting.Load() == 0 {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if q := g.queues[queueOf(c)]; q != nil {
		q.first().signal()
	}
}

// blocker returns the position of a claim for which an earlier request waits, or -1.
// The waiter's own queue does not count. It needs the lock.
func (g *Queues) blocker(w *waiter, claims []Claim) int {
	for i := range claims {
		if c := &claims[i]; c.waits() {
			if q := g.queues[queueOf(c)]; q != nil && q != w.queue && (w.arrival == 0 || q.first().arrival < w.arrival) {
				return i
			}
		}
	}
	return -1
}

// join puts a waiter in a claim's queue, and reports whether there was room. It needs the lock.
func (g *Queues) join(w *waiter, c *Claim) bool {
	id := queueOf(c)
	q := g.queues[id]
	if g.closed || g.waiting.Load() >= MaxWaiting || q != nil && q.waiters.Len() >= c.Policy.config.Queue {
		return false
	}
	if q == nil {
		if q = (&queue{id: id}); g.queues == nil {
			g.queues = map[queueID]*queue{}
		}
		g.queues[id] = q
	}
	if w.arrival == 0 {
		g.arrivals++
		w.arrival, w.updates = g.arrivals, g.updates
	}
	w.queue, w.units = q, c.Need()

	// One that comes from another queue goes before those that arrived after it.
	before := q.waiters.Back()
	for ; before != nil && before.Value.(*waiter).arrival > w.arrival; before = before.Prev() {
		before.Value.(*waiter).setTurn(false)
	}
	if before == nil {
		w.place = q.waiters.PushFront(w)
	} else {
		w.place = q.waiters.InsertAfter(w, before)
	}
	q.units += w.units
	g.waiting.Add(1)
	q.giveTurns()
	return true
}

// leave takes a waiter out of its queue, if it is in one. It needs the lock.
func (g *Queues) leave(w *waiter) {
	q := w.queue
	if q == nil {
		return
	}
	w.setTurn(false)
	w.setAsking(false)
	q.waiters.Remove(w.place)
	q.units, w.queue = q.units-w.units, nil
	g.waiting.Add(-1)
	if q.waiters.Len() == 0 {
		delete(g.queues, q.id)
	} else {
		q.giveTurns()
	}
}

// unitsAhead returns no more than the units that must still be granted before a
// waiter's own. It counts from the nearer end of the queue.
func (g *Queues) unitsAhead(w *waiter) int64 {
	g.mu.Lock()
	defer g.mu.Unlock()
	var ahead, behind int64
	for before, after := w.place.Prev(), w.place.Next(); before != nil; before, after = before.Prev(), after.Next() {
		if after == nil {
			ahead = w.queue.units - w.units - behind
			break
		}
		ahead, behind = ahead+before.Value.(*waiter).units, behind+after.Value.(*waiter).units
	}
	return max(0, ahead-w.queue.asking)
}
