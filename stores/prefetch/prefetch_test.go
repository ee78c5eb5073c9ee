package prefetch

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
)

// link is one node's way to the shared store, on fake time.
type link struct {
	engine.Store

	mu      sync.Mutex
	random  *rand.Rand
	latency time.Duration // the most, each way
	faults  float64       // the share of calls that are not sent, and again of those whose reply is lost
	down    bool
	takes   int
}

var errLost = errors.New("the reply was lost")

func (l *link) call(run func() error) error {
	l.mu.Lock()
	there, back := time.Duration(l.random.Int64N(int64(l.latency)+1)), time.Duration(l.random.Int64N(int64(l.latency)+1))
	unsent, lost := l.down || l.random.Float64() < l.faults, l.random.Float64() < l.faults
	l.mu.Unlock()
	if time.Sleep(there); unsent {
		return engine.ErrUnavailable
	}
	err := run()
	if time.Sleep(back); lost {
		return errLost
	}
	return err
}

func (l *link) Take(ctx context.Context, claims []engine.Claim, decisions []engine.Decision) error {
	l.set(func() { l.takes++ })
	err := l.call(func() error { return l.Store.Take(ctx, claims, decisions) })
	if err != nil {
		clear(decisions)
	}
	return err
}

func (l *link) Adjust(ctx context.Context, a engine.Adjustment) (stamp int64, err error) {
	err = l.call(func() (err error) { stamp, err = l.Store.Adjust(ctx, a); return err })
	return stamp, err
}

func (l *link) set(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
}

type node struct {
	*Store
	link *link
	t    *testing.T
}

// fleet is nodes that share a store.
type fleet struct {
	*testing.T
	shared engine.Store
}

func inFleet(t *testing.T, test func(*fleet)) {
	if t.Failed() {
		return
	}
	synctest.Test(t, func(t *testing.T) {
		shared := memory.New(memory.Options{Clock: time.Now})
		defer shared.Close()               //nolint:errcheck // it never fails
		defer time.Sleep(10 * time.Minute) // for the refunds that are still being sent
		test(&fleet{t, shared})
	})
}

func (f *fleet) node(seed uint64, latency time.Duration, faults float64) *node {
	l := &link{Store: f.shared, random: rand.New(rand.NewPCG(seed, 1)), latency: latency, faults: faults}
	return &node{New(l, nil), l, f.T}
}

func (f *fleet) policy(config engine.PolicyConfig) *engine.Policy {
	config.Name, config.Prefetch = fmt.Sprint("test", config.Limit), true
	p, err := engine.NewPolicy(config)
	testenv.Check(f, err)
	return p
}

func (f *fleet) used(claim engine.Claim) int64 {
	synctest.Wait()
	d, err := f.shared.Inspect(f.Context(), claim)
	testenv.Check(f, err)
	return d.Used
}

func (n *node) take(claims ...engine.Claim) (engine.Outcome, []engine.Decision) {
	decisions := make([]engine.Decision, len(claims))
	outcome, _ := (&engine.Limiter{Store: n, OnFailure: engine.FailClosed}).Take(n.t.Context(), claims, decisions) // the outcome tells
	return outcome, decisions
}

// admits returns how many of a number of equal requests pass.
func (n *node) admits(requests int, claims ...engine.Claim) (admitted int64) {
	for range requests {
		if outcome, _ := n.take(claims...); outcome == engine.Admitted {
			admitted++
		}
	}
	return admitted
}

func TestBusyKeyIsDecidedLocally(t *testing.T) {
	for _, algorithm := range []engine.Algorithm{engine.FixedWindow{}, engine.SlidingCounter{}, engine.TokenBucket{}, engine.GCRA{}} {
		inFleet(t, func(f *fleet) {
			n, claim := f.node(1, 0, 0), f.policy(engine.PolicyConfig{Algorithm: algorithm, Limit: 1e6, Window: engine.MaxWindow}).Claim("key", 1)
			for spent := int64(0); spent < 10_000; claim.Cost = 4 - claim.Cost {
				_, d := n.take(claim)
				spent += claim.Cost
				testenv.Equal(f, "units left", d[0].Remaining, 1e6-spent)
				synctest.Wait()
			}
			if n.link.takes > 50 {
				f.Fatalf("%s: %d calls for 5000 requests", algorithm.Traits().Name, n.link.takes)
			}
			testenv.Equal(f, "units are held", f.used(claim) > 10_000, true)
			time.Sleep(time.Second)
			testenv.Equal(f, "used a second later", f.used(claim), 10_000)
			time.Sleep(2 * time.Second)
			testenv.Equal(f, "bytes kept for a key that has gone quiet", n.bytes.Load(), 0)
		})
	}
}

