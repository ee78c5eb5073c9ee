// Package plugin adds an algorithm, a store and a key resolver to
// ratelimit_engine through its public API alone. The manual quotes it.
package plugin

import (
	"context"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"go.uber.org/zap"

	ratelimit "github.com/ratelimit-engine/caddy-ratelimit-engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

func init() {
	ratelimit.RegisterAlgorithm(Cooldown{})
	caddy.RegisterModule(MapBackend{})
	caddy.RegisterModule(Product{})
}

// Cooldown forgets a key's units only after a whole window without a charge.
// State: A is the time of the last charge and B the units.
type Cooldown struct{}

func (Cooldown) Traits() engine.Traits { return engine.Traits{Name: "cooldown"} }

func (Cooldown) Advance(s *engine.State, m engine.Moment) (int64, bool) {
	if m.Now >= s.A+m.Window {
		s.B = 0
	}
	return s.B, false
}

func (Cooldown) Take(s *engine.State, m engine.Moment, units int64) int64 {
	s.A, s.B = max(s.A, m.Now), s.B+units
	return s.A
}

func (Cooldown) Refund(s *engine.State, _ engine.Moment, _, units int64) {
	s.B = max(0, s.B-units)
}

func (Cooldown) Wait(s *engine.State, m engine.Moment, level int64) int64 {
	if s.B <= level {
		return 0
	}
	return s.A + m.Window - m.Now
}

// Product keys on the first word of the User-Agent header.
type Product struct{}

func (Product) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: keyresolvers.Namespace + ".product", New: func() caddy.Module { return new(Product) }}
}

func (*Product) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next() // its name
	return nil
}

func (p *Product) Resolve(r *http.Request) (keyresolvers.Key, error) {
	name, _, _ := strings.Cut(r.UserAgent(), "/")
	return p.KeyOf([]string{name}), nil
}

func (*Product) KeyOf(values []string) keyresolvers.Key {
	return keyresolvers.Key{Source: "product", Value: strings.ToLower(values[0])}
}

// MapBackend is the backend type "map".
type MapBackend struct{}

func (MapBackend) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: ratelimit.StoreNamespace + ".map", New: func() caddy.Module { return new(MapBackend) }}
}

func (*MapBackend) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next() // its name
	return nil
}

func (*MapBackend) OpenStore(func() *zap.Logger) (engine.Store, error) {
	return &MapStore{Now: time.Now, Records: map[[2]string]engine.Record{}}, nil
}

// MapStore keeps records under one lock, and never drops one.
type MapStore struct {
	Now     func() time.Time
	Records map[[2]string]engine.Record
	mu      sync.Mutex
}

func id(c engine.Claim) [2]string { return [2]string{c.Policy.ID(), c.Key} }

func (s *MapStore) Take(_ context.Context, claims []engine.Claim, decisions []engine.Decision) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	records := make([]engine.Record, len(claims))
	for i, claim := range claims {
		records[i] = s.Records[id(claim)]
	}
	engine.Decide(claims, records, s.Now().UnixMicro(), decisions)
	for i, claim := range claims {
		if records[i].Counter.Changed || records[i].Ban.Changed {
			s.Records[id(claim)] = records[i]
		}
	}
	return nil
}

func (s *MapStore) Adjust(_ context.Context, a engine.Adjustment) (int64, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	record := s.Records[id(a.Claim)]
	stamp := engine.Apply(&a, &record, s.Now().UnixMicro())
	s.Records[id(a.Claim)] = record
	return stamp, nil
}

func (s *MapStore) Inspect(_ context.Context, claim engine.Claim) (engine.Decision, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return engine.Inspect(claim, s.Records[id(claim)], s.Now().UnixMicro()), nil
}

func (s *MapStore) Reset(_ context.Context, policy *engine.Policy, key string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.Records, id(policy.Claim(key, 0)))
	return nil
}
