package routes

import "slices"

// wrappers says which handlers a server has that can get hold of a refusal.
type wrappers struct {
	catchesErrors bool // a subroute with error routes of its own
	intercepts    bool
	defersHeaders bool
}

func (w *wrappers) note(h *Handler) {
	w.catchesErrors = w.catchesErrors || h.Errors != nil && len(h.Errors.Routes) > 0
	w.intercepts = w.intercepts || h.Kind == "intercept"
	w.defersHeaders = w.defersHeaders || h.Kind == "headers" && (h.Response.Deferred || h.Response.Require != nil)
}

// MayMeetErrorRoutes reports whether an error route could take the handler's
// errors. Those for other hosts cannot.
func (h *Handler) MayMeetErrorRoutes() bool {
	s, enclosing := h.route.list.server, h.enclosing()
	return s.catchesErrors || s.errors != nil && slices.ContainsFunc(s.errors.routes, func(errorRoute *route) bool {
		return !slices.ContainsFunc(enclosing, func(r *route) bool {
			return disjoint(r.scope().hosts, errorRoute.scope().hosts, namesMayMeet)
		})
	})
}

// MayBeIntercepted reports whether intercept could replace a response that the handler writes.
func (h *Handler) MayBeIntercepted() bool { return h.route.list.server.intercepts }

// MayMeetDeferredHeaders reports whether a header directive could change a response that the handler writes.
func (h *Handler) MayMeetDeferredHeaders() bool { return h.route.list.server.defersHeaders }
