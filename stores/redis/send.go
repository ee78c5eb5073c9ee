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

// resendPause is the longest pause before a call that did not run is sent again.
const resendPause = 20 * time.Millisecond

// call is one run of the script.
type call struct {
	requests []*request
	cmd      scriptCmd
	sent     instant
	oneKey   bool    // it was made for a sharded server
	receipt  receipt // zero if it leaves none
}

// send runs a batch in one round trip, and gives the connection back. It
// returns how long the server took to answer, or 0 if it did not.
func (s *server) send(conn *connection, batch []*request) (took time.Duration) {
	sharded := s.store.sharded.Load()
	if batch = s.sendable(batch, sharded); len(batch) == 0 {
		s.pool.put(conn, nil)
		return 0
	}
	groups := [][]*request{batch}
	if sharded && len(batch) > 1 {
		groups = groupByKey(batch)
	}
	sender := s.store.senders.get(batch)
	calls := make([]*call, len(groups))
	for i, group := range groups {
		calls[i] = s.store.newCall(group, conn, sender)
		calls[i].oneKey = sharded
	}
	if s.roundTrip(context.Background(), conn, calls...) == nil { // each call has its own error
		took = monotonic() - calls[0].sent
	}
	s.store.senders.put(sender, calls...)
	for _, c := range calls {
		if !s.conclude(c) {
			go s.resend(c.requests)
		}
	}
	return took
}

// roundTrip has the whole timeout, however little its requests have left: to
// give up sooner would close a good connection. It returns the last call's error.
func (s *server) roundTrip(ctx context.Context, conn *connection, calls ...*call) error {
	ctx = deadlineOnly{ctx, time.Now().Add(s.store.options.Timeout)}
	if len(calls) == 1 {
		calls[0].cmd.SetErr(conn.Process(ctx, calls[0].cmd))
	} else {
		pipeline := conn.Pipeline()
		for _, c := range calls {
			_ = pipeline.Process(ctx, c.cmd) // this only queues
		}
		_, _ = pipeline.Exec(ctx)
	}
	var err error
	for _, c := range calls {
		if err = c.cmd.Err(); s.pool.isSpoiltBy(err) {
			break
		}
	}
	s.pool.put(conn, err)
	return err
}

// sendable finishes the requests that must not be sent, and returns the others.
func (s *server) sendable(batch []*request, sharded bool) []*request {
	if err := s.downError(); err != nil {
		finishAll(batch, err)
		return nil
	}
	if sharded {
		batch = slices.DeleteFunc(batch, func(r *request) bool {
			several := slices.ContainsFunc(r.claims[1:], func(c claim) bool { return c.digest != r.claims[0].digest })
			if several {
				r.finish(errSeveralKeys)
			}
			return several
		})
	}
	// A call at the last moment would charge, and be given up before its answer.
	return stillWanted(batch, monotonic()+s.store.options.Timeout/10)
}

// groupByKey splits a batch by client key, and so by slot. It keeps the order within each.
func groupByKey(batch []*request) [][]*request {
	groups := make([][]*request, 0, len(batch))
	positions := make(map[digest]int, len(batch))
	for i, r := range batch {
		if position, known := positions[r.claims[0].digest]; known {
			groups[position] = append(groups[position], r)
			continue
		}
		positions[r.claims[0].digest] = len(groups)
		groups = append(groups, batch[i:i+1:i+1])
	}
	return groups
}

