package prefetch

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

// admission is a request that passed, at some instant from its start to its end.
type admission struct {
	start, end time.Duration
	cost       int64
}

// load has five nodes call on one key, in phases of random speed with pauses
// between them. With faults, calls and replies are lost, and nodes are killed.
func (f *fleet) load(seed uint64, p *engine.Policy, length time.Duration, faults float64) (all []admission) {
	var mu sync.Mutex
	var callers sync.WaitGroup
	begin := time.Now()
	for id := range uint64(5) {
		random := rand.New(rand.NewPCG(seed, id))
		callers.Go(func() {
			latency := time.Duration(1+random.IntN(10)) * time.Millisecond
			n := f.node(random.Uint64(), latency, faults)
			for time.Since(begin) < length {
				pace := time.Duration(1+random.IntN(1+random.IntN(30))) * time.Millisecond
				for range random.IntN(300) {
					time.Sleep(pace)
					n, cost := n, 1+random.Int64N(3)
					callers.Go(func() {
						start := time.Since(begin)
						if n.admits(1, p.Claim("key", cost)) == 1 {
							mu.Lock()
							defer mu.Unlock()
							all = append(all, admission{start, time.Since(begin), cost})
						}
					})
				}
				if faults > 0 && random.IntN(4) == 0 {
					n.link.set(func() { n.link.down = true })
					n = f.node(random.Uint64(), latency, faults)
				}
				time.Sleep(time.Duration(random.IntN(1500)) * time.Millisecond)
			}
		})
	}
	callers.Wait()
	return all
}

func eachModel(t *testing.T, test func(f *fleet, seed uint64, faults float64)) {
	for seed := range uint64(6) {
		for _, faults := range []float64{0, 0.05} {
			t.Run(fmt.Sprint(seed, "/", faults), func(t *testing.T) {
				inFleet(t, func(f *fleet) { test(f, seed, faults) })
			})
		}
	}
}

func TestNoWindowGoesOver(t *testing.T) {
	eachModel(t, func(f *fleet, seed uint64, faults float64) {
		const limit, window = 1500, 2 * time.Second
		admitted := map[time.Duration]int64{}
		for _, a := range f.load(seed, f.policy(engine.PolicyConfig{Limit: limit, Window: window}), 20*time.Second, faults) {
			if a.start/window == a.end/window { // the others may be of either window
				admitted[a.start/window] += a.cost
			}
		}
		var most int64
		for _, units := range admitted {
			most = max(most, units)
		}
		if most > limit || faults == 0 && most < limit*0.95 {
			f.Fatalf("the fullest window admitted %d under a limit of %d", most, limit)
		}
	})
}

func TestExactlyTheLimitIsAdmittedInTheEnd(t *testing.T) {
	eachModel(t, func(f *fleet, seed uint64, faults float64) {
		const limit = 8000
		p, admitted := f.policy(engine.PolicyConfig{Limit: limit, Window: time.Hour}), int64(0)
		for _, a := range f.load(seed, p, time.Duration(2+2*seed)*time.Second, faults) {
			admitted += a.cost
		}
		time.Sleep(time.Second)
		if admitted += f.node(0, 0, 0).admits(limit, p.Claim("key", 1)); admitted > limit || faults == 0 && admitted < limit {
			f.Fatalf("%d were admitted under a limit of %d", admitted, limit)
		}
	})
}

func TestBucketAdmitsNoMoreThanInASpanOneSecondLonger(t *testing.T) {
	for _, algorithm := range []engine.Algorithm{engine.TokenBucket{}, engine.GCRA{}} {
		eachModel(t, func(f *fleet, seed uint64, faults float64) {
			burst, rate := int64(2000+1000*seed), int64(100+300*seed)
			p := f.policy(engine.PolicyConfig{Algorithm: algorithm, Limit: rate, Burst: burst, Window: time.Second})
			all := f.load(seed, p, 10*time.Second, faults)
			testenv.Equal(f, "some were admitted", len(all) > 500, true)
			slices.SortFunc(all, func(a, b admission) int { return cmp.Compare(a.end, b.end) })
			for first := 0; first < len(all); first += 20 {
				from, units := all[first].start, int64(0)
				for _, a := range all[first:] {
					if a.start < from {
						continue
					}
					if units += a.cost; float64(units) > float64(burst)+float64(rate)*((a.end-from).Seconds()+1) {
						f.Fatalf("%d units from %v to %v, with a burst of %d and %d a second", units, from, a.end, burst, rate)
					}
				}
			}
		})
	}
}

// A bucket that stays nearly full earns units while others are out. This is the
// most that a fleet can make of that: it keeps them out, and then spends everything at once.
func TestFleetCannotHoardABucketsRefill(t *testing.T) {
	inFleet(t, func(f *fleet) {
		const burst, rate = 50_000, 300
		p := f.policy(engine.PolicyConfig{Algorithm: engine.TokenBucket{}, Limit: rate, Burst: burst, Window: time.Second})
		var nodes []*node
		for id := range uint64(20) {
			nodes = append(nodes, f.node(id, 0, 0))
		}
		claim, random := p.Claim("key", 1), rand.New(rand.NewPCG(1, 2))
		for range 10_000 {
			time.Sleep(4 * time.Millisecond)
			nodes[random.IntN(len(nodes))].admits(1, claim)
		}
		var admitted int64
		for range 3 {
			for _, n := range nodes {
				admitted += n.admits(burst/10, claim)
			}
		}
		if admitted < burst*0.99 || admitted > burst+rate {
			f.Fatalf("%d were admitted at once", admitted)
		}
	})
}
