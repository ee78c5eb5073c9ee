package storetest

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// testProperties walks seeded traces, and checks what each decision promises.
func testProperties(t *testing.T, open Open) {
	each(t, open, "decisions keep their word", windowed, func(b *bench) {
		random := rand.New(rand.NewPCG(1, 2))
		for _, config := range []engine.PolicyConfig{
			{Limit: 1, Window: ms}, {Limit: 7, Window: 3 * sec}, {Limit: 1000, Window: 7 * ms},
			{Limit: 999_999_999_989, Window: 11 * day},
		} {
			p := b.policy(config)
			for range 60 {
				b.Advance(time.Duration(random.Int64N(config.Window.Microseconds()/4)) * us)
				checkPromises(b, p.Claim("key", 1+random.Int64N(config.Limit/2+1)), random.IntN(8) == 0)
			}
		}
	})
}

func checkPromises(b *bench, claim engine.Claim, thenIdle bool) {
	before := b.inspect(claim)
	d := b.take(claim)
	want(b, "Inspect's verdict", before.Allowed, d.Allowed)
	if !d.Allowed {
		want(b, "a refusal", d, before)
		want(b, "the state after a refusal", b.inspect(claim), before)
		b.Advance(d.RetryAfter - us)
		b.refuses(claim)
		b.Advance(us)
		d = b.admits(claim)
	}
	if thenIdle {
		b.Advance(d.ResetAfter - us)
		want(b, "in use just before the reset", b.inspect(claim).Used > 0, true)
		b.Advance(us)
		want(b, "the key after its reset", b.inspect(claim), b.inspect(claim.Policy.Claim("unseen", claim.Cost)))
	}
}
