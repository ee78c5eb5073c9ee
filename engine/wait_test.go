package engine_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
)

// distant is a store that counts its calls, and takes a round trip for each.
type distant struct {
	engine.Store
	roundTrip time.Duration
	calls     atomic.Int64
}

func (s *distant) travel() func() {
	s.calls.Add(1)
	time.Sleep(s.roundTrip / 2)
	return func() { time.Sleep(s.roundTrip / 2) }
}

func (s *distant) Take(ctx context.Context, claims []engine.Claim, decisions []engine.Decision) error {
	defer s.travel()()
	return s.Store.Take(ctx, claims, decisions)
}

func (s *distant) Inspect(ctx context.Context, claim engine.Claim) (engine.Decision, error) {
	defer s.travel()()
	return s.Store.Inspect(ctx, claim)
}

// timeline is a limiter with queues, on fake time. A test fails if it leaves a goroutine behind.
type timeline struct {
	*testing.T
	engine.Limiter
	store *distant
	start time.Time

	requests sync.WaitGroup
	mu       sync.Mutex
	ended    []string // such as "a allowed 1s"
}

func onTimeline(t *testing.T, test func(*timeline)) {
	synctest.Test(t, func(t *testing.T) {
		local := memory.New(memory.Options{Clock: time.Now})
		defer local.Close() //nolint:errcheck // it never fails
		l := &timeline{T: t, store: &distant{Store: local}, start: time.Now()}
		l.Limiter = engine.Limiter{Store: l.store, Queues: new(engine.Queues)}
		defer l.requests.Wait()
		test(l)
		l.requests.Wait()
		testenv.Equal(t, "waiting at the end", l.Queues.Waiting(), 0)
	})
}

func (l *timeline) policy(config engine.PolicyConfig) *engine.Policy {
	if config.Name == "" {
		config.Name = "test"
	}
	p, err := engine.NewPolicy(config)
	testenv.Check(l, err)
	return p
}

// send starts a request, and returns once it is done or blocked.
func (l *timeline) send(ctx context.Context, name string, claims ...engine.Claim) {
	l.requests.Go(func() {
		outcome, _ := l.Take(ctx, claims, make([]engine.Decision, len(claims))) // the outcome tells
		l.mu.Lock()
		defer l.mu.Unlock()
		l.ended = append(l.ended, fmt.Sprint(name, " ", outcome, " ", time.Since(l.start)))
	})
	synctest.Wait()
}

func (l *timeline) expect(ended ...string) {
	l.Helper()
	l.requests.Wait()
	slices.Sort(l.ended)
	testenv.Equal(l, "the requests", fmt.Sprintf("%q", l.ended), fmt.Sprintf("%q", ended))
}

func (l *timeline) inspect(claim engine.Claim) engine.Decision {
	synctest.Wait()
	d, err := l.store.Store.Inspect(l.Context(), claim)
	testenv.Check(l, err)
	return d
}

var eachSecond = engine.PolicyConfig{Algorithm: engine.GCRA{}, Limit: 1, Window: time.Second, Burst: 3, Wait: time.Minute}

func TestNewcomersDoNotJumpTheQueue(t *testing.T) {
	onTimeline(t, func(l *timeline) {
		p, ctx := l.policy(eachSecond), l.Context()
		l.send(ctx, "a", p.Claim("key", 3))
		l.send(ctx, "b", p.Claim("key", 3))
		time.Sleep(1500 * time.Millisecond)
		l.send(ctx, "c", p.Claim("key", 1)) // it would fit
		l.send(ctx, "free", p.Claim("key", 0))
		l.send(ctx, "never", p.Claim("key", 4))
		l.send(ctx, "other", p.Claim("other", 1))
		l.expect("a allowed 0s", "b allowed 3s", "c allowed 4s", "free allowed 1.5s", "never rejected 1.5s", "other allowed 1.5s")
	})
}

func TestClientThatLeavesPaysNothingAndHoldsNobodyUp(t *testing.T) {
	for _, leaveAfter := range []time.Duration{time.Second, 3*time.Second + 5*time.Millisecond} { // the second is during its call
		onTimeline(t, func(l *timeline) {
			p := l.policy(engine.PolicyConfig{Limit: 3, Window: 3 * time.Second, Wait: time.Minute, Ban: time.Hour})
			ctx, cancel := context.WithTimeout(l.Context(), leaveAfter)
			defer cancel()
			l.store.roundTrip = 20 * time.Millisecond
			l.send(l.Context(), "a", p.Claim("key", 3))
			time.Sleep(100 * time.Millisecond)
			l.send(ctx, "b", p.Claim("key", 3))
			time.Sleep(100 * time.Millisecond)
			l.send(l.Context(), "c", p.Claim("key", 2))
			l.requests.Wait()
			testenv.Equal(l, "c passed early in the second window", time.Since(l.start) < 3100*time.Millisecond, true)
			testenv.Equal(l, "used", l.inspect(p.Claim("key", 0)).Used, 2)
		})
	}
}

