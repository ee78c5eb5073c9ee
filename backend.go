package ratelimit

import (
	"encoding/json"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/metrics"
)

// StoreModule is a type of backend: a module in [StoreNamespace]. To be usable
// in a Caddyfile it also implements caddyfile.Unmarshaler.
//
// A store is kept through reloads that leave its settings alone, so it can
// outlive its module. If it has these methods, they are used:
//
//	Start()         the config has loaded, and the store may connect
//	Health() error  nil while it is up
//	Close() error   no config and no request uses it any more
type StoreModule interface {
	// OpenStore must not use the network. logger returns the log of whichever
	// config is running.
	OpenStore(logger func() *zap.Logger) (engine.Store, error)
}

// Further things that our own store modules tell.
type (
	// identified replaces the JSON as the settings that decide whether a store is kept.
	identified interface{ identity() string }

	// adjustable applies settings that a kept store can change.
	adjustable interface{ adjust(engine.Store) }

	// selective turns algorithms down.
	selective interface{ runs(engine.Algorithm) error }
)

// backend is one config's view of a shared store.
type backend struct {
	*sharedStore
	name, kind string
	module     StoreModule
	counts     *metrics.Backend
	logger     *zap.Logger
}

func (a *App) loadBackend(name string, raw json.RawMessage) (b *backend, err error) {
	b = &backend{name: name, logger: a.logger.With(zap.String("backend", name))}
	if b.module, b.kind, err = loadGuest[StoreModule](a.ctx, StoreNamespace, "type", name, raw); err != nil {
		return nil, err
	}
	if name == memoryName && b.kind != memoryName {
		return nil, errors.New("the name is kept for the memory backend: choose another")
	}
	identity := string(raw)
	if module, ok := b.module.(identified); ok {
		identity = module.identity()
	}
	b.counts, _ = share(a, name, func() (*metrics.Backend, error) { return metrics.NewBackend(name), nil }, nil)
	b.sharedStore, _ = share(a, fmt.Sprintf("%q %s %s", name, b.kind, identity), func() (*sharedStore, error) {
		return &sharedStore{opener: b.module}, nil
	}, nil)

	if err := b.attach(b); err != nil {
		return nil, err
	}
	a.onCleanup = append(a.onCleanup, func() { b.detach(b) })
	if store, ok := b.current().(interface{ Start() }); ok {
		a.onStart = append(a.onStart, store.Start)
	}
	return b, nil
}

func (b *backend) runs(algorithm engine.Algorithm) error {
	if module, ok := b.module.(selective); ok {
		return module.runs(algorithm)
	}
	return nil
}

func (b *backend) health() error {
	if store, ok := b.current().(interface{ Health() error }); ok {
		return store.Health()
	}
	return nil
}
