package redis

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

// fakeLink is a batcher whose calls take one round trip of fake time.
type fakeLink struct {
	batcher
	t            *testing.T
	disconnected atomic.Bool

	sizesMu sync.Mutex
	sizes   []int // of the batches
	stalls  int   // this many of the next calls get no answer
}

func onFakeLink(t *testing.T, maxCalls int, roundTrip time.Duration, test func(*testing.T, *fakeLink)) {
	synctest.Test(t, func(t *testing.T) {
		l := &fakeLink{t: t}
		l.maxCalls, l.timeout = maxCalls, DefaultTimeout
		l.connection = func() *connection {
			if l.disconnected.Load() {
				return nil
			}
			return new(connection)
		}
		l.send = func(_ *connection, batch []*request) time.Duration {
			l.sizesMu.Lock()
			l.sizes = append(l.sizes, len(batch))
			took := roundTrip
			if l.stalls--; l.stalls >= 0 {
				took = time.Hour
			}
			l.sizesMu.Unlock()
			if time.Sleep(min(took, l.timeout)); took > l.timeout {
				finishAll(batch, errTimeout)
				return 0
			}
			finishAll(batch, nil)
			return took
		}
		test(t, l)
		time.Sleep(time.Minute) // for the calls in flight
		l.close()
	})
}

// onFakeTime returns a request with channels of its own. Fake time stands still
// while a goroutine waits on one that another test has left in the pool.
func onFakeTime(t *testing.T) *request {
	r := newRequest(t.Context(), opTake, DefaultTimeout)
	r.done, r.late, r.claims = make(chan error, 1), make(chan struct{}, 1), append(r.claims, claim{})
	return r
}

// burst submits requests one after another, without any time passing. It counts
// their errors, and returns how long the slowest took.
func (l *fakeLink) burst(requests int) (errs map[error]int, slowest time.Duration) {
	results, start := make(chan error), time.Now()
	for i := range requests {
		go func() {
			results <- l.submit(onFakeTime(l.t))
		}()
		if i < 100 {
			synctest.Wait()
		}
	}
	errs = map[error]int{}
	for range requests {
		errs[<-results]++
	}
	return errs, time.Since(start)
}

func TestRequestsThatWaitGoTogether(t *testing.T) {
	onFakeLink(t, 2, time.Millisecond, func(t *testing.T, l *fakeLink) {
		errs, slowest := l.burst(50)
		testenv.Equal(t, "answered", errs[nil], 50)
		testenv.Equal(t, "batches", fmt.Sprint(l.sizes), "[1 1 48]")
		testenv.Equal(t, "the slowest", slowest, 2*time.Millisecond)
	})
}

// stream submits requests at random times, so many in each round trip, and returns their mean latency.
func (l *fakeLink) stream(roundTrip time.Duration, perRoundTrip float64) time.Duration {
	const requests = 2000
	var total atomic.Int64
	var callers sync.WaitGroup
	random := rand.New(rand.NewPCG(1, 2))
	for range requests {
		time.Sleep(time.Duration(random.ExpFloat64() * float64(roundTrip) / perRoundTrip))
		callers.Go(func() {
			start := time.Now()
			testenv.Check(l.t, l.submit(onFakeTime(l.t)))
			total.Add(int64(time.Since(start)))
		})
	}
	callers.Wait()
	return time.Duration(total.Load() / requests)
}

func TestSmallCrowdSharesCallsToANearServer(t *testing.T) {
	onFakeLink(t, DefaultPoolSize, callTime, func(t *testing.T, l *fakeLink) {
		if l.stream(callTime, 8); len(l.sizes) > 2000/3 {
			t.Fatalf("%d calls for 2000 requests", len(l.sizes))
		}
	})
}

func TestBatchingAddsLittleToADistantServersRoundTrip(t *testing.T) {
	for _, roundTrip := range []time.Duration{500 * time.Microsecond, time.Millisecond, 20 * time.Millisecond} {
		for _, load := range []float64{0.5, 4, 16, 100} {
			onFakeLink(t, DefaultPoolSize, roundTrip, func(t *testing.T, l *fakeLink) {
				l.roundTrip = callTime // the server used to be near
				l.stream(roundTrip, 0.5)
				if latency := l.stream(roundTrip, load); latency > roundTrip*6/5 {
					t.Errorf("%v for a round trip of %v, with %v requests in each", latency, roundTrip, load)
				}
			})
		}
	}
}

