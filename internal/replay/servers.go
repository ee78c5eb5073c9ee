package replay

import (
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/accesslog"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/reload"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/request"
)

// server is one of the config's, loaded and never started.
type server struct {
	*caddyhttp.Server
	addresses         []caddy.NetworkAddress
	hosts             caddyhttp.MatchHost
	takesAnyHost      bool
	trustsProxies     bool
	takesLoggedClient bool
	isHTTPS           bool
	filters           logFilters
}

// servers finds the server that a logged request came to.
type servers struct {
	all   []*server
	sites []string // a host of each

	known map[siteID]*server
}

type siteID struct {
	host  string
	isTLS bool
}

// maxKnownHosts bounds servers.known, since clients can send any host.
const maxKnownHosts = 10_000

// warningsOnly lets the limiter's hints through, which are as true of a replay as of a server.
var warningsOnly = caddy.CustomLog{
	BaseLog: caddy.BaseLog{Level: "WARN"},
	Include: []string{"ratelimit_engine", "http.handlers.ratelimit_engine", "http.ratelimit_engine"},
}

// load provisions the config's servers, and starts the limiter's app alone.
func (c *config) load(clock *scheduler, witness request.Witness) (_ *servers, unload func(), _ error) {
	ctx, err := caddy.ProvisionContext(&caddy.Config{Logging: &caddy.Logging{Logs: map[string]*caddy.CustomLog{"default": new(warningsOnly)}}})
	if err != nil {
		return nil, func() {}, err
	}
	ctx = ctx.WithValue(reload.ClockKey, clock)
	ctx, unload = caddy.NewContext(ctx.WithValue(request.WitnessKey, witness))
	limiter, err := ctx.LoadModuleByID("ratelimit_engine", c.limiter)
	if err != nil {
		return nil, unload, err
	}
	app, err := ctx.LoadModuleByID("http", encode(object{"servers": encode(c.servers)}))
	if err != nil {
		return nil, unload, err
	}
	found := &servers{known: map[siteID]*server{}}
	for _, name := range slices.Sorted(maps.Keys(c.servers)) {
		s := &server{Server: app.(*caddyhttp.App).Servers[name], takesLoggedClient: slices.Contains(c.takesLoggedClient, name), filters: c.filters}
		if err := found.add(ctx, s, c.servers[name]); err != nil {
			return nil, unload, err
		}
	}
	return found, unload, limiter.(caddy.App).Start()
}

func (all *servers) add(ctx caddy.Context, s *server, config object) error {
	s.trustsProxies = config["trusted_proxies"] != nil || config["trusted_proxies_unix"] != nil
	for _, listen := range s.Listen {
		address, _ := caddy.ParseNetworkAddress(listen) // Caddy has checked it
		s.addresses = append(s.addresses, address)
	}
	routes, port := get[[]object](config, "routes"), ""
	if len(s.addresses) > 0 {
		port = strconv.Itoa(int(s.addresses[0].StartPort))
	}
	for _, route := range routes[:max(0, len(routes)-1)] { // the last is a stand-in
		var hosts []string
		for _, set := range get[[]object](route, "match") {
			hosts = append(hosts, get[[]string](set, "host")...)
		}
		site := "localhost"
		if s.takesAnyHost = s.takesAnyHost || len(hosts) == 0; len(hosts) > 0 {
			site = strings.ReplaceAll(hosts[0], "*", "www")
		}
		s.hosts = append(s.hosts, hosts...)
		if site = net.JoinHostPort(site, port); !slices.Contains(all.sites, site) {
			all.sites = append(all.sites, site)
		}
	}
	s.isHTTPS, s.hosts = s.listensOn(caddyhttp.DefaultHTTPSPort), slices.Compact(slices.Sorted(slices.Values(s.hosts)))
	all.all = append(all.all, s)
	return s.hosts.Provision(ctx)
}

func (s *server) listensOn(port uint) bool {
	return slices.ContainsFunc(s.addresses, func(a caddy.NetworkAddress) bool { return a.StartPort <= port && port <= a.EndPort })
}

// onlySite returns the host for a log that has none.
func (all *servers) onlySite() (string, error) {
	if len(all.sites) != 1 {
		return "", fmt.Errorf("the log does not say which host a request was for, and the config has %d sites: name one with --host", len(all.sites))
	}
	return strings.TrimSuffix(strings.TrimSuffix(all.sites[0], ":443"), ":80"), nil
}

// find returns nil if the request would have met no site.
func (all *servers) find(e *accesslog.Entry) *server {
	id := siteID{e.Host, e.IsTLS || e.Format != accesslog.Caddy}
	s, known := all.known[id]
	if !known {
		if s = all.choose(id); len(all.known) < maxKnownHosts {
			all.known[siteID{strings.Clone(id.host), id.isTLS}] = s
		}
	}
	if s != nil && s.isHTTPS && !id.isTLS && e.Status == http.StatusPermanentRedirect {
		return nil // automatic HTTPS has redirected it before any route
	}
	return s
}

// choose prefers a server on the request's port, and then one that names its host. The log may be from another setup.
func (all *servers) choose(id siteID) (best *server) {
	port := uint64(caddyhttp.DefaultHTTPPort)
	if id.isTLS {
		port = caddyhttp.DefaultHTTPSPort
	}
	if _, text, err := net.SplitHostPort(id.host); err == nil {
		port, _ = strconv.ParseUint(text, 10, 16) // any other text is no server's port
	}
	r, bestRank := caddyhttp.PrepareRequest(&http.Request{Host: id.host, URL: new(url.URL)}, caddy.NewReplacer(), nil, nil), 0
	for _, s := range all.all {
		rank := 0
		if named, _ := s.hosts.MatchWithError(r); named { // it never fails
			rank = 2
		} else if s.takesAnyHost {
			rank = 1
		}
		if rank > 0 && s.listensOn(uint(port)) {
			rank += 2
		}
		if rank > bestRank {
			best, bestRank = s, rank
		}
	}
	return best
}
