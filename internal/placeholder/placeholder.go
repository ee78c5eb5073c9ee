// Package placeholder checks Caddy placeholders when a config is loaded.
package placeholder

import (
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/jsonpath"
)

// Names and prefixes of placeholders that this module treats specially.
const (
	ClientIP = "http.vars.client_ip"
	Header   = "http.request.header."
	Cookie   = "http.request.cookie."
	Query    = "http.request.uri.query."
	UserID   = "http.auth.user.id"
	JWT      = "jwt."
	Body     = "body."
)

var (
	pattern    = regexp.MustCompile(`\{[^{}\s]+\}`)
	shorthands = sync.OnceValue(httpcaddyfile.NewShorthandReplacer)

	// Caddy leaves these shorthands alone when the name after them holds a dot.
	dottedShorthands = strings.NewReplacer("{header.", "{"+Header, "{cookie.", "{"+Cookie, "{query.", "{"+Query)
)

// expand writes shorthands out. Caddy does so in site blocks only, not in JSON.
func expand(text string) string {
	segment := caddyfile.Segment{{Text: text}}
	shorthands().ApplyToSegment(&segment)
	return dottedShorthands.Replace(segment[0].Text)
}

// Split returns the full names of a text's placeholders, and the literal text
// before, between and after them.
func Split(text string) (names, literals []string, err error) {
	text = expand(text)
	literals = pattern.Split(text, -1)
	if strings.ContainsAny(strings.Join(literals, ""), "{}") {
		return nil, nil, fmt.Errorf("%q has a brace that is not part of a placeholder: write them as {name}", text)
	}
	for _, braced := range pattern.FindAllString(text, -1) {
		name := braced[1 : len(braced)-1]
		if lower := strings.ToLower(braced); lower != braced && expand(lower) != lower && !strings.Contains(name, ".") {
			name = strings.Trim(expand(lower), "{}") // a shorthand in another letter case
		}
		if path, isField := strings.CutPrefix(name, Body); isField {
			if err := jsonpath.Check(path); err != nil {
				return nil, nil, fmt.Errorf("%s: %w", braced, err)
			}
		}
		if strings.HasPrefix(name, "http.request.body.") {
			return nil, nil, fmt.Errorf("%s is not a placeholder: write {%s}", braced, strings.TrimPrefix(name, "http.request."))
		}
		if !exists(name) {
			return nil, nil, fmt.Errorf("%s is not a placeholder that Caddy has; the client's address is {client_ip}, and a header {header.Name}", braced)
		}
		names = append(names, name)
	}
	return names, literals, nil
}

// In returns the names of the placeholders in any text, JSON included.
func In(text string) (names []string) {
	for _, braced := range pattern.FindAllString(text, -1) {
		if !strings.Contains(braced, `"`) {
			names = append(names, braced[1:len(braced)-1])
		}
	}
	return names
}

// ResponseField returns the header or trailer that a placeholder names, or "".
func ResponseField(name string) string {
	for _, prefix := range []string{"http.response.header.", "http.response.trailer."} {
		if field, ok := strings.CutPrefix(name, prefix); ok {
			return http.CanonicalHeaderKey(field)
		}
	}
	return ""
}

// Single returns the full name of the placeholder that is the whole of a text.
func Single(text string) (string, error) {
	names, literals, err := Split(text)
	if err != nil {
		return "", err
	}
	if len(names) != 1 || strings.Join(literals, "") != "" {
		return "", fmt.Errorf("%q is not one placeholder: write one such as {header.X-Cost}, and combine values with map", text)
	}
	return names[0], nil
}

// exists is false for a name in Caddy's request namespace that Caddy does not
// know. Any other name may be provided by a handler.
func exists(name string) bool {
	switch name {
	case Header, Cookie, Query, JWT:
		return false
	case "http.request.uuid", "http.request.local", "http.request.local.host", "http.request.local.port":
		return true // these panic without a real connection
	}
	if !strings.HasPrefix(name, "http.request.") {
		return true
	}
	replacer := caddy.NewEmptyReplacer()
	caddyhttp.PrepareRequest(&http.Request{URL: new(url.URL), Header: http.Header{}}, replacer, nil, nil)
	_, known := replacer.Get(name)
	return known
}
