package ratelimit

import (
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// sharedStore keeps a store open while any config or request uses it. Requests
// outlive their config, and one can even reach its handler after the last user
// has left. The store is then opened again for it.
type sharedStore struct {
	opener StoreModule
	users  atomic.Int64
	store  atomic.Pointer[engine.Store]

	lifecycle sync.Mutex // held to open and close
	isOpen    bool

	mu      sync.Mutex
	configs []*backend // the running one first
}

// current is for those who hold the store already.
func (s *sharedStore) current() engine.Store { return *s.store.Load() }

// acquire returns the store, which stays open until release.
func (s *sharedStore) acquire() (engine.Store, error) {
	for users := s.users.Load(); users > 0; users = s.users.Load() {
		if s.users.CompareAndSwap(users, users+1) {
			return s.current(), nil
		}
	}
	s.lifecycle.Lock()
	defer s.lifecycle.Unlock()
	if !s.isOpen {
		store, err := s.opener.OpenStore(s.runningLogger)
		if err != nil {
			return nil, err
		}
		s.store.Store(&store)
		s.isOpen = true
	}
	s.users.Add(1)
	return s.current(), nil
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
	if store, ok := s.current().(io.Closer); ok {
		if err := store.Close(); err != nil {
			s.runningLogger().Warn("closing the backend failed", zap.Error(err))
		}
	}
}

func (s *sharedStore) attach(b *backend) error {
	if _, err := s.acquire(); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.configs = append(s.configs, b)
	return nil
}

// detach ends a config's use. Only now do the settings of the config that is
// left apply, so that a load which fails has changed nothing.
func (s *sharedStore) detach(b *backend) {
	defer s.release()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.configs = slices.DeleteFunc(s.configs, func(other *backend) bool { return other == b }); len(s.configs) > 0 {
		if module, ok := s.configs[0].module.(adjustable); ok {
			module.adjust(s.current())
		}
	}
}

func (s *sharedStore) runningLogger() *zap.Logger {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.configs) == 0 {
		return caddy.Log().Named(moduleName)
	}
	return s.configs[0].logger
}
