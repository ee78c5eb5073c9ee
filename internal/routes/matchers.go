package routes

import (
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
)

// rawMatchers returns matchers as JSON, whether or not they have been loaded.
func rawMatchers(raw caddyhttp.RawMatcherSets, loaded caddyhttp.MatcherSets) caddyhttp.RawMatcherSets {
	if len(raw) > 0 {
		return raw
	}
	for _, set := range loaded {
		modules := caddy.ModuleMap{}
		for _, matcher := range set {
			config := matcher
			if not, ok := matcher.(*caddyhttp.MatchNot); ok {
				config = rawMatchers(nil, not.MatcherSets)
			}
			modules[caddy.GetModuleName(matcher)], _ = json.Marshal(config) // it came from JSON
		}
		raw = append(raw, modules)
	}
	return raw
}

// Describe writes matchers much as a Caddyfile has them, leaving one kind out.
func Describe(sets caddyhttp.RawMatcherSets, but string) string {
	var alternatives []string
	for _, set := range sets {
		var parts []string
		for _, kind := range slices.Sorted(maps.Keys(set)) {
			if kind != but {
				parts = append(parts, kind+" "+describeConfig(kind, set[kind]))
			}
		}
		if len(parts) > 0 {
			alternatives = append(alternatives, strings.Join(parts, " and "))
		}
	}
	if len(alternatives) > 1 {
		return "(" + strings.Join(alternatives, " or ") + ")"
	}
	return strings.Join(alternatives, "")
}

func describeConfig(kind string, config json.RawMessage) string {
	var negated caddyhttp.RawMatcherSets
	if kind == "not" && json.Unmarshal(config, &negated) == nil {
		return Describe(negated, "")
	}
	var words []string
	if json.Unmarshal(config, &words) == nil {
		return strings.Join(words, " ")
	}
	compact, _ := json.Marshal(config) // it is valid JSON
	return string(compact)
}

// quotedWord finds what may be a header's name in an expression.
var quotedWord = regexp.MustCompile(`['"]([\w-]+)\\?['"]`)

// InputsOf returns the placeholders that some matchers may read, with those that stand for the
// headers and variables they look at. It goes by their JSON, since a matcher cannot be asked.
func InputsOf(sets ...caddy.ModuleMap) (names []string) {
	for _, set := range sets {
		for kind, config := range set {
			var fields map[string]json.RawMessage
			var negated caddyhttp.RawMatcherSets
			_ = json.Unmarshal(config, &fields) // only some are objects
			switch kind {
			case "not":
				_ = json.Unmarshal(config, &negated) // Caddy reports what is wrong with it
				names = append(names, InputsOf(negated...)...)
			case "header", "header_regexp":
				for name := range fields {
					names = append(names, placeholder.Header+name)
				}
			case "vars", "vars_regexp":
				for name := range fields {
					if !strings.HasPrefix(name, "{") { // a placeholder is found below
						names = append(names, "http.vars."+name)
					}
				}
			case "query":
				for name := range fields {
					names = append(names, placeholder.Query+name)
				}
			case "expression":
				if text := string(config); strings.Contains(text, "header(") || strings.Contains(text, "header_regexp(") {
					for _, match := range quotedWord.FindAllStringSubmatch(text, -1) {
						names = append(names, placeholder.Header+match[1])
					}
				}
			}
			names = append(names, placeholder.In(string(config))...)
		}
	}
	return names
}