func TestQuietKeyIsDecidedByTheStore(t *testing.T) {
	inFleet(t, func(f *fleet) {
		n, claim := f.node(1, 0, 0), f.policy(engine.PolicyConfig{Limit: 1e6, Window: time.Hour}).Claim("key", 1)
		for sent := range int64(100) {
			time.Sleep(600 * time.Millisecond)
			n.take(claim)
			testenv.Equal(f, "used", f.used(claim), sent+1)
		}
	})
}

func TestNodeHoldsOnePercentAtMost(t *testing.T) {
	inFleet(t, func(f *fleet) {
		p := f.policy(engine.PolicyConfig{Limit: 20_000, Window: time.Hour, Ban: time.Hour})
		n, claim, spent := f.node(1, 0, 0), p.Claim("key", 1), int64(0)
		for step := 1; spent < 20_000; step++ {
			takes := n.link.takes
			testenv.Equal(f, "admitted", n.admits(1, claim), 1)
			spent++
			if held := f.used(claim) - spent; n.link.takes > takes && held > (20_000-spent)/100 {
				f.Fatalf("%d units are held, with %d left", held, 20_000-spent)
			}
			if step%500 == 0 { // another node takes half of the rest
				half := (20_000 - f.used(claim)) / 2
				spent += half * f.node(2, 0, 0).admits(1, p.Claim("key", half))
			}
		}
		testenv.Equal(f, "admitted past the limit", n.admits(1, claim), 0)
	})
}

func TestUnitsAheadThatDoNotFitRefuseNobody(t *testing.T) {
	inFleet(t, func(f *fleet) {
		p := f.policy(engine.PolicyConfig{Limit: 1e6, Window: time.Hour, Ban: time.Hour})
		n, claim := f.node(1, 0, 0), p.Claim("key", 1)
		n.admits(100, claim)
		f.node(2, 0, 0).admits(1, p.Claim("key", 1e6-f.used(claim)-3))
		testenv.Equal(f, "used once another node has taken all but three", f.used(claim), 1e6-3)
		for n.link.takes = 0; n.link.takes == 0; {
			testenv.Equal(f, "admitted", n.admits(1, claim), 1)
		}
		testenv.Equal(f, "of the last two", n.admits(5, claim), 2)
	})
}

func TestAllOrNoneBesideOtherRules(t *testing.T) {
	inFleet(t, func(f *fleet) {
		strict, err := engine.NewPolicy(engine.PolicyConfig{Name: "strict", Limit: 300, Window: time.Hour})
		testenv.Check(f, err)
		wide, other := f.policy(engine.PolicyConfig{Limit: 1e6, Window: time.Hour}).Claim("key", 1), f.policy(engine.PolicyConfig{Limit: 2e6, Window: time.Hour}).Claim("all", 3)
		n := f.node(1, 0, 0)
		testenv.Equal(f, "admitted", n.admits(1000, wide, strict.Claim("key", 1), other), 300)
		_, d := n.take(wide, strict.Claim("key", 1), other)
		testenv.Equal(f, "left under the wide rule", d[0].Remaining, 1e6-300)
		testenv.Equal(f, "its stamp", d[0].Stamp, 0)

		n.link.set(func() { n.link.down = true })
		testenv.Equal(f, "admitted without the store", n.admits(10, wide, strict.Claim("fresh", 1), other), 0)
		n.link.set(func() { n.link.down = false })
		time.Sleep(time.Second)
		testenv.Equal(f, "used of the wide rule", f.used(wide), 300)
		testenv.Equal(f, "used of the other", f.used(other), 900)
	})
}

