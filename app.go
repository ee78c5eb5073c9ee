package ratelimit

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/reload"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/routes"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

func init() {
	caddy.RegisterModule(App{})
}

// App holds what ratelimit_engine handlers share: the backends, and the counts
// of each rule name. They live on through reloads.
type App struct {
	// The backends by name. `memory` always exists, and need not be declared.
	BackendsRaw map[string]json.RawMessage `json:"backends,omitempty" caddy:"namespace=http.ratelimit_engine.stores inline_key=type"`

	scope    reload.Scope
	registry *rules.Registry
	routes   *routes.Tree // nil until the first handler is provisioned
	sampler  *observe.Sampler
	events   *caddyevents.App
}

// CaddyModule returns the Caddy module information.
func (App) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: moduleName, New: func() caddy.Module { return new(App) }}
}

// Provision sets the backends up. It does not use the network, and changes
// nothing that the running config uses.
func (a *App) Provision(ctx caddy.Context) error {
	a.scope.Clock = Clock(ctx)
	a.registry = rules.NewRegistry(&a.scope)
	a.sampler = reload.Keep(&a.scope, "", func() *observe.Sampler { return &observe.Sampler{Clock: a.scope.Clock} }, nil)
	events, err := ctx.App("events")
	if err != nil {
		return err
	}
	a.events = events.(*caddyevents.App)

	declared := map[string]json.RawMessage{}
	for name, raw := range a.BackendsRaw {
		if _, twice := declared[backend.Unalias(name)]; twice {
			return errors.New("backend memory is declared twice: keep one")
		}
		declared[backend.Unalias(name)] = raw
	}
	if declared[backend.MemoryName] == nil {
		declared[backend.MemoryName] = json.RawMessage("{}")
	}
	for _, name := range slices.Sorted(maps.Keys(declared)) {
		if a.registry.Backends[name], err = a.loadBackend(ctx, name, declared[name]); err != nil {
			return fmt.Errorf("backend %q: %w", name, err)
		}
	}
	a.registry.Log = observe.RefusalLog{Logger: ctx.Logger(), Sampler: a.sampler, Events: a.events, Origin: ctx}
	a.registry.FollowManual()
	return ctx.GetMetricsRegistry().Register(observe.Collector(rules.Collect))
}

func (a *App) loadBackend(ctx caddy.Context, name string, raw json.RawMessage) (*backend.Backend, error) {
	guest, err := parseGuest[StoreModule](StoreNamespace, "type", name, raw)
	if err != nil {
		return nil, err
	}
	if name == backend.MemoryName && guest.ID.Name() != name {
		return nil, errors.New("the name is kept for the memory backend: choose another")
	}
	module, err := guest.load(&ctx)
	if err != nil {
		return nil, err
	}
	return backend.New(&a.scope, ctx.Logger(), name, guest.ID.Name(), module, guest.config)
}

// locate returns the place of the handler that is being provisioned, if that can
// be seen. It also gives the handler's unnamed rule the name that its site has.
func (a *App) locate(ctx caddy.Context, server *caddyhttp.Server, h *Handler) *routes.Handler {
	if server == nil || len(h.Rules) == 0 || slices.Contains(h.Rules, nil) {
		return nil
	}
	if a.routes == nil {
		a.routes = routes.Load(ctx)
		a.registry.NameSites(a.routes.Limiters)
	}
	at := a.routes.Claim(server, h.Rules[0].Name, h.hasConfig)
	for _, config := range h.Rules {
		config.Name = a.registry.NameOf(config.Name)
	}
	return at
}

// Start shows the rules to the admin API and the metrics. It also connects to
// the backends and the JWKS endpoints, in the background.
func (a *App) Start() error {
	a.routes = nil // it is only needed while loading
	a.scope.Start()
	return nil
}

// Stop leaves everything to Cleanup, which also runs after a failed load.
func (*App) Stop() error { return nil }

// Cleanup lets go of what this config shares.
func (a *App) Cleanup() error {
	a.scope.Cleanup()
	return nil
}

var (
	_ caddy.App          = (*App)(nil)
	_ caddy.Provisioner  = (*App)(nil)
	_ caddy.CleanerUpper = (*App)(nil)
)
