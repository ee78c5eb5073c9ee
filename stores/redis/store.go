// Package redis keeps counters in Redis or Valkey, exactly, for any number of
// processes: standalone, behind Sentinel or in a Cluster.
//
// A Lua script decides, on the server's clock. Concurrent requests share script
// calls, and a call is repeated only if it surely did not run, so nothing is
// charged twice. A request whose context ends before it is sent is dropped. One
// that has been sent waits for its answer, but never past [Options.Timeout].
//
// A request that has been refused ten times within a second is refused from
// memory, and sent to Redis again within a second.
package redis

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/internal/busy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/prefetch"
)

// Store is an [engine.Store] in Redis.
type Store struct {
	options Options
	name    string // for events
	client  goredis.UniversalClient
	scripts scripts

	only    *server  // without Cluster
	cluster *cluster // with it

	// sharded is set if a call may hold only one client's keys: on a Cluster,
	// and once a server behind one address has said so.
	sharded atomic.Bool

	ctx     context.Context // ends at Close
	stop    context.CancelFunc
	started sync.Once

	refusals   refusals
	floods     floods
	prefetcher *prefetch.Store
	senders    senders
	recoveries atomic.Int64   // calls whose receipt is being read
	naming     atomic.Int64   // bans whose name is on its way
	limiter    engine.Limiter // for the store's own refunds

	clockSkew  atomic.Int64 // in microseconds; see serverTime
	retries    atomic.Uint64
	cpu        cpuGauge
	quietUntil [eventKinds]atomic.Int64
}

// New checks the options and returns a store. It does not use the network, so
// it succeeds while Redis is down. Its errors hold no secret.
func New(options Options) (*Store, error) {
	options = options.withDefaults()
	client, name, err := options.newClient()
	if err != nil {
		return nil, err
	}
	s := &Store{options: options, client: client, name: name, cpu: cpuGauge{timeout: options.Timeout}}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.refusals = refusals{clock: options.Clock, policies: map[engine.Fingerprint]*policyRefusals{}}
	s.floods.refusals = &s.refusals
	s.prefetcher = prefetch.New(direct{s}, options.Clock)
	s.limiter = engine.Limiter{Store: s, Holds: new(engine.Holds)}
	if client, ok := client.(*goredis.ClusterClient); ok {
		s.cluster = newCluster(client)
		s.sharded.Store(true)
	}
	return s, nil
}

// Start connects and watches the servers' health, in the background. The first
// request does so too.
func (s *Store) Start() {
	s.started.Do(func() {
		if s.cluster != nil {
			go s.watch(s.ctx, s.name, &s.cluster.slots, s.survey)
			return
		}
		s.only = s.newServer(s.client.(*goredis.Client), s.name, digest{})
	})
}

// closePatience is how long Close waits for the store's own refunds.
const closePatience = time.Second

// Close ends the connections. Requests in flight fail. It waits up to a second
// to give back prefetched units, and what lost or late calls have taken.
func (s *Store) Close() error {
	ctx, cancel := context.WithTimeout(s.ctx, closePatience)
	defer cancel()
	_ = s.prefetcher.Release(ctx) // what is left comes back as used units do
	for s.recoveries.Load() > 0 && sleep(ctx, resendPause) {
		continue
	}
	_ = s.limiter.Holds.Release(ctx) // what is left lapses by itself
	s.stop()
	return s.client.Close()
}

// Health returns nil if every server takes writes and answers decisions, and
// otherwise what is wrong.
func (s *Store) Health() error {
	s.Start()
	var all []*health
	if s.cluster == nil {
		all = append(all, &s.only.health)
	} else {
		all = append(all, &s.cluster.slots)
		for _, srv := range s.cluster.allServers() {
			all = append(all, &srv.health)
		}
	}
	for _, h := range all {
		if o := h.outage.Load(); o != nil {
			return o.cause
		}
	}
	return nil
}

// Retries returns how many calls were sent again because they had not run.
func (s *Store) Retries() uint64 { return s.retries.Load() }

// do runs a request whose claims are all on one server.
func (s *Store) do(r *request) error {
	if err := r.check(); err != nil {
		return err
	}
	for s.Start(); s.ctx.Err() == nil; r.reopen() {
		srv, err := s.route(r.claims[0].digest, r.deadline)
		if err != nil {
			return err
		}
		if err := srv.do(r); !errors.Is(err, errServerGone) {
			return err
		}
	}
	return errStoreClosed
}

