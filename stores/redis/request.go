package redis

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// claim is an engine.Claim with a digest for its key.
type claim struct {
	policy             *engine.Policy
	digest             digest
	limit, burst, cost int64
	reserve, dryRun    bool
}

// request is one atomic step. It owns its memory, because its caller may stop
// waiting while a call still uses it.
type request struct {
	op     operation
	claims []claim

	stamp, refund, charge, settled int64 // of an adjustment

	ctx      context.Context
	deadline instant

	readings []engine.Reading
	err      error

	ticket    uint64        // counts the uses of this memory
	open      atomic.Uint64 // the ticket, until the request is finished or abandoned
	done      chan bool     // whether it was finished
	abandoned bool

	// taken is set by a call that is about to carry the request, or by a caller
	// who withdraws it. Whoever is second knows what the other has done.
	taken atomic.Bool
}

var requests = sync.Pool{New: func() any { return &request{done: make(chan bool, 1)} }}

func newRequest(ctx context.Context, op operation, deadline instant) *request {
	r := requests.Get().(*request)
	r.op, r.ctx, r.deadline, r.claims = op, ctx, deadline, r.claims[:0]
	r.ticket++
	r.taken.Store(false)
	r.open.Store(r.ticket)
	return r
}

func (r *request) add(c *engine.Claim) {
	r.claims = append(r.claims, claim{
		policy: c.Policy, digest: digestOf(c.Key),
		limit: c.Limit, burst: c.Burst, cost: c.Cost, reserve: c.Reserve, dryRun: c.DryRun,
	})
	r.readings = slices.Grow(r.readings[:0], len(r.claims))[:len(r.claims)]
}

func (r *request) check() error {
	for i := range r.claims {
		if traits := r.claims[i].policy.Traits(); traits.Lua == "" {
			return fmt.Errorf("algorithm %s has no Lua twin, and runs in memory only", traits.Name)
		}
	}
	return nil
}

// finish hands the readings and an error to the caller, if it still waits.
func (r *request) finish(err error) {
	r.err = err
	if r.open.CompareAndSwap(r.ticket, 0) {
		r.done <- true
	}
}

// abandon ends the wait of a ticket's caller, if it has not ended.
func (r *request) abandon(ticket uint64) {
	if r.open.CompareAndSwap(ticket, 0) {
		r.done <- false
	}
}

func (r *request) wait() error {
	if r.abandoned = !<-r.done; r.abandoned {
		return errTimeout
	}
	return r.err
}

// withdraw reports whether the request surely has not run, and never will.
func (r *request) withdraw() bool { return !r.taken.Swap(true) }

func (r *request) release() {
	if !r.abandoned {
		r.ctx = nil
		requests.Put(r)
	}
}

// stillWanted takes the requests whose callers will still wait at an instant,
// and finishes the others.
func stillWanted(batch []*request, at instant) []*request {
	return slices.DeleteFunc(batch, func(r *request) bool {
		err := r.ctx.Err()
		if err == nil && (at >= r.deadline || r.taken.Swap(true)) {
			err = errTimeout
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
