package redis

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/storetest"
)

// flooded is two nodes on one clock.
type flooded struct {
	*testing.T
	storetest.Clock
	node, other *observed
	asked       int // how many of send's requests have gone to Redis
}

func newFlooded(t *testing.T, options Options) *flooded {
	f := &flooded{T: t}
	options.Clock, options.Timeout, options.KeyPrefix = f.Now, patient, t.Name()
	f.node, f.other = open(t, options), open(t, options)
	return f
}

func (f *flooded) send(claims ...engine.Claim) []engine.Decision {
	f.Helper()
	decisions := make([]engine.Decision, len(claims))
	if !f.node.floods.repeat(claims, decisions, f.node.refusals.now()) {
		f.asked++
	}
	testenv.Check(f, f.node.Take(f.Context(), claims, decisions))
	return decisions
}

// hammer uses a limit up, and goes on until the refusal comes from memory.
func (f *flooded) hammer(claim engine.Claim) (stamp int64) {
	for range claim.Burst + floodRefusals {
		stamp = max(stamp, f.send(claim)[0].Stamp)
	}
	f.asked = 0
	f.send(claim)
	testenv.Equal(f, "calls for a flood", f.asked, 0)
	return stamp
}

func TestFloodGetsExactAnswersFromMemory(t *testing.T) {
	options := Options{Addresses: []string{redistest.Start(t).Addr}}
	for _, algorithm := range algorithms[:5] {
		for _, ban := range []time.Duration{0, 2500 * time.Millisecond} {
			for _, cost := range []int64{1, 4, 11} {
				t.Run(fmt.Sprint(algorithm.Traits().Name, "/", ban, "/", cost), func(t *testing.T) {
					f, random := newFlooded(t, options), rand.New(rand.NewPCG(1, 2))
					exact := memory.New(memory.Options{Clock: f.Now})
					defer exact.Close() //nolint:errcheck // it never fails
					p, err := engine.NewPolicy(engine.PolicyConfig{Name: "flood", Algorithm: algorithm, Limit: 10, Window: 7 * time.Second, Ban: ban})
					testenv.Check(t, err)
					const requests = 4000 // in 10 s
					for n := range requests {
						f.Advance(time.Duration(random.IntN(5000)) * time.Microsecond)
						claims, want := []engine.Claim{p.Claim("key", cost)}, make([]engine.Decision, 1)
						if n%1000 == 0 {
							claims[0].Cost = 1
						}
						testenv.Check(t, exact.Take(t.Context(), claims, want))
						got := f.send(claims...)[0]
						if got.BannedFor > 0 {
							got.Used = want[0].Used // it can be a second old, and no header shows it
						}
						if got != want[0] {
							t.Fatalf("request %d: got %+v, want %+v", n, got, want[0])
						}
					}
					if f.asked < 10 || f.asked > requests/30 {
						t.Fatalf("%d of %d requests went to Redis", f.asked, requests)
					}
				})
			}
		}
	}
}

func TestChangesReachAFlood(t *testing.T) {
	options, p := Options{Addresses: []string{redistest.Start(t).Addr}}, policy(t, engine.FixedWindow{}, 3)
	claim := p.Claim("key", 1)
	for name, change := range map[string]func(engine.Store, int64) error{
		"reset": func(s engine.Store, _ int64) error { return s.Reset(t.Context(), p, "key") },
		"refund": func(s engine.Store, stamp int64) error {
			_, err := s.Adjust(t.Context(), engine.Adjustment{Claim: claim, Stamp: stamp, Refund: 1})
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFlooded(t, options)
			testenv.Check(t, change(f.node, f.hammer(claim)))
			testenv.Equal(t, "admitted at once on the same node", f.send(claim)[0].Allowed, true)
			testenv.Check(t, change(f.other, max(f.hammer(claim), f.Now().UnixMicro())))
			f.Advance(time.Second)
			testenv.Equal(t, "admitted a second later on another", f.send(claim)[0].Allowed, true)
		})
	}
	f := newFlooded(t, options)
	f.hammer(claim)
	claim.SetQuota(4, 4)
	testenv.Equal(t, "admitted at once under a new plan", f.send(claim)[0].Allowed, true)
}

func TestOnlyFloodsAreAnsweredFromMemory(t *testing.T) {
	f := newFlooded(t, Options{Addresses: []string{redistest.Start(t).Addr}})
	window, slots := policy(t, engine.FixedWindow{}, 1), policy(t, engine.Concurrency{}, 1)
	f.hammer(window.Claim("key", 1))
	f.Advance(1300 * time.Millisecond)
	for range 100 {
		f.Advance(120 * time.Millisecond)
		f.send(window.Claim("key", 1))
	}
	testenv.Equal(t, "calls for a client that has slowed down", f.asked, 100)
	for range 100 {
		f.send(slots.Claim("key", 1))
	}
	testenv.Equal(t, "and for one that waits for a slot", f.asked, 200)
	f.node.floods.prune()
	testenv.Equal(t, "claims kept", f.node.floods.claims.Load(), 0)
}

func TestFloodUnderSeveralRules(t *testing.T) {
	for name, options := range map[string]Options{
		"single":  {Addresses: []string{redistest.Start(t).Addr}},
		"cluster": {Addresses: redistest.Addrs(redistest.StartCluster(t)), Cluster: true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFlooded(t, options)
			site, client := policy(t, engine.GCRA{}, 100).Claim("all", 1), policy(t, engine.FixedWindow{}, 2).Claim("key", 1)
			for range 1000 {
				f.send(site, client)
			}
			testenv.Equal(t, "calls", f.asked, 2+floodRefusals)
			testenv.Equal(t, "left of the rule with room", f.send(site, client)[0].Remaining, 98)

			banning, err := engine.NewPolicy(engine.PolicyConfig{Name: "ban", Limit: 1, Window: time.Hour, Ban: time.Hour})
			testenv.Check(t, err)
			f.send(banning.Claim("key", 1))
			testenv.Equal(t, "a further rule's ban", f.send(client, banning.Claim("key", 1))[1].BannedFor, time.Hour)
		})
	}
}

func TestMemoryOfFloodsIsBounded(t *testing.T) {
	store, p := open(t, Options{Addresses: []string{testenv.FreeAddr(t)}, Clock: new(storetest.Clock).Now}), policy(t, engine.FixedWindow{}, 1)
	for i := range maxFloodClaims + 100 {
		claims := []engine.Claim{p.Claim(strconv.Itoa(i), 2)}
		for range floodRefusals {
			store.floods.learn(claims, []engine.Decision{{Answered: true, Never: true}}, store.refusals.now(), forever)
		}
	}
	testenv.Equal(t, "claims kept", store.floods.claims.Load(), maxFloodClaims)
}
