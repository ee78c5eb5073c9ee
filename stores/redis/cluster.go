package redis

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"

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
