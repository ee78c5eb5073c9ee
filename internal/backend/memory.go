package backend

import (
	"net/url"
	"path/filepath"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/reload"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
)

// MemoryName is the name and the type of the backend that always exists.
const MemoryName = "memory"

func init() {
	caddy.RegisterModule(Memory{})
}

// Unalias returns MemoryName for its other spellings, and any other word as it is.
func Unalias(word string) string {
	if folded := syntax.Fold(word); folded == MemoryName || folded == "inmemory" {
		return MemoryName
	}
	return word
}

// Memory keeps counters in this process. They outlive reloads and, in a file, restarts.
type Memory struct {
	// The most keys to hold; a long log counts as several. Past it, expired keys
	// go first, and then the least used keys of the rule that holds the most.
	// Default: 1,000,000.
	MaxKeys int `json:"max_keys,omitempty"`

	// The file in which counters and bans outlive a restart, or `off`. It takes
	// `{env.*}`. Default: `ratelimit_engine/<backend name>.counters` in Caddy's
	// data directory.
	Persist string `json:"persist,omitempty"`

	name, file string
	clock      func() time.Time
}

// CaddyModule returns the Caddy module information.
func (Memory) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: Namespace + "." + MemoryName, New: func() caddy.Module { return new(Memory) }}
}

// UnmarshalCaddyfile reads:
//
//	memory {
//		max_keys <n>
//		persist <path>|off
//	}
func (m *Memory) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	lines, err := syntax.Block(d, syntax.Options{"max_keys": syntax.Int(&m.MaxKeys, 1), "persist": syntax.String(&m.Persist)})
	if err != nil {
		return err
	}
	return lines.Place(m.Validate())
}

// Provision finds the clock and the file's name. It does not touch the file.
func (m *Memory) Provision(ctx caddy.Context) error {
	var settings placeholder.Settings
	m.clock, m.file = injectedClock(ctx), settings.Text("persist", m.Persist)
	return settings.Err()
}

// path returns "" for no file. Counters on an injected clock must not mix with real ones.
func (m *Memory) path() string {
	switch word := syntax.Fold(m.file); {
	case word == "off" || word == "false" || word == "none", m.file == "" && m.clock != nil:
		return ""
	case word == "" || word == "on" || word == "true":
		return filepath.Join(caddy.AppDataDir(), "ratelimit_engine", url.QueryEscape(m.name)+".counters")
	}
	return m.file
}

// injectedClock returns nil for the system's clock, where each store has a better one of its own.
func injectedClock(ctx caddy.Context) func() time.Time {
	if clock := reload.ClockOf(ctx); clock != (engine.SystemClock{}) {
		return clock.Now
	}
	return nil
}

// Validate checks the bound.
func (m *Memory) Validate() error {
	if m.MaxKeys < 0 || m.MaxKeys > memory.MostKeys {
		return syntax.Mistakef("max_keys", "must be from 1 to %d, not %d", memory.MostKeys, m.MaxKeys)
	}
	return nil
}

// OpenStore implements [Module].
func (m *Memory) OpenStore(logger func() *zap.Logger) (engine.Store, error) {
	return memory.New(memory.Options{
		MaxKeys: m.MaxKeys, File: m.path(), Clock: m.clock,
		OnFull: func(largest *engine.Policy) {
			rule := zap.Skip()
			if largest != nil {
				rule = zap.String("rule", largest.Config().Name)
			}
			logger().Warn("memory is full; the rule with the most keys now forgets its least used ones", rule, zap.String("remedy", "raise max_keys"))
		},
		OnFileError: func(err error) {
			logger().Warn("the file of saved counters cannot be used; limiting goes on in memory", zap.Error(err),
				zap.String("remedy", "unless the file was only damaged, give backend memory another with persist <path>, or write persist off"))
		},
	}), nil
}

// StoreIdentity is the same for all settings, so that a reload always keeps the counters.
func (*Memory) StoreIdentity() string { return "" }

// Reconfigure gives a kept store the new bound and file.
func (m *Memory) Reconfigure(store engine.Store) {
	store.(*memory.Store).SetMaxKeys(m.MaxKeys)
	store.(*memory.Store).SetFile(m.path())
}

var (
	_ Module                = (*Memory)(nil)
	_ identifier            = (*Memory)(nil)
	_ reconfigurer          = (*Memory)(nil)
	_ caddy.Provisioner     = (*Memory)(nil)
	_ caddy.Validator       = (*Memory)(nil)
	_ caddyfile.Unmarshaler = (*Memory)(nil)
)