func TestWaitingBesideOtherRules(t *testing.T) {
	onTimeline(t, func(l *timeline) {
		config := eachSecond
		config.Name, config.Burst = "site", 1
		site, ctx := l.policy(config).Claim("all", 1), l.Context()
		strict := l.policy(engine.PolicyConfig{Name: "strict", Limit: 2, Window: time.Hour})
		slow := l.policy(engine.PolicyConfig{Name: "slow", Algorithm: engine.GCRA{}, Limit: 1, Window: 10 * time.Second, Wait: time.Minute})

		l.send(ctx, "a", site, strict.Claim("x", 2), slow.Claim("x", 1))
		l.send(ctx, "b", site, slow.Claim("x", 1))
		l.send(ctx, "c", site, strict.Claim("y", 1)) // b waits for its own rule, and is not in the way
		l.send(ctx, "d", site, strict.Claim("x", 1))
		testenv.Equal(l, "charged while it waits", l.inspect(strict.Claim("y", 0)).Used, 0)
		time.Sleep(9500 * time.Millisecond)
		for _, name := range []string{"e", "f", "g"} {
			l.send(ctx, name, site)
		}
		l.expect("a allowed 0s", "b allowed 10.5s", "c allowed 1s", "d rejected 0s", "e allowed 9.5s", "f allowed 11.5s", "g allowed 12.5s")
	})
}

func TestDryRunNeverWaits(t *testing.T) {
	onTimeline(t, func(l *timeline) {
		claim := l.policy(eachSecond).Claim("key", 3)
		claim.DryRun = true
		l.send(l.Context(), "a", claim)
		l.send(l.Context(), "b", claim)
		l.expect("a allowed 0s", "b allowed 0s")
	})
}

func TestRefusalTellsWhenItsTurnWouldCome(t *testing.T) {
	onTimeline(t, func(l *timeline) {
		config := eachSecond
		config.Queue = 5
		p := l.policy(config)
		for range 3 + 5 {
			l.send(l.Context(), "", p.Claim("key", 1))
		}
		before := l.store.calls.Load()
		for range 100 {
			d, err := l.Allow(l.Context(), p, "key", 1)
			testenv.Check(l, err)
			testenv.Equal(l, "the refusal", d, engine.Decision{Answered: true, Limit: 3, Used: 3, ResetAfter: 3 * time.Second, RetryAfter: 6 * time.Second})
		}
		testenv.Equal(l, "calls beside those that Redis answers from memory", l.store.calls.Load()-before-100, 1)
	})
}

func TestCloseRefusesWaitersWithoutABan(t *testing.T) {
	onTimeline(t, func(l *timeline) {
		config := eachSecond
		config.Ban = time.Hour
		claim := l.policy(config).Claim("key", 3)
		for _, name := range []string{"a", "b", "c"} {
			l.send(l.Context(), name, claim)
		}
		time.Sleep(time.Millisecond)
		l.Queues.Close()
		l.send(l.Context(), "d", claim)
		l.expect("a allowed 0s", "b rejected 1ms", "c rejected 1ms", "d rejected 1ms")
		testenv.Equal(l, "the ban", l.inspect(claim).BannedFor, 0)
	})
}

func TestLongQueueCostsTheSameForEachWaiter(t *testing.T) {
	const waiters = 10_000
	onTimeline(t, func(l *timeline) {
		claim := l.policy(engine.PolicyConfig{Limit: 1000, Window: 100 * time.Second, Wait: time.Hour, Queue: waiters}).Claim("key", 1)
		var admitted atomic.Int64
		for range 1000 + waiters {
			l.requests.Go(func() {
				if d, _ := l.Allow(l.Context(), claim.Policy, claim.Key, 1); d.Allowed {
					admitted.Add(1)
				}
			})
		}
		synctest.Wait()
		testenv.Equal(l, "waiting", l.Queues.Waiting(), waiters)
		before := l.store.calls.Load()
		time.Sleep(90 * time.Second)
		testenv.Equal(l, "only the first asks, once a second", l.store.calls.Load()-before <= 90, true)
		l.requests.Wait()
		testenv.Equal(l, "admitted", admitted.Load(), 1000+waiters)
		testenv.Equal(l, "the time that all took", time.Since(l.start), 1000*time.Second)
		testenv.Equal(l, "about one call to let each pass", l.store.calls.Load()-before < waiters+1100, true)
	})
}

