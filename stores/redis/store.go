// Package redis keeps counters in Redis or Valkey, exactly, for any number of
// processes: standalone, behind Sentinel or in a Cluster.
//
// A Lua script decides, on the server's clock. Concurrent requests share script
// calls, and a call is repeated only if it surely did not run, so nothing is
// charged twice. A request whose context ends before it is sent is dropped. One
// that has been sent waits for its answer, but never past [Options.Timeout].
package redis

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// Store is an [engine.Store] in Redis.
type Store struct {
	options Options
	name    string // for events
	client  goredis.UniversalClient
	scripts scripts

	only    *lane    // without Cluster
	cluster *cluster // with it

	ctx     context.Context // ends at Close
	stop    context.CancelFunc
	started sync.Once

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
	if client, ok := client.(*goredis.ClusterClient); ok {
		s.cluster = &cluster{client: client, slots: newHealth(), lanes: map[*goredis.Client]*lane{}}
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
		s.only = s.newLane(s.client.(*goredis.Client), s.name, digest{})
	})
}

func (s *Store) newLane(client *goredis.Client, name string, home digest) *lane {
	ctx, stop := context.WithCancel(s.ctx)
	l := &lane{store: s, client: client, name: name, home: home, stop: stop, health: newHealth()}
	go s.watch(ctx, name, &l.health, l.probe)
	context.AfterFunc(ctx, l.expire) // a pending alarm would keep a closed store in memory
	return l
}

// Close ends the connections. Requests in flight fail.
func (s *Store) Close() error {
	s.stop()
	return s.client.Close()
}

// Health returns nil if every server takes writes, and otherwise what is wrong.
func (s *Store) Health() error {
	s.Start()
	var all []*health
	if s.cluster == nil {
		all = append(all, &s.only.health)
	} else {
		all = append(all, &s.cluster.slots)
		for _, l := range s.cluster.allLanes() {
			all = append(all, &l.health)
		}
	}
	for _, h := range all {
		if a := h.ailment.Load(); a != nil {
			return a.cause
		}
	}
	return nil
}

// Retries returns how many calls were sent again because they had not run.
func (s *Store) Retries() uint64 { return s.retries.Load() }

func (s *Store) deadline() instant { return monotonic() + s.options.Timeout }

// do runs a request whose claims are all on one server.
func (s *Store) do(r *request) error {
	if err := r.check(); err != nil {
		return err
	}
	s.Start()
	l, err := s.route(r.claims[0].digest, r.deadline)
	if err != nil {
		return err
	}
	return l.do(r)
}

// Take implements [engine.Store]. On Cluster, claims with different keys are
// not one atomic step: the limit is briefly stricter, and never exceeded.
func (s *Store) Take(ctx context.Context, claims []engine.Claim, decisions []engine.Decision) error {
	if len(claims) == 0 {
		return nil
	}
	if s.cluster != nil && slices.ContainsFunc(claims, func(c engine.Claim) bool { return c.Key != claims[0].Key }) {
		return s.takeByKey(ctx, s.deadline(), claims, decisions)
	}
	return s.take(ctx, opTake, s.deadline(), claims, decisions)
}

func (s *Store) take(ctx context.Context, op operation, deadline instant, claims []engine.Claim, decisions []engine.Decision) error {
	r := newRequest(ctx, op, deadline)
	defer r.release()
	for i := range claims {
		r.add(&claims[i])
	}
	err := s.do(r)
	if err == nil || errors.Is(err, errUnsaved) {
		charged := false
		for i := range claims {
			claims[i].Interpret(&r.readings[i], &decisions[i])
			charged = charged || decisions[i].Stamp != 0
		}
		// A server that cannot write is still right about what needed no write.
		if err == nil || !charged {
			return nil
		}
	}
	clear(decisions)
	return err
}

// Adjust implements [engine.Store].
func (s *Store) Adjust(ctx context.Context, a engine.Adjustment) (int64, error) {
	r := newRequest(ctx, opAdjust, s.deadline())
	defer r.release()
	r.add(&a.Claim)
	r.stamp, r.refund, r.charge, r.settled = a.Stamp, a.Refund, a.Charge, a.Settled
	if err := s.do(r); err != nil {
		if r.withdraw() && !errors.Is(err, engine.ErrUnavailable) {
			err = fmt.Errorf("%w: %w", engine.ErrUnavailable, err)
		}
		return 0, err
	}
	return r.readings[0].Stamp, nil
}

// Inspect implements [engine.Store].
func (s *Store) Inspect(ctx context.Context, claim engine.Claim) (engine.Decision, error) {
	var decisions [1]engine.Decision
	err := s.take(ctx, opInspect, s.deadline(), []engine.Claim{claim}, decisions[:])
	return decisions[0], err
}

// Reset implements [engine.Store].
func (s *Store) Reset(ctx context.Context, policy *engine.Policy, key string) error {
	ctx, cancel := until(ctx, s.deadline())
	defer cancel()
	return s.client.Unlink(ctx, recordKeys(s.options.KeyPrefix, digestOf(key), policy)...).Err()
}

var _ engine.Store = (*Store)(nil)