// process runs a command on go-redis's own connections, with time to open one.
func (s *Store) process(ctx context.Context, cmd goredis.Cmder) error {
	ctx, cancel := context.WithTimeout(ctx, s.options.dialTimeout()+s.options.Timeout)
	defer cancel()
	return s.client.Process(ctx, cmd)
}

// Take implements [engine.Store]. On a sharded server, claims with different keys
// are not one atomic step: the limit is briefly stricter, and never exceeded.
func (s *Store) Take(ctx context.Context, claims []engine.Claim, decisions []engine.Decision) error {
	return s.prefetcher.Take(ctx, claims, decisions)
}

// direct is a store without its prefetcher.
type direct struct{ *Store }

func (s direct) Take(ctx context.Context, claims []engine.Claim, decisions []engine.Decision) error {
	if len(claims) == 0 {
		return nil
	}
	now := s.refusals.now()
	if s.floods.repeat(claims, decisions, now) {
		busy.Yield()
		return nil
	}
	steady, err := s.takeAll(ctx, claims, decisions)
	if err == nil && engine.Refuses(claims, decisions) {
		s.floods.learn(claims, decisions, now, steady)
	}
	return err
}

// takeAll asks Redis, in one step if it can. It returns what take does.
func (s *Store) takeAll(ctx context.Context, claims []engine.Claim, decisions []engine.Decision) (steady time.Duration, err error) {
	if !slices.ContainsFunc(claims[1:], func(c engine.Claim) bool { return c.Key != claims[0].Key }) {
		return s.take(ctx, opTake, s.options.Timeout, claims, decisions)
	}
	deadline := monotonic() + s.options.Timeout
	if !s.sharded.Load() {
		if steady, err := s.take(ctx, opTake, s.options.Timeout, claims, decisions); !errors.Is(err, errSeveralKeys) {
			return steady, err
		}
	}
	return s.takeByKey(ctx, deadline, claims, decisions)
}

// take is one step in Redis. It returns the time until a claim that lacks
// several units gets one of them back.
func (s *Store) take(ctx context.Context, op operation, timeout time.Duration, claims []engine.Claim, decisions []engine.Decision) (steady time.Duration, err error) {
	r := newRequest(ctx, op, timeout)
	defer r.release()
	for i := range claims {
		r.add(&claims[i])
	}
	if err := s.do(r); err != nil {
		clear(decisions)
		return 0, err
	}
	steady = forever
	for i := range claims {
		reading := &r.readings[i]
		if claims[i].Interpret(&reading.Reading, &decisions[i]); reading.steady > 0 {
			steady = min(steady, time.Duration(reading.steady)*time.Microsecond)
		}
	}
	return steady, nil
}

// Adjust implements [engine.Store].
func (s *Store) Adjust(ctx context.Context, a engine.Adjustment) (int64, error) {
	r := newRequest(ctx, opAdjust, s.options.Timeout)
	defer r.release()
	r.add(&a.Claim)
	r.stamp, r.refund, r.charge, r.settled = a.Stamp, a.Refund, a.Charge, a.Settled
	result := func(err error) (int64, error) {
		if err != nil {
			return 0, err
		}
		if a.BanStarted != nil {
			*a.BanStarted = r.readings[0].BanStarted
		}
		return r.readings[0].Stamp, nil
	}
	err := s.do(r)
	if r.abandoned {
		return 0, &engine.PendingError{Err: err, Wait: func() (int64, error) {
			<-r.late
			return result(r.err)
		}}
	}
	return result(err)
}

// Inspect implements [engine.Store].
func (s *Store) Inspect(ctx context.Context, claim engine.Claim) (engine.Decision, error) {
	var decisions [1]engine.Decision
	_, err := s.take(ctx, opInspect, s.options.Timeout, []engine.Claim{claim}, decisions[:])
	return decisions[0], err
}

// Reset implements [engine.Store]. It may wait for a new connection, beyond [Options.Timeout].
func (s *Store) Reset(ctx context.Context, policy *engine.Policy, key string) error {
	return s.prefetcher.Reset(ctx, policy, key)
}

func (s direct) Reset(ctx context.Context, policy *engine.Policy, key string) error {
	return s.ResetID(ctx, policy, digestOf(key))
}

var _ engine.Store = (*Store)(nil)