func TestStalledCallsHoldNobodyElseUp(t *testing.T) {
	onFakeLink(t, DefaultPoolSize, callTime, func(t *testing.T, l *fakeLink) {
		l.stalls = 2
		for range l.stalls {
			go l.submit(onFakeTime(t)) //nolint:errcheck // it times out
			synctest.Wait()
		}
		errs, slowest := l.burst(5)
		testenv.Equal(t, "answered", errs[nil], 5)
		testenv.Equal(t, "the slowest", slowest, overdue+callTime)
	})
}

func TestSilentServerHoldsNobodyPastTheTimeout(t *testing.T) {
	onFakeLink(t, 2, time.Hour, func(t *testing.T, l *fakeLink) {
		errs, slowest := l.burst(50)
		testenv.Equal(t, "timeouts", errs[errTimeout]+errs[errNotSent], 50)
		testenv.Equal(t, "the slowest", slowest, DefaultTimeout)
	})
}

func TestRequestsWaitForAConnection(t *testing.T) {
	onFakeLink(t, 2, time.Millisecond, func(t *testing.T, l *fakeLink) {
		l.disconnected.Store(true)
		errs, slowest := l.burst(5)
		testenv.Equal(t, "surely not sent", errs[errNotSent] == 5 && errors.Is(errNotSent, engine.ErrUnavailable), true)
		testenv.Equal(t, "the slowest", slowest, DefaultTimeout)

		time.AfterFunc(100*time.Millisecond, func() {
			l.disconnected.Store(false)
			l.dispatch()
		})
		errs, slowest = l.burst(5)
		testenv.Equal(t, "answered", errs[nil], 5)
		testenv.Equal(t, "the slowest", slowest, 101*time.Millisecond)
	})
}

func TestCallsToADistantServerAreSpacedOut(t *testing.T) {
	onFakeLink(t, 16, 200*time.Millisecond, func(t *testing.T, l *fakeLink) {
		l.setGap(15 * time.Millisecond)
		errs, slowest := l.burst(100)
		testenv.Equal(t, "answered", errs[nil], 100)
		testenv.Equal(t, "the slowest", slowest, 215*time.Millisecond)
	})
}

func TestQueueIsBounded(t *testing.T) {
	onFakeLink(t, 1, time.Millisecond, func(t *testing.T, l *fakeLink) {
		errs, _ := l.burst(maxQueue + 11)
		testenv.Equal(t, "turned away", errs[errQueueFull], 10)
		testenv.Equal(t, "answered", errs[nil], maxQueue+1)
		testenv.Equal(t, "the second batch", l.sizes[1], maxBatchClaims)
	})
}

func TestBacklogIsNoOutage(t *testing.T) {
	store := open(t, Options{Addresses: []string{testenv.FreeAddr(t)}})
	synctest.Test(t, func(t *testing.T) {
		srv := &server{store: store.Store}
		srv.batcher = batcher{maxCalls: 1, timeout: DefaultTimeout, connection: func() *connection { return new(connection) }}
		srv.batcher.send = func(_ *connection, batch []*request) time.Duration {
			time.Sleep(DefaultTimeout * 2 / 9) // four calls within the timeout
			srv.answered()
			srv.decisions.succeed(int64(len(batch)))
			finishAll(batch, nil)
			return 0
		}
		defer srv.batcher.close()
		var callers sync.WaitGroup
		var overloaded atomic.Int64
		for range 1 + 10*maxBatchClaims {
			callers.Go(func() {
				if errors.Is(srv.do(onFakeTime(t)), engine.ErrOverloaded) {
					overloaded.Add(1)
				}
			})
		}
		callers.Wait()
		time.Sleep(time.Minute) // for the call in flight
		testenv.Equal(t, "overloaded", overloaded.Load(), 7*maxBatchClaims)
		testenv.Equal(t, "failures that count against the server", srv.decisions.failures, 0)
	})
}
