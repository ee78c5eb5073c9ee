// Package routes tells a handler where it stands among Caddy's routes: in which
// site, under which matchers, and before which other handlers.
package routes

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// Tree is the routes of all servers.
type Tree struct {
	Limiters []*Handler // the ratelimit_engine handlers, in the order in which each server loads them

	unclaimed map[limiterID][]*Handler
}

type limiterID struct {
	server    *caddyhttp.Server
	firstRule string
}

// Handler is one handler in a route.
type Handler struct {
	Kind string
	config

	raw      json.RawMessage
	outputs  map[string][]string // of map and vars: each placeholder, and those it is made of
	route    *route
	index    int
	children []*list
}

// config is what is needed of any kind of handler's JSON.
type config struct {
	Rules []struct{ Name string } // ratelimit_engine

	Routes         caddyhttp.RouteList // subroute
	Errors         *caddyhttp.HTTPErrorConfig
	HandleResponse []caddyhttp.ResponseHandler `json:"handle_response"` // reverse_proxy, intercept

	Name     string                    // invoke
	Request  struct{ Set http.Header } // headers
	Response struct {
		Deferred bool
		Require  json.RawMessage
	} // headers
	Defaults []string // map
	Mappings []struct{ Outputs json.RawMessage }
}

type route struct {
	group    string
	terminal bool
	matchers caddyhttp.RawMatcherSets
	handlers []*Handler
	scope    func() *scope // worked out on first use, since most configs never need it

	list  *list
	index int
}

type list struct {
	routes []*route
	server *server

	parents []*Handler // the one that holds it, or those that invoke it
	name    string     // of a named route
}

func (l *list) isErrorRoutes() bool { return l == l.server.errors }

type server struct {
	*caddyhttp.Server
	wrappers
	main, errors *list
	invokes      []*Handler
	outputs      map[string]bool // of all its map and vars handlers
	copies       map[string]bool // the outputs that can hold a part of a request
	bodyPaths    []string
}

// Load walks the servers. The first limiter of a config must call it, from its
// Provision: Caddy lets go of a route's JSON once that has loaded.
func Load(ctx caddy.Context) *Tree {
	t := &Tree{unclaimed: map[limiterID][]*Handler{}}
	module, _ := ctx.AppIfConfigured("http") // it is missing only if another app runs the handler
	app, _ := module.(*caddyhttp.App)
	if app == nil {
		return t
	}
	for _, name := range slices.Sorted(maps.Keys(app.Servers)) {
		s := &server{Server: app.Servers[name], outputs: map[string]bool{}, copies: map[string]bool{}}
		s.main = t.addList(s, s.Routes)
		if s.Errors != nil {
			s.errors = t.addList(s, s.Errors.Routes)
		}
		named := map[string]*list{}
		for _, name := range slices.Sorted(maps.Keys(s.NamedRoutes)) {
			if route := s.NamedRoutes[name]; route != nil {
				named[name] = t.addList(s, caddyhttp.RouteList{*route})
				named[name].name = name
			}
		}
		for _, invoke := range s.invokes {
			if l := named[invoke.Name]; l != nil {
				invoke.children, l.parents = []*list{l}, append(l.parents, invoke)
			}
		}
	}
	return t
}

// Claim returns the place of the limiter that is being provisioned, or nil if
// it is within a plug-in whose routes cannot be seen. Caddy provisions named
// routes in any order, so there hasConfig must tell which JSON is that limiter's.
func (t *Tree) Claim(server *caddyhttp.Server, firstRule string, hasConfig func(json.RawMessage) bool) *Handler {
	id := limiterID{server, firstRule}
	queue := t.unclaimed[id]
	if len(queue) == 0 {
		return nil
	}
	if routes := queue[0].enclosing(); routes[len(routes)-1].list.name != "" {
		at := max(0, slices.IndexFunc(queue, func(h *Handler) bool { return hasConfig(h.raw) }))
		queue[0], queue[at] = queue[at], queue[0]
	}
	t.unclaimed[id] = queue[1:]
	return queue[0]
}

func (t *Tree) addList(s *server, routes caddyhttp.RouteList) *list {
	l := &list{server: s}
	for i := range routes {
		from := &routes[i]
		r := &route{group: from.Group, terminal: from.Terminal, matchers: rawMatchers(from.MatcherSetsRaw, from.MatcherSets), list: l, index: i}
		r.scope = sync.OnceValue(func() *scope { return scopeOf(r.matchers) })
		l.routes = append(l.routes, r)
		for _, raw := range from.HandlersRaw {
			var kind struct{ Handler string }
			_ = json.Unmarshal(raw, &kind) // Caddy reports what is wrong with it
			t.addHandler(r, kind.Handler, raw, nil)
		}
		for _, loaded := range from.Handlers {
			raw, _ := json.Marshal(loaded) // it came from JSON
			t.addHandler(r, caddy.GetModuleName(loaded), raw, loaded)
		}
	}
	return l
}

func (t *Tree) addHandler(r *route, kind string, raw json.RawMessage, loaded caddyhttp.MiddlewareHandler) {
	h, s := &Handler{Kind: kind, raw: raw, route: r, index: len(r.handlers)}, r.list.server
	r.handlers = append(r.handlers, h)
	_ = json.Unmarshal(raw, &h.config) // another kind may use these names for other things
	switch loaded := loaded.(type) {   // whose inner routes are no longer JSON
	case *caddyhttp.Subroute:
		h.Routes, h.Errors = loaded.Routes, loaded.Errors
	case *reverseproxy.Handler:
		h.HandleResponse = loaded.HandleResponse
	}

	s.note(h)
	s.noteBodyPaths(h)
	switch kind {
	case "ratelimit_engine":
		if len(h.Rules) > 0 {
			id := limiterID{s.Server, h.Rules[0].Name}
			t.Limiters, t.unclaimed[id] = append(t.Limiters, h), append(t.unclaimed[id], h)
		}
	case "invoke":
		s.invokes = append(s.invokes, h)
	case "map", "vars":
		h.noteOutputs(raw)
	}

	inner := []caddyhttp.RouteList{h.Routes}
	if h.Errors != nil {
		inner = append(inner, h.Errors.Routes)
	}
	for _, response := range h.HandleResponse {
		inner = append(inner, response.Routes)
	}
	for _, routes := range inner {
		if len(routes) > 0 {
			l := t.addList(s, routes)
			h.children, l.parents = append(h.children, l), []*Handler{h}
		}
	}
}
