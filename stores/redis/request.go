package redis

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// claim is an engine.Claim with the digest of its key.
type claim struct {
	engine.Claim
	digest digest
}

// held reports whether the claim's charge lasts until a hold gives it back.
func (c *claim) held() bool { return c.Cost > 0 && (c.Reserve || c.Policy.Leases()) }

// reading is an engine.Reading, with what it takes to repeat a refusal exactly.
type reading struct {
	engine.Reading
	steady int64 // until a claim that lacks room for several units has one more; otherwise 0
}

// request is one atomic step. It owns its memory, because its caller may stop
// waiting while a call still uses it.
type request struct {
	op     operation
	claims []claim

	stamp, refund, charge, settled int64 // of an adjustment

	ctx             context.Context
	start, deadline instant

	// What earlier tries have shown.
	needsSource bool        // the server lacked the script
	migrating   atomic.Bool // its slot is on the move
	redirected  atomic.Bool // to another shard

	readings []reading
	err      error

	ticket    uint64        // counts the uses of this memory
	open      atomic.Uint64 // the ticket, until the request is finished or abandoned
	done      chan error    // nil if it was finished, or else why it was abandoned
	late      chan struct{} // it was finished after it had been abandoned
	abandoned bool
}

var requests = sync.Pool{New: func() any { return &request{done: make(chan error, 1), late: make(chan struct{}, 1)} }}

func newRequest(ctx context.Context, op operation, timeout time.Duration) *request {
	r := requests.Get().(*request)
	r.op, r.ctx, r.claims, r.needsSource = op, ctx, r.claims[:0], false
	r.start = monotonic()
	r.deadline = r.start + timeout
	if r.migrating.Load() {
		r.migrating.Store(false)
	}
	if r.redirected.Load() {
		r.redirected.Store(false)
	}
	r.reopen()
	return r
}

// reopen lets a request that has been finished be submitted again.
func (r *request) reopen() {
	r.ticket++
	r.open.Store(r.ticket)
}

func (r *request) add(c *engine.Claim) {
	r.claims = append(r.claims, claim{*c, digestOf(c.Key)})
	r.readings = slices.Grow(r.readings[:0], len(r.claims))[:len(r.claims)]
}

func (r *request) check() error {
	for i := range r.claims {
		if traits := r.claims[i].Policy.Traits(); traits.Lua == "" {
			return fmt.Errorf("algorithm %s has no Lua twin, and runs in memory only", traits.Name)
		}
	}
	return nil
}

// needsReceipt reports whether it matters afterwards if the request has run.
func (r *request) needsReceipt() bool {
	for i := range r.claims {
		if r.op == opAdjust || r.op == opTake && r.claims[i].held() {
			return !r.migrating.Load() // a further key is one more that can be on the other shard
		}
	}
	return false
}

// admitsFreeReservation reports whether the readings admit a claim that will
// need a write only when it is settled.
func (r *request) admitsFreeReservation() (free bool) {
	for i := range r.claims {
		c, reading := &r.claims[i], &r.readings[i]
		if reading.Stamp != 0 || !c.DryRun && (reading.Wait > 0 || reading.BannedFor > 0) {
			return false
		}
		free = free || c.Reserve
	}
	return free && r.op == opTake
}

// finish hands the readings and an error to the caller, and reports whether it
// still waited. If it did, the request is the caller's again.
func (r *request) finish(err error) bool {
	r.err = err
	if r.open.CompareAndSwap(r.ticket, 0) {
		r.done <- nil
		return true
	}
	r.late <- struct{}{}
	return false
}

// abandon ends the wait of a ticket's caller, if it has not ended. The request
// is still to be finished.
func (r *request) abandon(ticket uint64, cause error) {
	if r.open.CompareAndSwap(ticket, 0) {
		r.done <- cause
	}
}

func (r *request) wait() error {
	if cause := <-r.done; cause != nil {
		r.abandoned = true
		return cause
	}
	return r.err
}

func (r *request) release() {
	if !r.abandoned {
		r.ctx = nil
		requests.Put(r)
	}
}

// stillWanted returns the requests whose callers will still wait at an instant,
// and finishes the others.
func stillWanted(batch []*request, at instant) []*request {
	return slices.DeleteFunc(batch, func(r *request) bool {
		err := r.ctx.Err()
		if err == nil && (at >= r.deadline || r.open.Load() == 0) {
			err = errNotSent
		}
		if err != nil {
			r.finish(err)
		}
		return err != nil
	})
}

func finishAll(batch []*request, err error) {
	for _, r := range batch {
		r.finish(err)
	}
}
