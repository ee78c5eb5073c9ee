package redis

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"

	goredis "github.com/redis/go-redis/v9"
)

// surveyKeys is enough random keys to meet every shard of a large Cluster. A
// shard that they miss is found with its first request.
const surveyKeys = 256

// cluster routes requests to the primary of each shard.
type cluster struct {
	client *goredis.ClusterClient
	mapped atomic.Bool // the slots are known, so routing does no I/O
	slots  health      // of the slot map as a whole

	// Until the first survey has ended, requests wait for it.
	surveyed  context.Context
	endSurvey context.CancelFunc

	mu      sync.RWMutex
	servers map[*goredis.Client]*server
}

func newCluster(client *goredis.ClusterClient) *cluster {
	c := &cluster{client: client, servers: map[*goredis.Client]*server{}}
	c.surveyed, c.endSurvey = context.WithCancel(context.Background())
	c.slots.initHealth(func(error) { c.endSurvey() })
	return c
}

// route returns the server that holds a client's keys.
func (s *Store) route(d digest, deadline instant) (*server, error) {
	c := s.cluster
	if c == nil {
		return s.only, nil
	}
	if !c.mapped.Load() {
		if sleep(c.surveyed, deadline-monotonic()); !c.mapped.Load() {
			return nil, cmp.Or(c.slots.downError(), errNotSent)
		}
	}
	primary, err := s.primaryOf(s.ctx, d)
	if err != nil {
		return nil, unavailable(err)
	}
	return s.serverOf(primary, d), nil
}

func (s *Store) primaryOf(ctx context.Context, d digest) (*goredis.Client, error) {
	var name [64]byte
	primary, err := s.cluster.client.MasterForKey(ctx, string(appendTag(name[:0], "", d)))
	if (err == nil || errors.Is(err, goredis.ErrClusterTopologyUnhealthy)) && !s.cluster.mapped.Load() {
		s.cluster.mapped.Store(true)
		s.cluster.endSurvey()
	}
	return primary, err
}

func (s *Store) serverOf(primary *goredis.Client, home digest) *server {
	c := s.cluster
	c.mu.RLock()
	srv := c.servers[primary]
	c.mu.RUnlock()
	if srv != nil {
		return srv
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.servers[primary] == nil {
		c.servers[primary] = s.newServer(primary, primary.Options().Addr, home)
	}
	return c.servers[primary]
}

func (c *cluster) allServers() (servers []*server) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, srv := range c.servers {
		servers = append(servers, srv)
	}
	return servers
}

// survey finds the primary of each shard, so that it is probed without traffic, and
// retires the servers whose home has moved to another.
func (s *Store) survey(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 2*s.options.dialTimeout())
	defer cancel()
	c := s.cluster
	var unserved error
	for i := range surveyKeys {
		d := digestOf(strconv.Itoa(i))
		primary, err := s.primaryOf(ctx, d)
		switch {
		case err == nil:
			s.serverOf(primary, d)
		case !c.mapped.Load():
			return err
		default:
			unserved = err
		}
	}
	reported := false
	for _, srv := range c.allServers() {
		if primary, err := s.primaryOf(ctx, srv.home); err == nil && primary != srv.client && s.holds(ctx, primary, srv.home) {
			c.mu.Lock()
			delete(c.servers, srv.client)
			c.mu.Unlock()
			srv.stop()
			s.markUp(srv.name, &srv.health)
		}
		reported = reported || srv.outage.Load() != nil
	}
	if reported {
		return nil // the shard's own probe has told of it
	}
	return unserved
}

// holds reports whether a node itself answers for a key. Redis 8 leaves a failed
// shard out of the slot map, and go-redis then names any node for its keys.
func (s *Store) holds(ctx context.Context, node *goredis.Client, d digest) bool {
	return node.MGet(ctx, string(appendKey(nil, s.options.KeyPrefix, d, probePolicy, counterPart))).Err() == nil
}

func (s *Store) refreshSlots() {
	if s.cluster != nil && s.cluster.mapped.Load() {
		s.cluster.client.ReloadState(s.ctx)
	}
}
