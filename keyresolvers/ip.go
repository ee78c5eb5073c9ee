package keyresolvers

import (
	"cmp"
	"net/http"
	"net/netip"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/client"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

const ipSource = "ip"

// IP limits each client address, as the server's trusted_proxies and the
// handler's client_ip decide it.
type IP struct {
	// How many leading bits of an IPv4 address make one client. Default: 32.
	IPv4Prefix int `json:"ipv4_prefix,omitempty"`

	// How many leading bits of an IPv6 address make one client. Default: 64,
	// since one subscriber commonly has all of a /64.
	IPv6Prefix int `json:"ipv6_prefix,omitempty"`
}

// CaddyModule returns the Caddy module information.
func (IP) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: Namespace + ".ip", New: func() caddy.Module { return new(IP) }}
}

// UnmarshalCaddyfile reads:
//
//	ip {
//		ipv4_prefix <bits>
//		ipv6_prefix <bits>
//	}
func (ip *IP) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	lines, err := syntax.Block(d, syntax.Options{
		"ipv4_prefix": syntax.Int(&ip.IPv4Prefix, 1),
		"ipv6_prefix": syntax.Int(&ip.IPv6Prefix, 1),
	})
	if err != nil {
		return err
	}
	return lines.Place(ip.Validate())
}

// Validate checks the prefixes.
func (ip *IP) Validate() error {
	if ip.IPv4Prefix < 0 || ip.IPv4Prefix > 32 {
		return syntax.Mistakef("ipv4_prefix", "must be from 1 to 32, not %d", ip.IPv4Prefix)
	}
	if ip.IPv6Prefix < 0 || ip.IPv6Prefix > 128 {
		return syntax.Mistakef("ipv6_prefix", "must be from 1 to 128, not %d", ip.IPv6Prefix)
	}
	return nil
}

// Resolve implements [Resolver]. Clients with no address, as on a Unix socket,
// share the key "unknown".
func (ip *IP) Resolve(r *http.Request) (Key, error) {
	return Key{ipSource, cmp.Or(ip.group(client.Address(r)), unknownClient)}, nil
}

// Describe implements [Describer].
func (*IP) Describe() Description {
	return Description{Placeholders: []string{placeholder.ClientIP}, Source: ipSource, NeverMissing: true}
}

// KeyOf implements [Resolver]. It takes an address, or the network that holds one.
func (ip *IP) KeyOf(values []string) Key {
	if len(values) != 1 || ip.group(values[0]) == "" {
		return Key{}
	}
	return Key{ipSource, ip.group(values[0])}
}

const unknownClient = "unknown"

// group returns the one spelling of the client that an address or a network
// belongs to, or "" for other text.
func (ip *IP) group(text string) string {
	address, err := netip.ParseAddr(text)
	if err == nil && address.Is4() && ip.IPv4Prefix%32 == 0 || text == unknownClient {
		return text
	}
	if err == nil {
		return ip.groupOf(address)
	}
	network, err := netip.ParsePrefix(text)
	if err != nil || network.Bits() < ip.bits(network.Addr()) {
		return "" // it may be a network of many clients
	}
	return ip.groupOf(network.Addr())
}

func (ip *IP) bits(address netip.Addr) int {
	if address.Is4() {
		return cmp.Or(ip.IPv4Prefix, 32)
	}
	return cmp.Or(ip.IPv6Prefix, 64)
}

func (ip *IP) groupOf(address netip.Addr) string {
	address = client.Unwrap(address.WithZone(""))
	if bits := ip.bits(address); bits < address.BitLen() {
		return netip.PrefixFrom(address, bits).Masked().String()
	}
	return address.String()
}

var (
	_ Resolver              = (*IP)(nil)
	_ caddy.Validator       = (*IP)(nil)
	_ caddyfile.Unmarshaler = (*IP)(nil)
)
