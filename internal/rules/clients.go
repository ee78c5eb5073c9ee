package rules

import (
	"slices"
	"strings"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/client"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

// publicPlaceholders never hold a secret.
var publicPlaceholders = []string{
	placeholder.ClientIP, "http.request.remote.host", "http.request.host", "http.request.hostport", "http.request.port",
	"http.request.method", "http.request.scheme", placeholder.UserID,
}

// NotePublicKeys finds the sources of keys that can be shown. isPublic tells of further placeholders.
func (r *Rule) NotePublicKeys(isPublic func(placeholder string) bool) {
	for _, resolver := range r.Keys {
		if describer, ok := resolver.(keyresolvers.Describer); ok {
			d := describer.Describe()
			if d.Source != "" && !slices.ContainsFunc(d.Placeholders, func(name string) bool { return !slices.Contains(publicPlaceholders, name) && !isPublic(name) }) {
				r.publicSources = append(r.publicSources, d.Source)
			}
		}
	}
}

// IsSecret reports whether a key must be neither stored nor shown.
func (r *Rule) IsSecret(key keyresolvers.Key) bool {
	if r.ShowsKeys || slices.Contains(r.publicSources, strings.TrimPrefix(key.Source, preflightSource)) {
		return false
	}
	_, isAddress := client.ParseNetwork(key.Value)
	return !isAddress
}

// ClientOf implements [observe.Namer].
func (r *Rule) ClientOf(text string) observe.Client {
	key, name := keyresolvers.ParseKey(text), observe.Shown
	if r.IsSecret(key) {
		name = observe.Masked
	}
	c := observe.Client{ID: r.Group.Backend.IDOf(text), Name: name(key.Value)}
	if strings.HasPrefix(key.Source, preflightSource) {
		c.Name += " (preflights)"
	}
	return c
}
