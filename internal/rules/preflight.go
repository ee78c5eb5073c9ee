package rules

import (
	"net/http"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

// IsPreflight reports whether a browser sent the request for CORS. Such a
// request has no body and no credentials, so it can do no work for its sender.
func IsPreflight(r *http.Request) bool {
	return r.Method == http.MethodOptions && r.Header.Get("Origin") != "" && r.Header.Get("Access-Control-Request-Method") != "" &&
		r.ContentLength == 0 && r.Header["Authorization"] == nil && r.Header["Cookie"] == nil
}

const preflightSource = "preflight "

// PreflightKey returns the key under which a client's preflights are counted,
// apart from its other requests.
func PreflightKey(key keyresolvers.Key) keyresolvers.Key {
	key.Source = preflightSource + key.Source
	return key
}

// preflightQuota is larger than a client's own, so that its browser still gets
// as far as the 429. Preflights that lack the key are counted by address, where
// several clients can share them, and get more again.
func preflightQuota(units int64, missingKey bool) int64 {
	units = min(max(units, 1), engine.MaxUnits)
	if missingKey {
		return 10 * units
	}
	return 2 * units
}
