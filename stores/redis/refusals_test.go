package redis

import (
	"strconv"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/storetest"
)

func TestRefusalsHoldUntilTheirWaitEnds(t *testing.T) {
	for _, algorithm := range algorithms {
		var clock storetest.Clock
		server := redistest.Start(t)
		store := open(t, Options{Addresses: []string{server.Addr}, Clock: clock.Now, Timeout: patient})
		local := memory.New(memory.Options{Clock: clock.Now})
		limiter, p := engine.Limiter{Store: store, OnFailure: engine.FailLocal, Local: local}, policy(t, algorithm, 2)
		store.must(t, p.Claim("key", 2))
		want := store.must(t, p.Claim("key", 1))
		server.Kill()
		take := func(claims ...engine.Claim) engine.Decision {
			decisions := make([]engine.Decision, len(claims))
			_, _ = limiter.Take(t.Context(), claims, decisions) // the error is the outage
			return decisions[0]
		}

		want.Local = true
		testenv.Equal(t, "the refusal", take(p.Claim("key", 1)), want)
		testenv.Equal(t, "left under another rule", take(p.Claim("other", 1), p.Claim("key", 1)).Remaining, 2)
		testenv.Equal(t, "a free request passes", take(p.Claim("key", 0)).Allowed, true)
		upgraded := p.Claim("key", 1)
		upgraded.SetQuota(3, 3)
		_, refused := store.Recall(upgraded)
		testenv.Equal(t, "refused under a larger plan", refused, false)

		clock.Advance(want.RetryAfter - time.Microsecond)
		testenv.Equal(t, "admitted just before the wait's end", take(p.Claim("key", 1)).Allowed, false)
		clock.Advance(time.Microsecond)
		testenv.Equal(t, "admitted at its end", take(p.Claim("key", 1)).Allowed, true)
		store.refusals.prune()
		testenv.Equal(t, "refusals kept", store.refusals.count.Load(), 0)
		testenv.Check(t, local.Close())
	}
}

func TestLiftedRefusalsAreForgotten(t *testing.T) {
	options := Options{Addresses: []string{redistest.Start(t).Addr}, Timeout: patient}
	store, other := open(t, options), open(t, options)
	banning, err := engine.NewPolicy(engine.PolicyConfig{Name: "ban", Limit: 1, Window: engine.MaxWindow, Ban: time.Hour})
	testenv.Check(t, err)
	for _, p := range []*engine.Policy{policy(t, engine.FixedWindow{}, 1), banning} {
		claim := p.Claim("key", 1)
		remembered := func() bool { _, refused := store.Recall(claim); return refused }
		store.must(t, claim)
		store.must(t, claim)
		testenv.Equal(t, "remembered", remembered(), true)
		testenv.Check(t, other.Reset(t.Context(), p, "key"))
		store.must(t, claim)
		testenv.Equal(t, "remembered after a reset on another node", remembered(), false)
	}
}

func TestFloodOfRefusalsForgetsNoOtherPolicys(t *testing.T) {
	store := open(t, Options{Addresses: []string{testenv.FreeAddr(t)}})
	quiet, flooded := policy(t, engine.GCRA{}, 1), policy(t, engine.FixedWindow{}, 1)
	refuse := func(p *engine.Policy, key string, ban time.Duration) {
		refusal := engine.Reading{Used: 1, Wait: time.Hour.Microseconds(), BannedFor: ban.Microseconds()}
		store.refusals.learn(&call{requests: []*request{{claims: []claim{{p.Claim(key, 1), digestOf(key)}}, readings: []reading{{Reading: refusal}}}}})
	}
	refuse(quiet, "first", 0)
	for i := range maxRefusals + 1000 {
		refuse(flooded, strconv.Itoa(i), time.Hour)
	}
	testenv.Equal(t, "refusals kept", store.refusals.count.Load(), maxRefusals)
	_, refused := store.Recall(quiet.Claim("first", 1))
	testenv.Equal(t, "the other policy's client is refused", refused, true)
}
