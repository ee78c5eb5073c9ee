package ratelimit

import (
	"encoding/json"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

// parseGlobalOption reads:
//
//	ratelimit_engine {
//		backend <type> [<name>] {
//			<options of the type>
//		}
//	}
func parseGlobalOption(d *caddyfile.Dispenser, earlier any) (any, error) {
	d.Next()
	if earlier != nil {
		return nil, d.Err("ratelimit_engine is in the global options twice: declare all backends in one block")
	}
	if d.CountRemainingArgs() > 0 {
		return nil, d.Err("the global ratelimit_engine only declares backends: write limits in a site block")
	}
	app := App{BackendsRaw: map[string]json.RawMessage{}}
	if _, err := syntax.Block(d, syntax.Options{"backend": app.readBackend}, "backend"); err != nil {
		return nil, err
	}
	return httpcaddyfile.App{Name: moduleName, Value: caddyconfig.JSON(app, nil)}, nil
}

func (a *App) readBackend(option string, d *caddyfile.Dispenser) error {
	kind, err := syntax.Argument(option, d)
	if err != nil {
		return err
	}
	info, err := findGuest[StoreModule](StoreNamespace, "backend type", kind)
	if err != nil {
		return err
	}
	name := info.ID.Name()
	if d.Args(&name) && strings.ContainsAny(name, ":/{") {
		return syntax.Mistakef(option, "takes a type and then a name: an address goes in its block, as url <url>")
	}
	if a.BackendsRaw[name] != nil {
		return syntax.Mistakef(option, "%s is declared twice: give one a name, as in backend %s other", name, kind)
	}
	a.BackendsRaw[name], err = unmarshalGuest(info, "type", d.NextSegment())
	return err
}
