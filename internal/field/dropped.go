package field

import (
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/hint"
)

// WarnIfDropped gives a hint for a header that the server removes from every request.
func (f Field) WarnIfDropped(ctx caddy.Context) {
	server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	if !ok || f.Kind != Header || !strings.ContainsAny(f.Name, "_.") {
		return
	}
	expected := slices.ContainsFunc(slices.Concat(server.ExpectedUnderscoreHeaders, server.ExpectedDotHeaders), func(pattern string) bool {
		prefix, glob := strings.CutSuffix(strings.ToLower(pattern), "*")
		name := strings.ToLower(f.Name)
		return name == prefix || glob && strings.HasPrefix(name, prefix)
	})
	if !expected {
		hint.Once(ctx.Logger(), "Caddy drops request headers with _ or . in their name, so this key is always missing", f.Name,
			"use a header with - in its name, or list it in the server option expected_underscore_headers or expected_dot_headers")
	}
}
