package routes

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/logging"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
)

// noteBodyPaths records the fields of a request's body that a handler or its route names.
func (s *server) noteBodyPaths(h *Handler) {
	for _, name := range append(placeholder.In(string(h.raw)), InputsOf(h.route.matchers...)...) {
		if path, ok := strings.CutPrefix(name, placeholder.Body); ok && !slices.Contains(s.bodyPaths, path) {
			s.bodyPaths = append(s.bodyPaths, path)
		}
	}
}

// BodyPaths returns the <path> of each {body.<path>} in the handler's server.
func (h *Handler) BodyPaths() []string { return h.route.list.server.bodyPaths }

// LogFields returns the log_append handlers that wait for this handler to return. Those
// with a matcher of their own may not have run, and are left out unless they log the limiter.
func (h *Handler) LogFields() (fields []logging.LogAppend) {
	ours := h.enclosing()
	h.follows(func(other *Handler) bool {
		var field logging.LogAppend
		if other.Kind != "log_append" || json.Unmarshal(other.raw, &field) != nil || field.Early ||
			strings.HasPrefix(field.Value, "{http.request.body") || strings.HasPrefix(field.Value, "{http.response.body") {
			return false
		}
		mayBeSkipped := slices.ContainsFunc(other.enclosing(), func(r *route) bool { return len(r.matchers) > 0 && !slices.Contains(ours, r) })
		if !mayBeSkipped || strings.HasPrefix(field.Value, "{http.ratelimit.") {
			fields = append(fields, field)
		}
		return false
	}, map[*list]bool{})
	return fields
}
