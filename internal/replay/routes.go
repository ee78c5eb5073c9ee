package replay

import (
	"encoding/json"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/routes"
)

// This file takes out of a server all that listens, dials or needs a secret.

// serverFields are those that say where a request goes.
var serverFields = []string{
	"listen", "routes", "errors", "named_routes", "trusted_proxies", "trusted_proxies_strict", "trusted_proxies_unix",
	"client_ip_headers", "expected_underscore_headers", "expected_dot_headers",
}

func (c *config) server(name string, s object) object {
	maps.DeleteFunc(s, func(name string, _ json.RawMessage) bool { return !slices.Contains(serverFields, name) })
	if source := get[string](get[object](s, "trusted_proxies"), "source"); source != "" && source != "static" {
		delete(s, "trusted_proxies")
		c.takesLoggedClient = append(c.takesLoggedClient, name)
		c.note("The trusted proxies come from %s, so the log's client_ip was taken as the client.", source)
	}
	c.editRoutes(s, false)
	edit(s, "named_routes", func(named map[string]object) map[string]object {
		for _, name := range slices.Sorted(maps.Keys(named)) {
			c.route(named[name], true)
		}
		return named
	})
	// Whatever has answered a request, the log tells how.
	edit(s, "routes", func(routes []object) []object {
		for _, route := range routes {
			if get[bool](route, "terminal") {
				route["handle"] = encode(append(get[[]object](route, "handle"), standInFor(answering)))
			}
		}
		return append(routes, object{"handle": encode([]object{standInFor(answering)})})
	})
	s["automatic_https"], s["read_idle_timeout"], s["write_idle_timeout"] = json.RawMessage(`{"disable": true}`), encode(-1), encode(-1)
	return s
}

// editRoutes edits those of a server or a subroute. limiterFollows is true if one can come after them.
func (c *config) editRoutes(owner object, limiterFollows bool) {
	edit(owner, "routes", func(routes []object) (edited []object) {
		lastLimiter := -1
		for i, route := range routes {
			if mayLimit(route) {
				lastLimiter = i
			}
		}
		for i, route := range routes {
			follows := limiterFollows || i < lastLimiter
			c.route(route, follows && !get[bool](route, "terminal"))
			if mayLimit(route) || follows && changesCourse(route) {
				edited = append(edited, c.probes(route)...)
			}
			edited = append(edited, route)
		}
		return edited
	})
	edit(owner, "errors", func(errors object) object {
		c.editRoutes(errors, limiterFollows)
		return errors
	})
}

var limiterOrInvoke = regexp.MustCompile(`"handler":\s*"(ratelimit_engine|invoke)"`)

func mayLimit(route object) bool { return limiterOrInvoke.Match(route["handle"]) }

// changesCourse is false for an edited route that at most sets headers of the response.
func changesCourse(route object) bool {
	return route["group"] != nil || slices.ContainsFunc(get[[]object](route, "handle"), func(h object) bool {
		return get[string](h, "handler") != "headers" || h["request"] != nil
	})
}

// probes returns a route for each of a route's matcher sets that reads placeholders or headers.
// It has the set's other matchers, and finds out whether the log has what those read.
func (c *config) probes(route object) (probes []object) {
	for _, set := range get[[]object](route, "match") {
		var reads []string
		maps.DeleteFunc(set, func(kind string, config json.RawMessage) bool {
			inputs := routes.InputsOf(caddy.ModuleMap{kind: config})
			reads = append(reads, inputs...)
			return len(inputs) > 0
		})
		for i := 0; i < len(reads); i++ {
			reads = append(reads, slices.DeleteFunc(slices.Clone(c.madeOf[reads[i]]), func(name string) bool { return slices.Contains(reads, name) })...)
		}
		if len(reads) > 0 {
			probe := standInFor(probing)
			probe["reads"] = encode(slices.Sorted(slices.Values(reads)))
			probes = append(probes, object{"match": encode([]object{set}), "handle": encode([]object{probe})})
		}
	}
	return probes
}

