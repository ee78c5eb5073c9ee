package replay

import (
	"cmp"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/accesslog"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/meter"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/request"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

// gap is something that a rule needs and a log lacks.
type gap struct{ what, why string }

const (
	whyBody     = "no log has bodies"
	whyFormat   = "this format of log does not have that"
	whyFiltered = "a filter of the log has changed that"
	whyRedacted = "the log has it as REDACTED, or forward_auth sets it"
)

// gapIn returns what keeps a rule from being judged on a request, or the zero gap.
func gapIn(r *http.Request, rule *rules.Rule, claims []engine.Claim) gap {
	x := exchangeOf(r)
	found := x.doubt
	if len(claims) > 0 && strings.HasSuffix(keyresolvers.ParseKey(claims[0].Key).Source, "ip") && x.lacksAddress() { // also as a fallback
		found = cmp.Or(found, gap{"the client's address", whyFiltered})
	}
	for _, in := range rule.Inputs {
		// A token matters only through its claims, which are inputs of their own.
		if in.Option == "jwt" || in.Option == "key" && len(claims) > 0 && !wasTried(rule, in, &claims[0]) {
			continue
		}
		if g := x.gapInInput(r, in); g.what != "" {
			if in.Option == "match" || in.Option == rules.OwnMatcher {
				return g // it may match or not
			}
			found = cmp.Or(found, g)
		}
	}
	switch cost := rule.ResponseCost; {
	case found.what != "":
	case cost != nil && cost.Source.Kind&^meter.Bytes != 0:
		found = gap{"response_cost " + cost.Source.String(), whyBody}
	case slices.ContainsFunc(rule.Costs, func(c rules.Cost) bool { return c.Estimate != 0 }):
		found = gap{"cost tokens", whyBody}
	case rule.Policy.Leases() && x.Format != accesslog.Caddy:
		found = gap{"the duration of a request", whyFormat}
	default:
		return found
	}
	if matches, _ := rule.Matchers.AnyMatchWithError(r); !matches { // an error is the request's own
		return gap{}
	}
	return found
}

// wasTried is false for the input of a key that comes after the one which has resolved.
func wasTried(rule *rules.Rule, in rules.Input, claim *engine.Claim) bool {
	for _, resolver := range rule.Keys {
		describer, ok := resolver.(keyresolvers.Describer)
		if len(rule.Keys) == 1 || !ok {
			break
		}
		if d := describer.Describe(); slices.Contains(d.Placeholders, in.Placeholder) {
			break
		} else if d.Source == keyresolvers.ParseKey(claim.Key).Source {
			return false
		}
	}
	return true
}

func (x *exchange) gapInInput(r *http.Request, in rules.Input) gap {
	for _, name := range in.Sources {
		if why := x.lacks(r, name, in); why != "" {
			return gap{"{" + name + "}", why}
		}
	}
	return gap{}
}

// lacks returns why the log does not tell a placeholder's value, or "".
func (x *exchange) lacks(r *http.Request, name string, in rules.Input) (why string) {
	hasPrefix := func(prefix string) bool { return strings.HasPrefix(name, prefix) }
	isKey, replacer := in.Option == "key" && name == in.Placeholder, r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	switch {
	case name == placeholder.ClientIP || name == "http.request.remote.host":
		return when(x.lacksAddress(), whyFiltered)
	case hasPrefix(placeholder.Header):
		return x.lacksHeader(r, http.CanonicalHeaderKey(name[len(placeholder.Header):]), isKey)
	case hasPrefix(placeholder.Query):
		value := r.URL.Query().Get(name[len(placeholder.Query):])
		return when(value == accesslog.Redacted || x.server.filters.changes(placeholder.Query, name[len(placeholder.Query):], value, isKey), whyFiltered)
	case hasPrefix("env.") || hasPrefix("file."):
		value, _ := replacer.GetString(name)
		return when(value == "", "it is not set on this machine")
	case name == placeholder.UserID && x.server.filters.changes(placeholder.UserID, "", x.User, isKey):
		return whyFiltered
	case hasPrefix(placeholder.Cookie):
		return x.lacksHeader(r, "Cookie", false)
	case hasPrefix(placeholder.JWT):
		return x.lacksHeader(r, request.TokenHeader(r), false)
	case hasPrefix(placeholder.Body) || hasPrefix("http.request.body"):
		return when(r.Method != http.MethodGet && r.Method != http.MethodHead, whyBody)
	case hasPrefix("http.response."):
		return x.lacksResponseHeader(placeholder.ResponseField(name))
	case name == placeholder.UserID && x.User == "" && x.Status == http.StatusTooManyRequests:
		return "it was refused then, before its user was known"
	case hasPrefix("http.request.tls.") || hasPrefix("http.request.local") || hasPrefix("http.reverse_proxy.") || hasPrefix("http.auth.") && name != placeholder.UserID:
		return "the log does not have that"
	case in.Guessed || hasPrefix("http.request.") || hasPrefix("http.regexp."):
		return ""
	}
	_, known := replacer.Get(name)
	return when(!known, "nothing in the replay has set it")
}

func when(applies bool, why string) string {
	if applies {
		return why
	}
	return ""
}

// lacksAddress is true for one that a filter has hashed or masked.
func (x *exchange) lacksAddress() bool {
	for _, text := range [...]string{x.Peer, x.Client} {
		address, err := netip.ParseAddr(text)
		if text != "" && text != "@" && (err != nil || address.As16()[15] == 0 && x.server.filters[placeholder.ClientIP] != "") {
			return true
		}
	}
	return false
}

func (x *exchange) lacksHeader(r *http.Request, name string, isKey bool) (why string) {
	switch values := r.Header[name]; {
	case slices.ContainsFunc(values, func(value string) bool { return strings.Contains(value, accesslog.Redacted) }):
		return whyRedacted
	case name != "" && x.Format == accesslog.Caddy && x.server.filters.changes(placeholder.Header, name, r.Header.Get(name), isKey):
		return whyFiltered
	case x.Format == accesslog.Caddy, name == "", name == "Host", len(values) > 0 && values[0] != "":
		return ""
	case x.Format == accesslog.Combined && (name == "User-Agent" || name == "Referer"):
		return ""
	}
	return whyFormat
}

func (x *exchange) lacksResponseHeader(name string) (why string) {
	switch {
	case x.Format != accesslog.Caddy:
		return whyFormat
	case x.Status < http.StatusBadRequest && !slices.ContainsFunc(x.ResponseHeaders, func(f accesslog.Field) bool { return f.Name == name }):
		return "the logged response lacks it, as it does if header -Name strips it"
	}
	return ""
}
