package redis

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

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
	deadline time.Time

	// finish hands readings and err back to the caller.
	readings []engine.Reading
	err      error
	done     chan struct{}

	timer     *time.Timer
	abandoned bool
}

var requests = sync.Pool{New: func() any { return &request{done: make(chan struct{}, 1)} }}

func newRequest(ctx context.Context, op operation, deadline time.Time) *request {
	r := requests.Get().(*request)
	r.op, r.ctx, r.deadline, r.claims = op, ctx, deadline, r.claims[:0]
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

func (r *request) finish(err error) {
	r.err = err
	r.done <- struct{}{}
}

// wait reports whether the request finished by its deadline.
func (r *request) wait() bool {
	select {
	case <-r.done:
		return true
	default:
	}
	if r.timer == nil {
		r.timer = time.NewTimer(time.Until(r.deadline))
	} else {
		r.timer.Reset(time.Until(r.deadline))
	}
	select {
	case <-r.done:
		r.timer.Stop()
		return true
	case <-r.timer.C:
	}
	select {
	case <-r.done:
		return true
	default:
		r.abandoned = true
		return false
	}
}

func (r *request) release() {
	if !r.abandoned {
		r.ctx = nil
		requests.Put(r)
	}
}

// stillWanted finishes the requests whose callers have given up, and returns the others.
func stillWanted(batch []*request) []*request {
	now := time.Now()
	return slices.DeleteFunc(batch, func(r *request) bool {
		err := r.ctx.Err()
		if err == nil && !now.Before(r.deadline) {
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
