package request

import (
	"net/http"

	"github.com/caddyserver/caddy/v2"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/field"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

// WitnessKey is the context key under which a replay gives a config's handlers their [Witness].
const WitnessKey caddy.CtxKey = "ratelimit_engine.witness"

// Witness follows the requests of a replay. A server has none.
type Witness interface {
	// Knows reports whether a request holds all that a rule needs. If not, the rule is left out.
	Knows(r *http.Request, rule *rules.Rule, claims []engine.Claim) bool

	// Asks is called for each claim before it is made.
	Asks(r *http.Request, rule *rules.Rule, claim *engine.Claim)

	// Decided is called once for each rule.
	Decided(r *http.Request, rule *rules.Rule, claim *engine.Claim, d *engine.Decision)
}

// TokenHeader returns the header in which the running handler looks for a token, or "" if it looks elsewhere.
func TokenHeader(r *http.Request) string {
	switch source := stateOf(r).latest.handler.Token; {
	case source == nil:
		return "Authorization"
	case source.Field.Kind == field.Cookie:
		return "Cookie"
	case source.Field.Kind == field.Header:
		return source.Field.Name
	}
	return ""
}