func TestWaitersOfAllKeysAreBounded(t *testing.T) {
	onTimeline(t, func(l *timeline) {
		p := l.policy(engine.PolicyConfig{Limit: 1, Window: time.Second, Wait: time.Minute})
		var refused atomic.Int64
		for i := range 2 * (engine.MaxWaiting + 50) {
			l.requests.Go(func() {
				if d, _ := l.Allow(l.Context(), p, strconv.Itoa(i/2), 1); !d.Allowed {
					refused.Add(1)
				}
			})
		}
		synctest.Wait()
		testenv.Equal(l, "waiting and refused", [...]int{l.Queues.Waiting(), int(refused.Load())}, [...]int{engine.MaxWaiting, 50})
	})
}

func TestQueueKeepsUpWithALimitAboveOneForEachRoundTrip(t *testing.T) {
	onTimeline(t, func(l *timeline) {
		l.store.roundTrip = 10 * time.Millisecond
		p := l.policy(engine.PolicyConfig{Algorithm: engine.TokenBucket{}, Limit: 1000, Window: time.Second, Burst: 100, Wait: 2 * time.Second, Queue: 2000})
		var refused atomic.Int64
		for n := range 5000 {
			if n > 600 { // a burst, and then nearly the limit
				time.Sleep(1100 * time.Microsecond)
			}
			l.requests.Go(func() {
				if d, _ := l.Allow(l.Context(), p, "key", 1); !d.Allowed {
					refused.Add(1)
				}
			})
		}
		l.requests.Wait()
		testenv.Equal(l, "refused", refused.Load(), 0)
	})
}

// Three nodes get random requests under two rules that wait, and some clients leave.
func TestWaitersOnSeveralNodesNeverGoOver(t *testing.T) {
	for seed := range uint64(10) {
		onTimeline(t, func(l *timeline) {
			const wait = 2 * time.Second
			l.store.roundTrip = 2 * time.Millisecond
			slots := l.policy(engine.PolicyConfig{Name: "slots", Algorithm: engine.Concurrency{}, Limit: 4, Wait: wait, Queue: 20})
			rate := l.policy(engine.PolicyConfig{Name: "rate", Algorithm: engine.GCRA{}, Limit: 10, Window: time.Second, Burst: 3, Wait: wait})
			total := l.policy(engine.PolicyConfig{Name: "total", Limit: 1e6, Window: time.Hour}).Claim("all", 1)
			nodes, random := [3]engine.Queues{}, rand.New(rand.NewPCG(seed, 3))
			var inFlight, admitted atomic.Int64
			for range 500 {
				time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
				node := engine.Limiter{Store: l.store, Queues: &nodes[random.IntN(3)]}
				claims := []engine.Claim{slots.Claim("all", 1), rate.Claim(strconv.Itoa(random.IntN(4)), 1+random.Int64N(3)), total}
				patience, work := time.Duration(random.IntN(8000))*time.Millisecond, time.Duration(random.IntN(300))*time.Millisecond
				l.requests.Go(func() {
					ctx, cancel := context.WithTimeout(l.Context(), patience)
					defer cancel()
					start, decisions := time.Now(), make([]engine.Decision, 3)
					outcome, _ := node.Take(ctx, claims, decisions) // the outcome tells
					if took := time.Since(start); took > min(wait, patience)+10*l.store.roundTrip {
						l.Errorf("a request took %v", took)
					}
					if outcome != engine.Admitted {
						return
					}
					hold := node.Hold(claims[0], decisions[0])
					if admitted.Add(1); inFlight.Add(1) > 4 {
						l.Error("more than 4 are in flight")
					}
					time.Sleep(work)
					inFlight.Add(-1)
					testenv.Check(l, hold.Settle(ctx, 0))
				})
			}
			l.requests.Wait()
			testenv.Equal(l, "charged", l.inspect(total).Used, admitted.Load())
			testenv.Equal(l, "slots in use", l.inspect(slots.Claim("all", 0)).Used, 0)
			testenv.Equal(l, "waiting", nodes[0].Waiting()+nodes[1].Waiting()+nodes[2].Waiting(), 0)
			if admitted.Load() < 150 {
				l.Fatalf("only %d were admitted", admitted.Load())
			}
		})
	}
}

