package storetest

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// inParallel makes each caller take its claims several times, and returns the admissions.
func (b *bench) inParallel(callers, times int, claimsOf func(caller int) []engine.Claim) (admitted [][]engine.Decision) {
	var (
		group sync.WaitGroup
		mu    sync.Mutex
	)
	for caller := range callers {
		group.Go(func() {
			for range times {
				claims := claimsOf(caller)
				decisions := make([]engine.Decision, len(claims))
				outcome, err := b.limiter.Take(b.Context(), claims, decisions)
				if err != nil {
					b.Error(err)
					return
				}
				if outcome == engine.Admitted {
					mu.Lock()
					admitted = append(admitted, decisions)
					mu.Unlock()
				}
			}
		})
	}
	group.Wait()
	return admitted
}

func testParallel(t *testing.T, open Open) {
	for _, load := range []struct{ callers, limit int }{{500, 50}, {10_000, 3333}} {
		each(t, open, fmt.Sprint(load.callers, " at once"), all, func(b *bench) {
			p := b.policy(engine.PolicyConfig{Limit: int64(load.limit), Window: time.Hour})
			admitted := b.inParallel(load.callers, 1, func(int) []engine.Claim { return []engine.Claim{p.Claim("key", 1)} })
			want(b, "admitted", len(admitted), load.limit)
			remaining := map[int64]bool{}
			for _, decisions := range admitted {
				remaining[decisions[0].Remaining] = true
			}
			want(b, "distinct values of Remaining", len(remaining), load.limit)
		})
	}

	each(t, open, "weighted, with two limits", all, func(b *bench) {
		wide := b.policy(engine.PolicyConfig{Name: "wide", Limit: 1000, Window: time.Hour})
		narrow := b.policy(engine.PolicyConfig{Name: "narrow", Limit: 500, Window: time.Hour})
		admitted := b.inParallel(100, 10, func(int) []engine.Claim { return []engine.Claim{wide.Claim("key", 2), narrow.Claim("key", 3)} })
		want(b, "admitted", len(admitted), 166)
		want(b, "charged to the wide limit", b.inspect(wide.Claim("key", 0)).Used, 332)
	})

	each(t, open, "keys of their own and one in common", all, func(b *bench) {
		own := b.policy(engine.PolicyConfig{Name: "own", Limit: 5, Window: time.Hour})
		common := b.policy(engine.PolicyConfig{Name: "common", Limit: 1000, Window: time.Hour})
		var turn atomic.Int64
		admitted := b.inParallel(50, 10, func(caller int) []engine.Claim {
			claims := []engine.Claim{own.Claim(fmt.Sprint(caller), 1), common.Claim("all", 1)}
			if turn.Add(1)%2 == 0 {
				claims[0], claims[1] = claims[1], claims[0]
			}
			return claims
		})
		want(b, "admitted", len(admitted), 250)
		want(b, "charged in common", b.inspect(common.Claim("all", 0)).Used, 250)
	})
}