func TestChangesEndLocalDecisions(t *testing.T) {
	inFleet(t, func(f *fleet) {
		p := f.policy(engine.PolicyConfig{Limit: 1e6, Window: time.Hour, Ban: time.Hour})
		n := f.node(1, 0, 0)
		for _, key := range []string{"plan", "ban", "elsewhere", "reset", "stop"} {
			n.admits(100, p.Claim(key, 1))
		}
		downgraded := p.Claim("plan", 1)
		downgraded.SetQuota(50, 50)
		testenv.Equal(f, "admitted under a smaller plan", n.admits(1, downgraded), 0)
		n.admits(1, p.Claim("ban", 2e6))
		testenv.Equal(f, "admitted during a ban", n.admits(1, p.Claim("ban", 1)), 0)
		testenv.Check(f, n.Reset(f.Context(), p, "reset"))
		_, d := n.take(p.Claim("reset", 1))
		testenv.Equal(f, "used after a reset", d[0].Used, 1)

		f.node(2, 0, 0).admits(1, p.Claim("elsewhere", 2e6))
		time.Sleep(lifetime)
		testenv.Equal(f, "admitted a second after another node's ban", n.admits(1, p.Claim("elsewhere", 1)), 0)

		n.admits(100, p.Claim("stop", 1))
		testenv.Check(f, n.Release(f.Context()))
		n.admits(100, p.Claim("stop", 1))
		testenv.Equal(f, "used after a stop", f.used(p.Claim("stop", 1)), 300)
	})
}

func TestLateRefundDoesNotOverfillABucket(t *testing.T) {
	inFleet(t, func(f *fleet) {
		p := f.policy(engine.PolicyConfig{Algorithm: engine.TokenBucket{}, Limit: 10, Burst: 1e6, Window: time.Second})
		n, claim := f.node(1, 0, 0), p.Claim("key", 1)
		for n.admits(1, claim); f.used(claim) < 2000; {
			n.admits(1, claim)
		}
		n.link.set(func() { n.link.down = true })
		time.Sleep(200 * time.Second)
		before := f.used(claim)
		n.link.set(func() { n.link.down = false })
		time.Sleep(300 * time.Millisecond)
		testenv.Equal(f, "given back, after refilling for so long", before > 0 && before-f.used(claim) <= 3, true)
	})
}

func TestMemoryIsBounded(t *testing.T) {
	inFleet(t, func(f *fleet) {
		n, p, long := f.node(1, 0, 0), f.policy(engine.PolicyConfig{Limit: 1e6, Window: time.Hour}), strings.Repeat("k", 100_000)
		for i := range 400 {
			testenv.Equal(f, "admitted", n.admits(busyRequests, p.Claim(long+strconv.Itoa(i), 1)), busyRequests)
		}
		testenv.Equal(f, "within the bound", n.bytes.Load() > maxBytes/2 && n.bytes.Load() < maxBytes+2*100_000, true)
	})
}

func TestOwnUnitsRefuseNobody(t *testing.T) {
	inFleet(t, func(f *fleet) {
		p := f.policy(engine.PolicyConfig{Limit: 1e6, Window: time.Hour, Ban: time.Hour})
		n, downgraded := f.node(1, time.Millisecond, 0), p.Claim("plan", 1)
		n.admits(100, p.Claim("rest", 1))
		testenv.Equal(f, "a request for all that is left", n.admits(1, p.Claim("rest", 1e6-100)), 1)
		n.admits(100, p.Claim("plan", 1))
		downgraded.SetQuota(150, 150)
		testenv.Equal(f, "admitted under a smaller plan", n.admits(100, downgraded), 50)
	})
}

func TestBanLeavesNoUnitsAtHand(t *testing.T) {
	inFleet(t, func(f *fleet) {
		n, p := f.node(1, 0, 0), f.policy(engine.PolicyConfig{Limit: 1e6, Window: time.Hour, Ban: time.Hour})
		n.admits(1000, p.Claim("key", 1))
		f.node(2, 0, 0).admits(1, p.Claim("key", 2e6))
		n.admits(1, p.Claim("key", 10_000)) // the store tells of the ban
		testenv.Equal(f, "admitted", n.admits(200, p.Claim("key", 1)), 0)
	})
}

func TestBucketIsAsWithoutPrefetching(t *testing.T) {
	for _, algorithm := range []engine.Algorithm{engine.TokenBucket{}, engine.GCRA{}} {
		inFleet(t, func(f *fleet) {
			n, claim := f.node(1, 0, 0), f.policy(engine.PolicyConfig{Algorithm: algorithm, Limit: 360_000, Window: time.Hour}).Claim("key", 1)
			for sent := range time.Duration(1000) {
				_, d := n.take(claim)
				testenv.Equal(f, "the time until it is full", d[0].ResetAfter, (sent+1)*10*time.Millisecond)
			}
			claim.SetQuota(3600, 3600)
			n.admits(1, claim)
			time.Sleep(time.Minute)
			testenv.Equal(f, "used a minute after a change of plan", f.used(claim), 1001-60)
		})
	}
}
