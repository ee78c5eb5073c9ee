package routes

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"golang.org/x/net/idna"
)

// scope is what is surely known of the requests that a route takes. An empty field says nothing.
type scope struct {
	paths, hosts, methods []string // patterns in lower case, of which each request fits one

	is, isNot string // the matchers as text, and those that they negate
}

func scopeOf(sets caddyhttp.RawMatcherSets) *scope {
	s := &scope{paths: patterns(sets, "path"), hosts: patterns(sets, "host"), methods: patterns(sets, "method"), is: Describe(sets, "")}
	var negated caddyhttp.RawMatcherSets
	if len(sets) == 1 && json.Unmarshal(sets[0]["not"], &negated) == nil {
		s.isNot = Describe(negated, "")
	}
	return s
}

// patterns returns those of one kind of matcher, or none if a set lacks it.
func patterns(sets caddyhttp.RawMatcherSets, kind string) (all []string) {
	for _, set := range sets {
		var these []string
		if json.Unmarshal(set[kind], &these) != nil {
			return nil
		}
		for _, pattern := range these {
			if kind == "host" {
				if ascii, err := idna.ToASCII(pattern); err == nil {
					pattern = ascii // as Caddy spells it once the matcher has loaded
				}
			}
			all = append(all, strings.ToLower(pattern))
		}
	}
	return all
}

// excludes reports whether surely no request is in both scopes.
func (s *scope) excludes(other *scope) bool {
	return s.isNot != "" && s.isNot == other.is || other.isNot != "" && other.isNot == s.is ||
		disjoint(s.paths, other.paths, pathsMayMeet) || disjoint(s.hosts, other.hosts, namesMayMeet) || disjoint(s.methods, other.methods, namesMayMeet)
}

func disjoint(ours, theirs []string, mayMeet func(a, b string) bool) bool {
	return len(ours) > 0 && len(theirs) > 0 && !slices.ContainsFunc(ours, func(a string) bool {
		return slices.ContainsFunc(theirs, func(b string) bool { return mayMeet(a, b) })
	})
}

func pathsMayMeet(a, b string) bool {
	fixedStart := func(pattern string) string { return pattern[:strings.IndexAny(pattern+"*", `*?[{%\`)] }
	a, b = fixedStart(a), fixedStart(b)
	return strings.HasPrefix(a, b) || strings.HasPrefix(b, a)
}

func namesMayMeet(a, b string) bool {
	return a == b || strings.ContainsAny(a, "*{") || strings.ContainsAny(b, "*{")
}
