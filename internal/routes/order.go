package routes

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
)

// OutputsOf returns the placeholders that a map or vars handler sets, and what it makes each of.
func OutputsOf(kind string, raw json.RawMessage) map[string][]string {
	outputs := map[string][]string{}
	if kind == "map" {
		var config struct{ Destinations []string }
		_ = json.Unmarshal(raw, &config) // Caddy reports what is wrong with it
		for _, destination := range config.Destinations {
			outputs[strings.Trim(destination, "{}")] = placeholder.In(string(raw))
		}
		return outputs
	}
	var vars map[string]json.RawMessage
	_ = json.Unmarshal(raw, &vars) // likewise
	for name, value := range vars {
		outputs["http.vars."+name] = placeholder.In(string(value))
	}
	return outputs
}

func (h *Handler) noteOutputs(raw json.RawMessage) {
	h.outputs = OutputsOf(h.Kind, raw)
	copies := h.Kind != "map" || strings.Contains(strings.Join(h.Defaults, ""), "{")
	for _, mapping := range h.Mappings {
		copies = copies || bytes.ContainsAny(mapping.Outputs, "{$")
	}
	for name := range h.outputs {
		s := h.route.list.server
		s.outputs[name], s.copies[name] = true, s.copies[name] || copies
	}
}

// IsConstant reports whether a placeholder only takes values that are written out in a map.
func (h *Handler) IsConstant(name string) bool {
	return h.IsMapped(name) && !h.route.list.server.copies[name]
}

// IsMapped reports whether any map or vars handler of the server sets a placeholder.
func (h *Handler) IsMapped(name string) bool { return h.route.list.server.outputs[name] }

// Sources returns a placeholder, and all that earlier map and vars handlers make it of.
func (h *Handler) Sources(name string) []string {
	names := []string{name}
	for i := 0; i < len(names); i++ {
		if !h.IsMapped(names[i]) {
			continue
		}
		h.follows(func(other *Handler) bool {
			for _, source := range other.outputs[names[i]] {
				if !slices.Contains(names, source) {
					names = append(names, source)
				}
			}
			return false
		}, map[*list]bool{})
	}
	return names
}

// FollowsLimiter reports whether another limiter can have run before this one.
func (h *Handler) FollowsLimiter() bool {
	return h.follows(func(other *Handler) bool { return other.Kind == h.Kind }, map[*list]bool{})
}

const (
	authPrefix     = "http.auth."
	upstreamPrefix = "http.reverse_proxy.header."
)

// CheckOrder fails if authentication sets a placeholder only after the limiter has run.
func (h *Handler) CheckOrder(name string) error {
	var sets func(*Handler) bool
	what, setter, result := "{"+name+"}", "forward_auth", "it is always missing"
	switch header, isHeader := strings.CutPrefix(name, placeholder.Header); {
	case strings.HasPrefix(name, authPrefix):
		sets, setter = func(other *Handler) bool { return other.Kind == "authentication" }, "basic_auth"
	case strings.HasPrefix(name, upstreamPrefix):
		sets = func(other *Handler) bool { return other.Kind == "reverse_proxy" && len(other.HandleResponse) > 0 }
	case isHeader:
		what, result = "the header "+header, "a client can send its own"
		sets = func(other *Handler) bool { return other.copiesToRequest(header) }
	default:
		return nil
	}
	if !h.comesTooEarly(sets, false, false, nil) {
		return nil
	}
	return fmt.Errorf("reads %s, but authentication sets that only after the limiter has run, so %s. "+
		"Write authentication, the limiter and the content handler in one route, which keeps their order:\n"+
		"route {\n\t%s ...\n\tratelimit_engine ...\n\treverse_proxy ...\n}", what, result, setter)
}

// copiesToRequest reports whether a handler sets a request header from what authentication has found.
func (h *Handler) copiesToRequest(header string) bool {
	for name, values := range h.Request.Set {
		text := strings.Join(values, "")
		if http.CanonicalHeaderKey(name) == http.CanonicalHeaderKey(header) &&
			(strings.Contains(text, "{"+upstreamPrefix) || strings.Contains(text, "{"+authPrefix)) {
			return h.Kind == "headers"
		}
	}
	return false
}

// comesTooEarly reports whether there is a way to this handler on which a wanted
// one comes after it, and none before. Going outwards, foundLater says that
// one comes after, and ended that a terminal route lets nothing else follow.
func (h *Handler) comesTooEarly(wanted func(*Handler) bool, foundLater, ended bool, way []*list) bool {
	l := h.route.list
	if slices.Contains(way, l) {
		return false // named routes can invoke each other
	}
	foundLater = foundLater || !ended && h.inList(later, wanted)
	tooEarly := slices.ContainsFunc(l.parents, func(parent *Handler) bool {
		return !wanted(parent) && parent.comesTooEarly(wanted, foundLater, ended || h.route.terminal, append(way, l))
	})
	if len(l.parents) == 0 && foundLater {
		tooEarly = !l.isErrorRoutes() || !l.server.main.holds(wanted, map[*list]bool{})
	}
	return tooEarly && !h.inList(earlier, wanted)
}

// follows reports whether a request can meet a wanted handler before this one.
func (h *Handler) follows(wanted func(*Handler) bool, left map[*list]bool) bool {
	l := h.route.list
	if h.inList(earlier, wanted) || l.isErrorRoutes() && l.server.main.holds(wanted, map[*list]bool{}) {
		return true
	}
	repeated := left[l]
	left[l] = true
	return !repeated && slices.ContainsFunc(l.parents, func(parent *Handler) bool { return parent.follows(wanted, left) })
}

type direction int

const (
	earlier direction = -1
	later   direction = 1
)

// inList reports whether a request can meet a wanted handler before or after this one, within its list of routes.
func (h *Handler) inList(d direction, wanted func(*Handler) bool) bool {
	r, routes, entered := h.route, h.route.list.routes, map[*list]bool{}
	for i := h.index + int(d); i >= 0 && i < len(r.handlers); i += int(d) {
		if r.handlers[i].holds(wanted, entered) {
			return true
		}
	}
	for i := r.index + int(d); i >= 0 && i < len(routes) && (d == earlier || !r.terminal); i += int(d) {
		other := routes[i]
		excluded := d == earlier && other.terminal || other.group != "" && other.group == r.group || r.scope().excludes(other.scope())
		if !excluded && other.holds(wanted, entered) {
			return true
		}
	}
	return false
}

func (h *Handler) holds(wanted func(*Handler) bool, entered map[*list]bool) bool {
	return wanted(h) || slices.ContainsFunc(h.children, func(l *list) bool { return l.holds(wanted, entered) })
}

func (r *route) holds(wanted func(*Handler) bool, entered map[*list]bool) bool {
	return slices.ContainsFunc(r.handlers, func(h *Handler) bool { return h.holds(wanted, entered) })
}

func (l *list) holds(wanted func(*Handler) bool, entered map[*list]bool) bool {
	if entered[l] {
		return false
	}
	entered[l] = true
	return slices.ContainsFunc(l.routes, func(r *route) bool { return r.holds(wanted, entered) })
}
