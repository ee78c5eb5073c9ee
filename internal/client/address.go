// Package client tells where a request comes from.
package client

import (
	"net/http"
	"net/netip"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"
)

// Address returns Caddy's client_ip. While a handler's rules read a request, that
// is the address that its [Finder] gave. On a Unix socket it is no IP address.
func Address(r *http.Request) string {
	address, _ := caddyhttp.GetVar(r.Context(), caddyhttp.ClientIPVarKey).(string)
	return address
}

// SetAddress replaces Caddy's client_ip, for keys, matchers and maps alike.
func SetAddress(r *http.Request, address string) {
	caddyhttp.SetVar(r.Context(), caddyhttp.ClientIPVarKey, address)
}

// ParseAddress reads an address as headers have it: with or without a port, brackets or a zone.
func ParseAddress(text string) (netip.Addr, bool) {
	if text == "" || !strings.ContainsAny(text[:min(len(text), 6)], ".:[") {
		return netip.Addr{}, false // the quick way out for most other text
	}
	address, err := netip.ParseAddr(strings.TrimSuffix(strings.TrimPrefix(text, "["), "]"))
	if err != nil {
		withPort, _ := netip.ParseAddrPort(text)
		address = withPort.Addr()
	}
	return address.Unmap().WithZone(""), address.IsValid()
}

// ParseNetwork reads a network, or an address as the network of itself alone.
// An address that carries an IPv4 address counts as that.
func ParseNetwork(text string) (netip.Prefix, bool) {
	start, _, hasLength := strings.Cut(text, "/")
	address, ok := ParseAddress(start)
	if !ok || !hasLength {
		address = Unwrap(address)
		return netip.PrefixFrom(address, address.BitLen()), ok
	}
	network, err := netip.ParsePrefix(text)
	if err == nil && network.Addr().Is4In6() && network.Bits() >= 96 {
		network = netip.PrefixFrom(address, network.Bits()-96)
	}
	return network.Masked(), err == nil
}

// maxHops bounds the trusted proxies that are followed, since a client among them can list any number.
const maxHops = 32

// Finder finds the address of a request's client.
type Finder struct {
	Server    *caddyhttp.Server // nil outside one
	UseCaddys bool              // take Caddy's client_ip as it is

	Logger *zap.Logger // nil for no hints
	shared sharedHops
}

// Find returns the nearest hop that is not a trusted proxy, or the leftmost if
// all are. Only that one is sure not to be the client's own invention.
// differs is true if Caddy's client_ip is another address.
func (f *Finder) Find(r *http.Request) (address string, differs bool) {
	address = Address(r)
	if f.Server == nil {
		return address, false
	}
	trusted := isTrusted(r)
	if f.Logger != nil {
		f.hintAtSettings(r, address, trusted)
	}
	if !trusted || f.UseCaddys {
		return address, false
	}
	unusable := false
	for _, name := range f.Server.ClientIPHeaders {
		hops := strings.Join(r.Header.Values(name), ",")
		if hops == address {
			return address, false
		}
		if hop := f.nearestUntrusted(r, hops); hop.IsValid() {
			nearest := hop.String()
			return nearest, nearest != address
		}
		unusable = unusable || hops != ""
	}
	if !unusable {
		return address, false
	}
	// Caddy's value may be from further left, so the proxy itself must do.
	if peer, ok := ParseAddress(r.RemoteAddr); ok {
		return peer.String(), true
	}
	return r.RemoteAddr, true
}

func (f *Finder) nearestUntrusted(r *http.Request, hops string) (nearest netip.Addr) {
	for range maxHops {
		hops = strings.TrimRight(hops, ", \t")
		start := strings.LastIndexByte(hops, ',') + 1
		hop, ok := ParseAddress(strings.TrimSpace(hops[start:]))
		if !ok {
			break // a trusted proxy did not know its client, so all before is hearsay
		}
		if nearest, hops = hop, hops[:start]; start == 0 {
			break
		}
		if !f.trusts(r, hop) {
			if f.Logger != nil {
				f.shared.note(f.Logger, hop, hops)
			}
			break
		}
	}
	return nearest
}

func isTrusted(r *http.Request) bool {
	trusted, _ := caddyhttp.GetVar(r.Context(), caddyhttp.TrustedProxyVarKey).(bool)
	return trusted
}

// trusts asks Caddy what it would make of a connection from a hop. It does not
// show its trusted_proxies, and a plug-in can change them at any time.
func (f *Finder) trusts(r *http.Request, hop netip.Addr) bool {
	from := *r
	from.RemoteAddr, from.Header = netip.AddrPortFrom(hop, 0).String(), nil
	return isTrusted(caddyhttp.PrepareRequest(&from, caddy.NewEmptyReplacer(), nil, f.Server))
}

// IsInclude reports whether a template's httpInclude made the request. It has
// a made-up address and, unlike any client's request, no connection.
func IsInclude(r *http.Request) bool {
	return r.RemoteAddr == "127.0.0.1:10000" && r.Context().Value(http.LocalAddrContextKey) == nil
}
