package backend

import (
	"context"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

func init() {
	caddy.OnExit(releaseAll)
}

// openStore is a store from its opening to its closing.
type openStore struct {
	store    engine.Store
	holds    engine.Holds
	queues   engine.Queues
	watching atomic.Bool // for the exit
	close    func()      // only the first call counts, and the others wait for it
}

// openStores has every *openStore of the process.
var openStores sync.Map

// watchForExit refuses the requests that wait once Caddy begins to exit, since it
// would wait for them. No hook tells of that in time: apps stop in any order, and
// a config without a limiter may have taken over.
func (o *openStore) watchForExit() {
	if !o.watching.CompareAndSwap(false, true) {
		return
	}
	time.AfterFunc(50*time.Millisecond, func() {
		if caddy.Exiting() {
			o.queues.Close()
		}
		if o.watching.Store(false); o.queues.Waiting() > 0 {
			o.watchForExit()
		}
	})
}

// exitPatience is how long a backend that does not answer can hold up Caddy's exit.
const exitPatience = 2 * time.Second

// releaseAll gives back the slots and reservations of the requests that an exit
// cuts short: WebSockets, and whatever outlasts the grace period.
func releaseAll(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, exitPatience)
	defer cancel()
	var stores sync.WaitGroup
	for open := range openStores.Range {
		stores.Go(func() {
			_ = open.(*openStore).holds.Release(ctx) // what is left lapses by itself
			open.(*openStore).close()
		})
	}
	stores.Wait()
}

// sharedStore keeps a store open while any config, request or hold uses it.
// Requests outlive their config, and one can even reach its handler after the
// last user has left. The store is then opened again for it.
type sharedStore struct {
	module Module
	clock  engine.Clock
	users  atomic.Int64
	open   atomic.Pointer[openStore]

	lifecycle sync.Mutex // held to open and close
	isOpen    bool

	mu      sync.Mutex
	configs []*Backend // the running one first
}

// acquire returns the store, which stays open until release. If it cannot be
// opened, it is one that fails each call until its users have left.
func (s *sharedStore) acquire() *openStore {
	for users := s.users.Load(); users > 0; users = s.users.Load() {
		if s.users.CompareAndSwap(users, users+1) {
			return s.open.Load()
		}
	}
	s.lifecycle.Lock()
	defer s.lifecycle.Unlock()
	if !s.isOpen {
		store, err := s.module.OpenStore(s.runningLogger)
		if err != nil {
			store = unopened{err}
		}
		open := &openStore{store: store, holds: engine.Holds{Clock: s.clock}, queues: engine.Queues{Clock: s.clock}}
		open.close = sync.OnceFunc(func() {
			defer openStores.Delete(open)
			if store, ok := store.(io.Closer); ok {
				if err := store.Close(); err != nil {
					s.runningLogger().Warn("closing the backend failed", zap.Error(err))
				}
			}
		})
		openStores.Store(open, nil)
		s.open.Store(open)
		s.isOpen = true
	}
	s.users.Add(1)
	return s.open.Load()
}

func (s *sharedStore) release() {
	if s.users.Add(-1) > 0 {
		return
	}
	s.lifecycle.Lock()
	defer s.lifecycle.Unlock()
	if s.users.Load() > 0 || !s.isOpen {
		return
	}
	s.isOpen = false
	open := s.open.Load()
	select {
	case <-open.holds.Done():
		open.close()
	default:
		go func() {
			<-open.holds.Done()
			open.close()
		}()
	}
}

func (s *sharedStore) attach(b *Backend) error {
	if failed, ok := s.acquire().store.(unopened); ok {
		s.release()
		return failed.err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.configs = append(s.configs, b)
	return nil
}

// detach ends a config's use. Only now do the settings of the config that is
// left apply, so that a load which fails has changed nothing.
func (s *sharedStore) detach(b *Backend) {
	defer s.release()
	s.mu.Lock()
	s.configs = slices.DeleteFunc(s.configs, func(other *Backend) bool { return other == b })
	var left Module
	if len(s.configs) > 0 {
		left = s.configs[0].module
	}
	s.mu.Unlock() // the store may log, which takes the lock
	if module, ok := left.(reconfigurer); ok {
		module.Reconfigure(b.Store())
	}
}

func (s *sharedStore) runningLogger() *zap.Logger {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.configs) == 0 {
		return caddy.Log().Named("ratelimit_engine")
	}
	return s.configs[0].logger
}

// unopened stands in for a store that could not be opened, so that on_failure applies.
type unopened struct{ err error }

func (u unopened) Take(_ context.Context, _ []engine.Claim, decisions []engine.Decision) error {
	clear(decisions)
	return u.err
}

func (u unopened) Adjust(context.Context, engine.Adjustment) (int64, error) { return 0, u.err }
func (u unopened) Reset(context.Context, *engine.Policy, string) error      { return u.err }

func (u unopened) Inspect(context.Context, engine.Claim) (engine.Decision, error) {
	return engine.Decision{}, u.err
}
