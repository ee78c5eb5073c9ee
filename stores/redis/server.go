package redis

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// server is all that a store keeps for one Redis: its queue, its connections and its health.
type server struct {
	store  *Store
	client *goredis.Client
	name   string
	home   digest // a key that the server held when it was found
	stop   context.CancelFunc

	batcher batcher
	pool    pool
	health

	lookups chan struct{} // bounds the receipts that are being read
}

func (s *Store) newServer(client *goredis.Client, name string, home digest) *server {
	ctx, stop := context.WithCancel(s.ctx)
	options := &s.options
	srv := &server{store: s, client: client, name: name, home: home, stop: stop, lookups: make(chan struct{}, options.PoolSize)}
	srv.batcher = batcher{maxCalls: options.PoolSize, timeout: options.Timeout, connection: srv.pool.take, send: srv.send}
	srv.pool = pool{
		ctx: ctx, client: client, timeout: options.Timeout, dialTimeout: options.dialTimeout(),
		size:   options.PoolSize + 1, // one is for the probe
		onIdle: srv.batcher.dispatch, onDialError: func(error) { srv.suspect(nil) },
	}
	srv.initHealth(func(down error) {
		srv.batcher.failQueued(down)
		srv.pool.discardIdle()
	})
	go s.watch(ctx, name, &srv.health, srv.probe)
	go srv.pool.keepAlive()
	context.AfterFunc(ctx, srv.batcher.close)
	return srv
}

// do runs a request, and returns by its deadline.
func (s *server) do(r *request) error {
	if err := s.downError(); err != nil {
		return err
	}
	err := s.batcher.submit(r)
	switch {
	case err == nil:
		if o := s.outage.Load(); o != nil && errors.Is(o.cause, errUnsaved) && r.admitsFreeReservation() {
			return unavailable(o.cause) // or else its rule would never count anything
		}
	case errors.Is(err, errSeveralKeys), errors.Is(err, errServerGone):
	case errors.Is(err, errQueueFull):
		s.store.notice(Event{Kind: Overloaded, Server: s.name, Err: err})
	case errors.Is(err, errTimeout):
		if reason := s.explainTimeout(r); r.op != opAdjust { // there only the first error tells whether it has run
			err = reason
		}
	case r.ctx.Err() == nil:
		s.blame(r, err)
	}
	return err
}

// blame counts a failed decision against the server, unless it has only sent the
// request on, and another shard's outage explains the failure.
func (s *server) blame(r *request, cause error) {
	isDown := func(other *server) bool { return other != s && other.outage.Load() != nil }
	if !r.redirected.Load() || !slices.ContainsFunc(s.store.cluster.allServers(), isDown) {
		s.decisions.failed(cause)
	}
}

// explainTimeout tells a timeout that comes of load from one that comes of the server.
func (s *server) explainTimeout(r *request) error {
	if r.migrating.Load() {
		s.decisions.failed(errMigrating)
		s.store.notice(Event{Kind: Migrating, Server: s.name, Err: errMigrating})
		return errMigrating
	}
	timeout := s.store.options.Timeout
	shortOfCPU := monotonic() > r.deadline+timeout/4 || s.store.cpu.starved()
	if shortOfCPU || s.answeredSince(r.deadline-timeout/2) {
		if !shortOfCPU && s.decisions.lastSuccess.Load() < int64(r.start-timeout) {
			s.blame(r, errTimeout) // every answer comes too late
		}
		s.store.notice(Event{Kind: Overloaded, Server: s.name, Err: errBacklog})
		return errBacklog
	}
	err := errTimeout
	if cause := s.pool.lastDialError(); cause != nil {
		err = fmt.Errorf("%w: %v", err, cause) //nolint:errorlint // the caller's context did not end
	}
	s.blame(r, err)
	if s.batcher.swamped() {
		// It could be either. Until the probe knows, load is the safer guess.
		s.suspect(nil)
		return errBacklog
	}
	s.suspect(err)
	return err
}

// probePolicy never refuses, so that each probe writes. No rule can have its name.
var probePolicy, _ = engine.NewPolicy(engine.PolicyConfig{Name: "(probe)", Limit: engine.MaxUnits, Window: time.Second})

// probe charges a counter as a request would, on the same connections. PING
// would also pass on a replica, on a full server and for a user who may not run scripts.
func (s *server) probe(ctx context.Context) error {
	r := &request{claims: []claim{{probePolicy.Claim("", 1), s.home}}, readings: make([]reading, 1)}
	for {
		conn, err := s.pool.takeOrDial()
		if err != nil {
			return err
		}
		c, start := s.store.newCall([]*request{r}, conn, nil), monotonic()
		err = s.roundTrip(ctx, conn, c)
		s.batcher.dispatch()
		switch {
		case err == nil:
			s.setRoundTrip(monotonic() - start)
			return decode(c.cmd.Val(), c.requests)
		case errors.Is(err, errConnClosed):
		case goredis.HasErrorPrefix(err, "NOSCRIPT") && !r.needsSource:
			r.needsSource = true
		case isMoved(err) && s.store.cluster == nil:
			return errClusterNode
		case isMoved(err):
			s.store.refreshSlots()
			return nil
		default:
			if isTimeout(err) && !s.answeredSince(start) && !s.store.cpu.starved() {
				s.pool.discardIdle() // so that the next probe tries a new connection
			}
			return err
		}
	}
}

// setRoundTrip adapts to a server's distance. Up to an eighth of the timeout, a
// request has time to wait for a handshake or for another call. Beyond that it has not.
func (s *server) setRoundTrip(roundTrip time.Duration) {
	distant := roundTrip > s.store.options.Timeout/8
	if s.pool.setWarm(distant); !distant {
		roundTrip = 0
	}
	s.batcher.setGap(roundTrip * 5 / 4 / time.Duration(s.store.options.PoolSize))
}
