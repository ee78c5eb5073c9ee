package routes

import (
	"encoding/json"
	"slices"
	"strings"
)

// enclosing returns the routes that a handler is within, the innermost first. It stops at a named route.
func (h *Handler) enclosing() (routes []*route) {
	for r := h.route; ; r = r.list.parents[0].route {
		if routes = append(routes, r); len(r.list.parents) == 0 || r.list.name != "" {
			return routes
		}
	}
}

// Hosts returns those of the nearest host matcher, or "&(name)" within a named
// route. It returns none for a site that takes any host.
func (h *Handler) Hosts() (hosts []string) {
	for _, r := range h.enclosing() {
		for _, set := range r.matchers {
			var these []string
			_ = json.Unmarshal(set["host"], &these) // most have none
			for _, host := range these {
				hosts = append(hosts, strings.ToLower(host))
			}
		}
		if len(hosts) > 0 {
			break
		}
		if r.list.name != "" {
			return []string{"&(" + r.list.name + ")"}
		}
	}
	return hosts
}

// Addresses returns those on which the handler's server listens.
func (h *Handler) Addresses() []string { return h.route.list.server.Listen }

// MatcherInputs is [InputsOf] for the matchers that a request must pass to reach the handler.
func (h *Handler) MatcherInputs() (names []string) {
	for _, r := range h.enclosing() {
		names = append(names, InputsOf(r.matchers...)...)
	}
	return names
}

// ExcludesGET reports whether the handler's own matcher surely keeps a GET of a path from it.
func (h *Handler) ExcludesGET(path string) bool {
	return h.route.scope().excludes(&scope{paths: []string{strings.ToLower(path)}, methods: []string{"get"}})
}

// Describe returns the conditions under which a request reaches the handler, but for its host.
func (h *Handler) Describe() (conditions []string) {
	for _, r := range slices.Backward(h.enclosing()) {
		if r.list.isErrorRoutes() {
			conditions = append(conditions, "handle_errors")
		}
		if text := Describe(r.matchers, "host"); text != "" {
			conditions = append(conditions, text)
		}
	}
	return conditions
}
