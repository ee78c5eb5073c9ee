package request

import (
	"hash/maphash"
	"net/http"
	"sync/atomic"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// largeBody is the size from which reading a body takes longer than asking the backend.
const largeBody = 64 << 10

// refusedKeys remembers keys that were refused lately, and forgets one when another
// takes its place. It only saves asking the backend about all the others.
type refusedKeys [4096]atomic.Uint64

var refusedSeed = maphash.MakeSeed()

func (k *refusedKeys) slot(claim *engine.Claim) (slot *atomic.Uint64, id uint64) {
	id = maphash.String(refusedSeed, claim.Key) ^ claim.Policy.Fingerprint().Low
	return &k[id%uint64(len(k))], id
}

// note remembers whether a claim was refused.
func (k *refusedKeys) note(claim *engine.Claim, refused bool) {
	if slot, id := k.slot(claim); refused {
		slot.Store(id)
	} else {
		slot.CompareAndSwap(id, 0)
	}
}

func (k *refusedKeys) has(claim *engine.Claim) bool {
	slot, id := k.slot(claim)
	return slot.Load() == id
}

// refusesUnread reports whether a rule refuses the request whatever its body
// holds. That rule is then its only charge. Nothing is charged otherwise.
func (e *evaluation) refusesUnread(r *http.Request) bool {
	if r.ContentLength == 0 || e.body.body != nil || e.handler.Witness != nil {
		return false
	}
	refused, isLarge := &e.handler.Bodies.refused, r.ContentLength < 0 || r.ContentLength > largeBody
	for _, rule := range e.handler.Rules {
		claims := rule.ClaimsWithoutBody(r, e.state.replacer)
		if e.state.token.TakeConflict() != nil {
			continue
		}
		if e.refusesKeys(rule, claims) {
			return true
		}
		for _, claim := range claims {
			if earlier, skip := e.state.ledger.find(&claim, e.handler.Backend.OnFailure); earlier != nil || skip || claim.DryRun || !isLarge && !refused.has(&claim) {
				continue
			}
			var d [1]engine.Decision
			if e.handler.Backend.Inspect(r.Context(), []engine.Claim{claim}, d[:]) != nil {
				return false
			}
			// A refusal that starts a ban or a wait must be a real claim.
			if d[0].BannedFor > 0 || !d[0].Allowed && !rule.Waits() && (claim.Ban() == 0 || !claim.StartsBan()) {
				e.refuseAtOnce(rule, claim, d[0])
				return true
			}
			refused.note(&claim, !d[0].Allowed)
		}
	}
	return false
}
