package redis

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// surveyKeys is enough random keys to meet every shard of a large Cluster. A
// shard that they miss gets its lane with its first request.
const surveyKeys = 256

// cluster routes requests to one lane for each shard.
type cluster struct {
	client *goredis.ClusterClient
	mapped atomic.Bool // the slots are known, so routing does no I/O
	slots  health      // of the slot map as a whole

	mu    sync.RWMutex
	lanes map[*goredis.Client]*lane
}

// route returns the lane of the server that holds a client's keys.
func (s *Store) route(d digest, deadline instant) (*lane, error) {
	c := s.cluster
	if c == nil {
		return s.only, nil
	}
	ctx := s.ctx
	if !c.mapped.Load() {
		if err := c.slots.downError(); err != nil {
			return nil, err
		}
		var cancel context.CancelFunc
		ctx, cancel = until(ctx, deadline)
		defer cancel()
	}
	primary, err := s.primaryOf(ctx, d)
	if err != nil {
		return nil, fmt.Errorf("%w: %v", engine.ErrUnavailable, err) //nolint:errorlint // the caller's context did not end
	}
	return s.laneOf(primary, d), nil
}

func (s *Store) primaryOf(ctx context.Context, d digest) (*goredis.Client, error) {
	var name [64]byte
	primary, err := s.cluster.client.MasterForKey(ctx, string(appendTag(name[:0], "", d)))
	if (err == nil || errors.Is(err, goredis.ErrClusterTopologyUnhealthy)) && !s.cluster.mapped.Load() {
		s.cluster.mapped.Store(true)
	}
	return primary, err
}

func (s *Store) laneOf(primary *goredis.Client, home digest) *lane {
	c := s.cluster
	c.mu.RLock()
	l := c.lanes[primary]
	c.mu.RUnlock()
	if l != nil {
		return l
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lanes[primary] == nil {
		c.lanes[primary] = s.newLane(primary, primary.Options().Addr, home)
	}
	return c.lanes[primary]
}

func (c *cluster) allLanes() (lanes []*lane) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, l := range c.lanes {
		lanes = append(lanes, l)
	}
	return lanes
}

// survey gives each shard a lane, so that it is probed without traffic, and
// retires the lanes whose home has moved to another server.
func (s *Store) survey(ctx context.Context) error {
	c := s.cluster
	var unserved error
	for i := range surveyKeys {
		d := digestOf(strconv.Itoa(i))
		primary, err := s.primaryOf(ctx, d)
		switch {
		case err == nil:
			s.laneOf(primary, d)
		case !c.mapped.Load():
			return err
		default:
			unserved = err
		}
	}
	reported := false
	for _, l := range c.allLanes() {
		if primary, err := s.primaryOf(ctx, l.home); err == nil && primary != l.client {
			c.mu.Lock()
			delete(c.lanes, l.client)
			c.mu.Unlock()
			l.stop()
			s.heal(l.name, &l.health)
		}
		reported = reported || l.ailment.Load() != nil
	}
	if reported {
		return nil // the shard's own lane has told of it
	}
	return unserved
}

func (s *Store) refreshSlots() {
	if s.cluster != nil && s.cluster.mapped.Load() {
		s.cluster.client.ReloadState(s.ctx)
	}
}

// takeBySlot takes claims with different keys, one key after another. If one
// refuses, the rest are only checked and the earlier ones are given back.
func (s *Store) takeBySlot(ctx context.Context, deadline instant, claims []engine.Claim, decisions []engine.Decision) error {
	var failure error
	op := opTake
	steps := slotSteps(claims)
	for n, step := range steps {
		stepClaims, stepDecisions := make([]engine.Claim, len(step)), make([]engine.Decision, len(step))
		for i, position := range step {
			stepClaims[i] = claims[position]
		}
		// A shard that stalls must leave time for the others.
		share := (deadline - monotonic()) / time.Duration(min(2, len(steps)-n))
		failure = cmp.Or(s.take(ctx, op, monotonic()+share, stepClaims, stepDecisions), failure)
		for i, position := range step {
			decisions[position] = stepDecisions[i]
		}
		if engine.Refuses(stepClaims, stepDecisions) {
			op = opCheck
		}
	}
	if op == opCheck {
		s.giveBack(ctx, deadline, claims, decisions)
	}
	return failure
}

// slotSteps groups the positions of claims by key. Keys that can be banned go
// late, so that units which will be given back seldom start a ban; dry runs go last.
func slotSteps(claims []engine.Claim) (steps [][]int) {
	for position := range claims {
		step := slices.IndexFunc(steps, func(step []int) bool { return claims[step[0]].Key == claims[position].Key })
		if step < 0 {
			step, steps = len(steps), append(steps, nil)
		}
		steps[step] = append(steps[step], position)
	}
	turn := func(step []int) int {
		switch {
		case !slices.ContainsFunc(step, func(i int) bool { return !claims[i].DryRun }):
			return 2
		case slices.ContainsFunc(step, func(i int) bool { return claims[i].Policy.Ban() > 0 }):
			return 1
		}
		return 0
	}
	slices.SortStableFunc(steps, func(a, b []int) int { return turn(a) - turn(b) })
	return steps
}

// giveBack refunds what the claims were charged. It waits until the deadline at
// most, but the refunds go ahead after that.
func (s *Store) giveBack(ctx context.Context, deadline instant, claims []engine.Claim, decisions []engine.Decision) {
	done, refunds := make(chan struct{}, len(claims)), 0
	for i := range claims {
		if adjustment, charged := engine.Undo(claims[i], &decisions[i]); charged {
			refunds++
			go func() {
				_, _ = s.Adjust(context.WithoutCancel(ctx), adjustment) // a charge that stays only makes the limit stricter
				done <- struct{}{}
			}()
		}
	}
	for ; refunds > 0; refunds-- {
		select {
		case <-done:
		case <-time.After(deadline - monotonic()):
			return
		}
	}
}