// hasty is a clock that moves on between any two readings.
type hasty struct{ engine.SystemClock }

func (hasty) Now() time.Time {
	time.Sleep(time.Microsecond) // on fake time, and with one request, so no lock is held against another
	return time.Now()
}

func TestTurnThatIsDueAtOnceIsNotMissed(t *testing.T) {
	onTimeline(t, func(l *timeline) {
		l.Queues.Clock = hasty{}
		p := l.policy(engine.PolicyConfig{Algorithm: engine.GCRA{}, Limit: 1, Window: time.Millisecond, Wait: time.Minute})
		for early := range 20 * time.Nanosecond {
			key, start := early.String(), time.Now()
			_, _ = l.Allow(l.Context(), p, key, 1) // the next one tells
			time.Sleep(time.Millisecond - early*time.Microsecond)
			d, _ := l.Allow(l.Context(), p, key, 1)
			testenv.Equal(l, "admitted in its turn", d.Allowed && time.Since(start) < 2*time.Millisecond, true)
		}
	})
}

func TestRequestUnderTwoRulesIsNotStarved(t *testing.T) {
	onTimeline(t, func(l *timeline) {
		config := engine.PolicyConfig{Algorithm: engine.GCRA{}, Limit: 1, Window: time.Second, Wait: 10 * time.Second}
		first := l.policy(config).Claim("key", 1)
		config.Name = "second"
		second := l.policy(config).Claim("other", 1)
		for n := range 30 { // each rule's units are taken as they come, half a second apart
			if l.send(l.Context(), "", []engine.Claim{first, second}[n%2]); n == 1 {
				l.send(l.Context(), "both", first, second)
			}
			time.Sleep(500 * time.Millisecond)
		}
		l.requests.Wait()
		testenv.Equal(l, "it passed soon", slices.Contains(l.ended, "both allowed 1.5s") || slices.Contains(l.ended, "both allowed 2s"), true)
	})
}

func TestHeavyClientDoesNotSlowASharedQueue(t *testing.T) {
	onTimeline(t, func(l *timeline) {
		site := l.policy(engine.PolicyConfig{Name: "site", Algorithm: engine.GCRA{}, Limit: 10, Window: time.Second, Burst: 1, Wait: time.Minute}).Claim("all", 1)
		own := l.policy(engine.PolicyConfig{Algorithm: engine.GCRA{}, Limit: 1, Window: 5 * time.Second, Wait: time.Minute})
		for n := range 20 {
			key := strconv.Itoa(n)
			if n%4 == 1 {
				key = "heavy"
			}
			l.send(l.Context(), key, site, own.Claim(key, 1))
		}
		l.requests.Wait()
		testenv.Equal(l, "the last light client", slices.Contains(l.ended, "19 allowed 1.5s"), true)
	})
}

func TestRequestWaitsForAReservationToBeSettled(t *testing.T) {
	onTimeline(t, func(l *timeline) {
		claim := l.policy(engine.PolicyConfig{Limit: 1000, Window: time.Minute, Wait: 30 * time.Second}).Claim("key", 600)
		claim.Reserve = true
		decisions := make([]engine.Decision, 1)
		_, err := l.Take(l.Context(), []engine.Claim{claim}, decisions)
		testenv.Check(l, err)
		hold := l.Hold(claim, decisions[0])
		l.send(l.Context(), "a", claim)
		l.send(l.Context(), "b", claim)
		time.Sleep(1500 * time.Millisecond)
		testenv.Check(l, hold.Settle(l.Context(), 10))
		l.expect("a allowed 1.5s", "b rejected 30s")
	})
}

func TestWaitersTakeANewLimitAndKeepTheirWait(t *testing.T) {
	onTimeline(t, func(l *timeline) {
		config := engine.PolicyConfig{Limit: 1, Window: 10 * time.Second, Wait: time.Minute}
		claim := l.policy(config).Claim("key", 1)
		for _, name := range []string{"a", "b", "c", "d", "e"} {
			l.send(l.Context(), name, claim)
		}
		for config.Wait = 0; config.Limit < 3; {
			config.Limit++
			time.Sleep(100 * time.Millisecond)
			l.Queues.Update(l.policy(config))
		}
		l.expect("a allowed 0s", "b allowed 100ms", "c allowed 200ms", "d allowed 10s", "e allowed 10s")
	})
}
