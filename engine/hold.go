package engine

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

const (
	// renewEvery leaves time for one renewal to fail within leaseWindow.
	renewEvery = 5 * time.Second

	// A settlement that was not applied is sent again this often, for five minutes.
	resendPause = 250 * time.Millisecond
	resendTries = int(5 * time.Minute / resendPause)
)

// Hold is an admitted claim whose cost is still open: a reservation, or slots,
// which it keeps alive. Every Hold must be settled.
type Hold struct {
	store  Store
	claim  Claim
	holds  *Holds
	queues *Queues
	onBan  BanObserver
	local  bool

	mu                 sync.Mutex
	stamp              int64
	renewal            Timer
	final              int64
	banStarted         int32
	settled, estimated bool

	// inDoubt is set while a renewal may or may not have replaced the stamp.
	// The settlement must wait for that.
	inDoubt bool
}

// Hold takes charge of a claim that [Limiter.Take] admitted.
// If the store gave no answer for it, the Hold does nothing.
func (l *Limiter) Hold(claim Claim, decision Decision) *Hold {
	h := &Hold{store: l.Store, claim: claim, holds: l.Holds, queues: l.Queues, onBan: l.OnBan, local: decision.Local, stamp: decision.Stamp}
	if decision.Local {
		h.store = l.Local
	}
	if h.settled = !decision.Answered || !decision.Allowed; h.settled {
		return h
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.holds.add(h)
	if claim.Policy.traits.Leases && decision.Stamp != 0 {
		h.renewal = h.holds.clock().AfterFunc(renewEvery, h.renew)
	}
	return h
}

func (h *Hold) renew() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.settled {
		return
	}
	cost := h.claim.Cost
	stamp, err := h.adjust(context.Background(), Adjustment{Claim: h.claim, Stamp: h.stamp, Refund: cost, Charge: cost})
	if pending, ok := errors.AsType[*PendingError](err); ok {
		h.inDoubt = true
		h.mu.Unlock()
		stamp, err = pending.Wait()
		h.mu.Lock()
		h.inDoubt = false
	}
	// After any other error the slots may have moved. Dropping the stamp leaves
	// them to lapse, where a second refund would free another request's.
	if !errors.Is(err, ErrUnavailable) {
		h.stamp = stamp
	}
	if h.settled {
		_ = h.send(context.Background()) // Settle has returned, so nobody is left to tell
	} else {
		h.renewal = h.holds.clock().AfterFunc(renewEvery, h.renew)
	}
}

// Settle replaces the claim's cost with the final one; 0 releases slots. An
// excess can overdraw the key. Only the first call counts, and it goes ahead
// even if ctx has ended. After [ErrUnavailable] or a [*PendingError] it goes on
// in the background, for five minutes. After any other error the reservation
// may stand, and slots lapse within 30 seconds.
func (h *Hold) Settle(ctx context.Context, final int64) error {
	return h.settle(ctx, final, false)
}

// SettleEstimate is [Hold.Settle] for work that was cut short before its cost
// was known. The estimate counts against the limit, but not towards a ban.
func (h *Hold) SettleEstimate(ctx context.Context, estimate int64) error {
	return h.settle(ctx, estimate, true)
}

func (h *Hold) settle(ctx context.Context, final int64, estimated bool) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.settled {
		return nil
	}
	h.settled, h.estimated, h.final = true, estimated, min(max(final, 0), MaxUnits)
	if h.renewal != nil {
		h.renewal.Stop()
	}
	if h.inDoubt {
		return nil
	}
	return h.send(context.WithoutCancel(ctx))
}

func (h *Hold) send(ctx context.Context) (err error) {
	a := h.claim.Settlement(h.stamp, h.final, h.estimated)
	a.BanStarted = &h.banStarted
	if a.Refund != 0 || a.Charge != 0 || a.Settled != 0 {
		_, err = h.adjust(ctx, a)
	}
	if err == nil {
		h.finish()
	} else {
		h.followUp(new(a), err, resendTries)
	}
	return err
}

// followUp sends an adjustment again for as long as it surely has not been applied.
func (h *Hold) followUp(a *Adjustment, err error, tries int) {
	if pending, ok := errors.AsType[*PendingError](err); ok {
		go func() {
			_, err := pending.Wait()
			h.followUp(a, err, tries)
		}()
	} else if tries > 0 && errors.Is(err, ErrUnavailable) {
		h.holds.clock().AfterFunc(resendPause, func() {
			_, err := h.adjust(context.Background(), *a)
			h.followUp(a, err, tries-1)
		})
	} else {
		h.finish()
	}
}

// finish ends a hold whose settlement has arrived, or has been given up.
func (h *Hold) finish() {
	tellOfBan(h.onBan, &h.claim, h.banStarted, h.local)
	h.holds.remove(h)
}

// adjust turns a plug-in's panic into an error. On a timer's goroutine it would end the process.
func (h *Hold) adjust(ctx context.Context, a Adjustment) (stamp int64, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("policy %s: the algorithm or the store failed: %v", a.Claim.Policy.config.Name, cause)
		}
	}()
	if stamp, err = h.store.Adjust(ctx, a); err == nil && a.Refund > a.Charge {
		h.queues.freed(&h.claim)
	}
	return stamp, err
}