func (c *config) route(route object, limiterFollows bool) {
	edit(route, "match", c.matchers)
	edit(route, "handle", func(handlers []object) []object {
		for i := range handlers {
			handlers[i] = c.handler(handlers[i], limiterFollows || limiterOrInvoke.Match(encode(handlers[i+1:])))
		}
		return slices.DeleteFunc(handlers, func(h object) bool { return h == nil })
	})
}

// handler returns what takes a handler's place, or nil.
func (c *config) handler(h object, limiterFollows bool) object {
	switch kind := get[string](h, "handler"); kind {
	case "map", "vars":
		for name, sources := range routes.OutputsOf(kind, encode(h)) {
			c.madeOf[name] = append(c.madeOf[name], sources...)
		}
		return h
	case "rewrite", "headers", "invoke", "error":
		return h
	case "subroute":
		c.editRoutes(h, limiterFollows)
		return h
	case "ratelimit_engine":
		return c.limiterHandler(h)
	case "reverse_proxy":
		if get[string](get[object](h, "rewrite"), "method") == http.MethodGet && h["handle_response"] != nil {
			return forwardAuth(h)
		}
		return standInFor(proxying)
	case "file_server":
		return standInFor(servingFiles)
	case "authentication":
		return standInFor(authenticating)
	case "static_response", "metrics":
		return standInFor(answering)
	case "log_append":
		if get[string](h, "value") == "{http.ratelimit.waited}" {
			c.log.WaitedField = get[string](h, "key")
		}
	case "encode", "templates", "push", "tracing", "timeouts", "intercept", "request_body", "acme_server":
	default:
		c.note("The handler %s was left out, as if it had passed every request on.", kind)
	}
	return nil
}

// forwardAuth returns the stand-in for forward_auth, which knows the headers that it would have set.
func forwardAuth(h object) object {
	var names []string
	var collect func(routes []object)
	collect = func(routes []object) {
		for _, route := range routes {
			for _, handler := range get[[]object](route, "handle") {
				names = slices.AppendSeq(names, maps.Keys(get[object](get[object](handler, "request"), "set")))
				collect(get[[]object](handler, "routes"))
			}
		}
	}
	for _, response := range get[[]object](h, "handle_response") {
		collect(get[[]object](response, "routes"))
	}
	s := standInFor(forwarding)
	s["sets"] = encode(names)
	return s
}

var builtInKeys = []string{"ip", "header", "bearer", "jwt", "global", "placeholder"}

func (c *config) limiterHandler(h object) object {
	edit(h, "jwt", func(jwt object) object {
		if !get[bool](jwt, "unverified") {
			c.note("The signatures of tokens were not checked.")
		}
		maps.DeleteFunc(jwt, func(name string, value json.RawMessage) bool {
			return name != "from" && (!slices.Contains([]string{"leeway", "issuer", "audience"}, name) || strings.Contains(string(value), "{"))
		})
		jwt["unverified"] = encode(true)
		return jwt
	})
	edit(h, "rules", func(rules []object) []object {
		for _, rule := range rules {
			edit(rule, "match", c.matchers)
			edit(rule, "cost", func(costs []object) []object {
				for _, cost := range costs {
					edit(cost, "match", c.matchers)
				}
				return costs
			})
			for _, key := range get[[]object](rule, "key") {
				c.keepsAllHeaders = c.keepsAllHeaders || !slices.Contains(builtInKeys, get[string](key, "resolver"))
			}
		}
		return rules
	})
	return h
}

// plainMatchers look at nothing but the request.
var plainMatchers = []string{
	"client_ip", "expression", "header", "header_regexp", "host", "method", "not", "path", "path_regexp",
	"protocol", "query", "remote_ip", "url_pattern", "vars", "vars_regexp",
}

func (c *config) matchers(sets []object) []object {
	for i, set := range sets {
		edit(set, "not", c.matchers)
		for _, kind := range slices.Sorted(maps.Keys(set)) {
			if kind == "file" {
				c.note("The matcher file, as in try_files, saw the files of this machine.")
			} else if !slices.Contains(plainMatchers, kind) {
				sets[i] = object{"not": json.RawMessage("[{}]")}
				c.note("The matcher %s cannot be replayed, and matched no request.", kind)
			}
		}
	}
	return sets
}
