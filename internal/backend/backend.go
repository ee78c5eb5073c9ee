// Package backend has the store modules, and keeps their stores open through reloads.
package backend

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/reload"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

// Namespace holds the modules that implement [Module].
const Namespace = "http.ratelimit_engine.stores"

// Module is a type of backend. To be usable in a Caddyfile it also implements
// caddyfile.Unmarshaler. docs/extending.md lists the further methods that a
// module and its store can have.
type Module interface {
	// OpenStore must not use the network. The store can outlive its module, so
	// logger returns the log of whichever config is running.
	OpenStore(logger func() *zap.Logger) (engine.Store, error)
}

// The optional methods of a module.
type (
	identifier   interface{ StoreIdentity() string }
	reconfigurer interface{ Reconfigure(engine.Store) }
	checker      interface{ CheckAlgorithm(engine.Algorithm) error }
)

// Backend is one config's view of a store that configs share.
type Backend struct {
	Name, Type string
	Counts     *observe.BackendCounts

	shared *sharedStore
	module Module
	logger *zap.Logger
}

// New opens a loaded module's store, or takes over the one of an earlier config
// that had the same settings.
func New(scope *reload.Scope, logger *zap.Logger, name, kind string, module Module, config json.RawMessage) (*Backend, error) {
	b := &Backend{Name: name, Type: kind, module: module, logger: logger.With(zap.String("backend", name))}
	if memory, ok := module.(*Memory); ok {
		memory.name = name
	}
	identity := string(config)
	if module, ok := module.(identifier); ok {
		identity = module.StoreIdentity()
	}
	b.Counts = reload.Keep(scope, name, func() *observe.BackendCounts { return observe.NewBackendCounts(name) }, nil)
	b.shared = reload.Keep(scope, fmt.Sprintf("%q %s %s", name, kind, identity), func() *sharedStore {
		return &sharedStore{module: module, clock: scope.Clock}
	}, nil)
	if err := b.shared.attach(b); err != nil {
		return nil, err
	}
	scope.OnCleanup(func() { b.shared.detach(b) })
	if store, ok := b.Store().(interface{ Start() }); ok {
		scope.OnStart(store.Start)
	}
	return b, nil
}

// Store may be closed once the config has ended. A request needs a [Session].
func (b *Backend) Store() engine.Store { return b.shared.open.Load().store }

// IDOf returns the ID that a key has in the backend.
func (b *Backend) IDOf(key string) engine.KeyID {
	if directory, ok := b.Store().(engine.Directory); ok {
		return directory.IDOf(key)
	}
	return engine.DigestOf(key)
}

// UpdateQueues lets the requests that wait from an earlier config go by this one's policies.
func (b *Backend) UpdateQueues(policies []*engine.Policy) {
	b.shared.open.Load().queues.Update(policies...)
}

// CheckAlgorithm returns an error if the backend cannot run an algorithm.
func (b *Backend) CheckAlgorithm(algorithm engine.Algorithm) error {
	if module, ok := b.module.(checker); ok {
		return module.CheckAlgorithm(algorithm)
	}
	return nil
}

// Health returns nil while the backend is up.
func (b *Backend) Health() error {
	if store, ok := b.Store().(interface{ Health() error }); ok {
		return store.Health()
	}
	return nil
}

// Set is the backends of one config, by name. It always has [MemoryName].
type Set map[string]*Backend

// Find returns the backend that a handler names, or the default for "".
func (s Set) Find(name string) (*Backend, error) {
	if b := s[Unalias(name)]; b != nil {
		return b, nil
	}
	names := slices.Sorted(maps.Keys(s))
	if name != "" {
		if meant, err := syntax.Choose("backend", name, names...); err == nil {
			return s[meant], nil
		}
		label := " " + name
		if syntax.Fold(name) == "redis" || !syntax.IsName(name) || strings.Contains(name, ":") {
			label = ""
		}
		return nil, fmt.Errorf("backend %s is not declared: write %s, or add this to the global options:\n"+
			"ratelimit_engine {\n\tbackend redis%s {\n\t\turl redis://127.0.0.1:6379\n\t}\n}", syntax.Quote(name), syntax.OneOf(names), label)
	}
	others := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return name == MemoryName })
	if len(others) > 1 {
		return nil, fmt.Errorf("backend is missing, and several are declared: add backend with %s", syntax.OneOf(names))
	}
	return s[append(others, MemoryName)[0]], nil
}
