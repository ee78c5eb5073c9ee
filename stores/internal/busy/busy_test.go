package busy

import (
	"strconv"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func policy(t *testing.T, name string, ban time.Duration) *engine.Policy {
	p, err := engine.NewPolicy(engine.PolicyConfig{Name: name, Limit: 10, Window: time.Minute, Ban: ban})
	testenv.Check(t, err)
	return p
}

func TestCountLastsASecond(t *testing.T) {
	counter, id := new(Counter), OfCounter(policy(t, "a", 0), "key")
	for n := 1; n <= 2*MaxCount; n++ {
		testenv.Equal(t, "the count", counter.Add(id, time.Hour+time.Duration(n)*time.Millisecond), min(n, MaxCount))
	}
	testenv.Equal(t, "a second later", counter.Add(id, time.Hour+1001*time.Millisecond), 1)
}

func TestOtherKeysNeverAddToACount(t *testing.T) {
	counter, p := new(Counter), policy(t, "a", 0)
	for i := range 200_000 {
		// Two keys in one slot have the same tag once in 2^28 times.
		if count := counter.Add(OfCounter(p, strconv.Itoa(i)), 0); count > 2 {
			t.Fatalf("key %d has a count of %d", i, count)
		}
	}
}

func TestRequestsDifferInEveryTerm(t *testing.T) {
	p := policy(t, "a", 0)
	seen := map[ID]bool{}
	for _, change := range []func(*engine.Claim){
		func(*engine.Claim) {},
		func(c *engine.Claim) { c.Key = "other" },
		func(c *engine.Claim) { c.Policy = policy(t, "b", 0) },
		func(c *engine.Claim) { c.Policy = policy(t, "a", time.Hour) },
		func(c *engine.Claim) { c.Cost++ },
		func(c *engine.Claim) { c.Limit++ },
		func(c *engine.Claim) { c.Burst++ },
		func(c *engine.Claim) { c.Reserve = true },
		func(c *engine.Claim) { c.DryRun = true },
		func(c *engine.Claim) { c.Tentative = true },
	} {
		claim, other := p.Claim("key", 1), p.Claim("second", 1)
		change(&claim)
		seen[OfRequest([]engine.Claim{claim})] = true
		seen[OfRequest([]engine.Claim{claim, other})] = true
		seen[OfRequest([]engine.Claim{other, claim})] = true
	}
	testenv.Equal(t, "distinct IDs", len(seen), 10*3)
}
