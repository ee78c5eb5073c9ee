// Package keyresolvers says who a request counts against. Its resolvers are
// Caddy modules in the namespace [Namespace], where plugins can add more.
package keyresolvers

import (
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
)

// Namespace holds the modules that implement [Resolver].
const Namespace = "http.ratelimit_engine.keys"

func init() {
	caddy.RegisterModule(IP{})
	caddy.RegisterModule(Header{})
	caddy.RegisterModule(Bearer{})
	caddy.RegisterModule(JWT{})
	caddy.RegisterModule(Global{})
	caddy.RegisterModule(Placeholder{})
}

// Resolver finds the key of a request. To be usable in a Caddyfile it also
// implements caddyfile.Unmarshaler.
type Resolver interface {
	// Resolve returns the zero Key if the request has none. Any error but
	// [SeveralKeys] answers the request with a 400, and should not quote it.
	Resolve(r *http.Request) (Key, error)

	// KeyOf returns the key that an operator means by some values, or the zero
	// Key if they cannot be one of this resolver's.
	KeyOf(values []string) Key
}

// SeveralKeys is what Resolve returns as its error if a request honestly has
// more than one key. The request is charged to each.
type SeveralKeys []Key

func (SeveralKeys) Error() string { return "the request has several keys" }

// Describer is a [Resolver] that tells what it reads, so that mistakes can stop
// the load. The Caddyfile adapter asks it without provisioning it.
type Describer interface {
	Describe() Description
}

// Description is what is known of a resolver before any request.
type Description struct {
	Placeholders []string // that it reads, by their full names
	Source       string   // of its keys. Without it they count as secrets, and are shown masked.
	NeverMissing bool     // it finds a key for every request
}

// Key is one client of one rule.
type Key struct {
	// Source names where the value came from, such as "ip". Equal values from
	// different sources are different keys. It never holds a client's text.
	Source string

	// Value is empty for a missing key.
	Value string
}

// String returns the text that stores digest.
func (k Key) String() string {
	return k.Source + "\x00" + k.Value
}

// ParseKey is the inverse of [Key.String].
func ParseKey(text string) (k Key) {
	k.Source, k.Value, _ = strings.Cut(text, "\x00")
	return k
}
