package keyresolvers

import (
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
)

// Global limits all requests together.
type Global struct{}

var globalKey = Key{"global", "global"}

// CaddyModule returns the Caddy module information.
func (Global) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: Namespace + ".global", New: func() caddy.Module { return new(Global) }}
}

// UnmarshalCaddyfile reads "global".
func (*Global) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	return nil
}

// Resolve implements [Resolver].
func (*Global) Resolve(*http.Request) (Key, error) { return globalKey, nil }

// Describe implements [Describer].
func (*Global) Describe() Description {
	return Description{Source: globalKey.Source, NeverMissing: true}
}

// KeyOf implements [Resolver]. Operators call the key "global".
func (*Global) KeyOf(values []string) Key {
	if len(values) == 1 && values[0] == globalKey.Value {
		return globalKey
	}
	return Key{}
}

var (
	_ Resolver              = (*Global)(nil)
	_ caddyfile.Unmarshaler = (*Global)(nil)
)