// conclude acts on a call's result. It returns false if the call did not run,
// and is for resend.
func (s *server) conclude(c *call) bool {
	reply, err := c.cmd.Result()
	switch {
	case err == nil:
		s.deliver(c, reply)
	case errors.Is(err, errConnClosed):
		s.requeue(c.requests)
	case goredis.HasErrorPrefix(err, "NOSCRIPT"):
		for _, r := range c.requests {
			r.needsSource = true
		}
		s.requeue(c.requests)
	case isCrossSlot(err) && !c.oneKey:
		s.store.sharded.Store(true)
		s.requeue(c.requests)
	case s.store.learnClock(err):
		s.requeue(c.requests)
	case isNotReady(err):
		s.suspect(nil)
		time.AfterFunc(resendPause, func() { s.requeue(c.requests) })
	case len(c.requests) > 1 && (goredis.IsTryAgainError(err) || goredis.HasErrorPrefix(err, "UNDECIDED")):
		// Some key is on the move or cannot be read. The others need not share its fate.
		for i := range c.requests {
			go s.resend(c.requests[i : i+1 : i+1])
		}
	case goredis.IsTryAgainError(err):
		c.requests[0].migrating.Store(true)
		return false
	case isMoved(err) && s.store.cluster != nil:
		for _, r := range c.requests {
			r.redirected.Store(true)
		}
		return false
	default:
		s.fail(c, err)
	}
	return true
}

func (s *server) requeue(requests []*request) {
	s.store.retries.Add(1)
	s.batcher.requeue(requests)
}

// deliver finishes a call's requests with its reply.
func (s *server) deliver(c *call, reply string) {
	s.answered()
	err := decode(reply, c.requests)
	if errors.Is(err, errUnsaved) {
		unsaved := *c
		c.requests, unsaved.requests = splitUnsaved(c.requests)
		s.fail(&unsaved, err)
	} else if err != nil {
		s.fail(c, err)
		return
	}
	s.store.refusals.learn(c)
	var inTime int64
	for _, r := range c.requests {
		if r.finish(nil) {
			inTime++
		} else if r.op == opTake {
			s.store.giveBackHeld(r)
		}
	}
	s.decisions.succeed(inTime)
}

// splitUnsaved sorts the requests of a call that could not write. Its answer
// still holds for those that needed no write, and saw no charge that needed one.
func splitUnsaved(requests []*request) (answered, unsaved []*request) {
	charged := map[keyID]bool{}
	for _, r := range requests {
		holds := r.op != opAdjust
		for i, c := range r.claims {
			id := keyID{digest: c.digest, fingerprint: c.Policy.Fingerprint()}
			charged[id] = charged[id] || r.readings[i].Stamp != 0 || r.op == opAdjust
			holds = holds && !charged[id]
		}
		if holds {
			answered = append(answered, r)
		} else {
			unsaved = append(unsaved, r)
		}
	}
	return answered, unsaved
}

// fail finishes a call's requests with an error, unless its receipt can tell more.
func (s *server) fail(c *call, err error) {
	lost := inDoubt(err)
	switch {
	case isMoved(err):
		err = errClusterNode
	case wroteNothing(err):
		err = &markedError{err, engine.ErrUnavailable}
	case isTimeout(err):
		err = fmt.Errorf("%w: %v", errTimeout, err) //nolint:errorlint // the caller's context did not end
	}
	if !errors.Is(err, errTimeout) {
		s.suspect(err)
	}
	if !lost || !s.startRecovery(c, err) {
		finishAll(c.requests, err)
	}
}

// resend sends requests that did not run again, for as long as their callers
// wait. It goes through the store's client, which follows Cluster redirections.
func (s *server) resend(requests []*request) {
	for pause := time.Duration(0); ; pause = min(2*pause+time.Millisecond, resendPause) {
		time.Sleep(pause)
		sharded := s.store.sharded.Load()
		if requests = s.sendable(requests, sharded); len(requests) == 0 {
			return
		}
		s.store.retries.Add(1)
		sender := s.store.senders.get(requests)
		c := s.store.newCall(requests, nil, sender)
		c.oneKey = sharded
		c.cmd.SetErr(s.store.process(context.Background(), c.cmd))
		if s.store.senders.put(sender, c); s.conclude(c) {
			return
		}
	}
}

// deadlineOnly gives go-redis a deadline for its socket, which is all that it
// needs on a connection of our own. A context with a timer would wake another thread.
type deadlineOnly struct {
	context.Context
	deadline time.Time
}

func (c deadlineOnly) Deadline() (time.Time, bool) { return c.deadline, true }
