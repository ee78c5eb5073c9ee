package engine

import (
	"context"
	"errors"
	"sync"
	"time"
)

const (
	// renewEvery leaves time for one renewal to fail within leaseWindow.
	renewEvery = 5 * time.Second

	// A settlement that could not be sent is tried for as long as a slot can last.
	settlePause = 500 * time.Millisecond
	settleTries = int(2 * leaseWindow / settlePause)
)

// Hold is an admitted claim whose cost is still open: a reservation, or slots,
// which it keeps alive. Every Hold must be settled.
type Hold struct {
	store Store
	claim Claim

	mu      sync.Mutex
	stamp   int64
	renewal *time.Timer
	settled bool
}

// Hold takes charge of a claim that [Limiter.Take] admitted.
// If the store gave no answer for it, the Hold does nothing.
func (l *Limiter) Hold(claim Claim, decision Decision) *Hold {
	h := &Hold{store: l.Store, claim: claim, stamp: decision.Stamp, settled: !decision.Answered || !decision.Allowed}
	if decision.Local {
		h.store = l.Local
	}
	if claim.Policy.traits.Leases && decision.Stamp != 0 {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.renewal = time.AfterFunc(renewEvery, h.renew)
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
	stamp, err := h.store.Adjust(context.Background(), Adjustment{Claim: h.claim, Stamp: h.stamp, Refund: cost, Charge: cost})
	// After any other error the slots may have moved. Dropping the stamp leaves
	// them to lapse, where a second refund would free another request's.
	if !errors.Is(err, ErrUnavailable) {
		h.stamp = stamp
	}
	h.renewal.Reset(renewEvery)
}

// Settle replaces the claim's cost with the final one; 0 releases slots. An
// excess can overdraw the key. Only the first call counts, and it goes ahead
// even if ctx has ended. After [ErrUnavailable] it tries again in the
// background. After any other error the reservation may stand, and slots lapse
// within 30 seconds.
func (h *Hold) Settle(ctx context.Context, final int64) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.settled {
		return nil
	}
	h.settled = true
	if h.renewal != nil {
		h.renewal.Stop()
	}
	final = min(max(final, 0), MaxUnits)
	a := Adjustment{Claim: h.claim, Stamp: h.stamp, Refund: max(0, h.claim.Cost-final), Charge: max(0, final-h.claim.Cost)}
	if h.claim.Policy.ban > 0 {
		a.Settled = final
	}
	if a.Refund == 0 && a.Charge == 0 && a.Settled == 0 {
		return nil
	}
	return h.send(context.WithoutCancel(ctx), a, settleTries)
}

func (h *Hold) send(ctx context.Context, a Adjustment, tries int) error {
	_, err := h.store.Adjust(ctx, a)
	if tries > 0 && errors.Is(err, ErrUnavailable) {
		time.AfterFunc(settlePause, func() { _ = h.send(context.Background(), a, tries-1) }) // Settle has told of the failure
	}
	return err
}
