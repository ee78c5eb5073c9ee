// Package ratelimit is the Caddy module http.handlers.ratelimit_engine, a rate
// limiter that keeps its counters in memory or, exactly across nodes, in Redis.
//
// Importing it registers the handler, its app, its Caddyfile directive, its
// admin endpoints and the command "caddy ratelimit".
package ratelimit

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	_ "github.com/ratelimit-engine/caddy-ratelimit-engine/internal/admin" // the endpoints and the command
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/body"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/client"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/field"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/headers"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/request"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/routes"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

// moduleName names the app, the handler, the directive and the global option.
const moduleName = "ratelimit_engine"

func init() {
	caddy.RegisterModule(Handler{})
}

// Handler limits requests. A refusal is a 429 with Retry-After, which error
// routes can style.
//
// It sets these placeholders for later handlers, error pages and access logs:
//
// Placeholder | Description
// ------------|-------------
// `{http.ratelimit.rule}` | The rule that refused, or has the fewest units left
// `{http.ratelimit.limit}` | Its capacity
// `{http.ratelimit.used}` | The units in use
// `{http.ratelimit.remaining}` | The units left
// `{http.ratelimit.reset_after}` | Seconds until the client has its whole limit again
// `{http.ratelimit.retry_after}` | Seconds until a refused request would pass
// `{http.ratelimit.cost}` | What the request has cost, which is final once its response has ended
// `{http.ratelimit.outcome}` | `allowed`, `rejected`, `dry_run` or `failed`
// `{http.ratelimit.rules.<name>.*}` | Each of those for one rule
// `{http.ratelimit.waited}` | Seconds that the request has waited for its turn
// `{body.<path>}` | A field of the request's body, once a rule has read that
type Handler struct {
	// The limits, from 1 to 64. A request is charged to all that apply to it,
	// or to none.
	Rules []*Rule `json:"rules,omitempty"`

	// Where the counters are kept. Default: the one backend that the
	// ratelimit_engine app declares besides `memory`, or else `memory`.
	Backend string `json:"backend,omitempty"`

	// What to do when the backend gives no answer: `local` (the default) limits
	// in this node's memory, `open` continues without a limit, and `closed`
	// answers 503.
	OnFailure string `json:"on_failure,omitempty"`

	// The header sets to send: `standard` (the default), `reset`, `draft-11`,
	// `draft-12` or `none`.
	Headers Strings `json:"headers,omitempty"`

	// Client addresses and networks that no rule of this handler touches.
	// `private_ranges` stands for all private ones.
	Exempt Strings `json:"exempt,omitempty"`

	// Which address is the client's, behind the server's trusted_proxies.
	// `untrusted` (the default) is the nearest hop that is not trusted, which a
	// client cannot choose. `caddy` is Caddy's own client_ip, for a chain whose
	// outer proxies are not listed.
	ClientIP string `json:"client_ip,omitempty"`

	// The body of refusals and errors: `problem` for RFC 9457 JSON, or `llm` for
	// what OpenAI's and Anthropic's SDKs read. With either, they do not go through
	// the error routes.
	RejectBody string `json:"reject_body,omitempty"`

	// The largest request body that a rule reads, up to 128 MiB. A larger one is
	// a 413. Default: 32 MB.
	MaxBody Bytes `json:"max_body,omitempty"`

	// Put the key itself in logs, events and the lists of clients and bans. It may be a secret.
	LogKey bool `json:"log_key,omitempty"`

	// A path, such as `/v1/usage`, at which a GET gets the caller's own state
	// under each rule as JSON. It costs nothing.
	Usage string `json:"usage,omitempty"`

	// How to find and verify the token that provides `{jwt.*}`.
	JWT *JWT `json:"jwt,omitempty"`

	compiled *request.Handler
}

// CaddyModule returns the Caddy module information.
func (Handler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers." + moduleName, New: func() caddy.Module { return new(Handler) }}
}

// UnmarshalJSON implements json.Unmarshaler.
func (h *Handler) UnmarshalJSON(data []byte) error {
	type plain Handler
	return syntax.Object(data, (*plain)(h))
}

// Provision sets the handler up. It does not use the network.
func (h *Handler) Provision(ctx caddy.Context) error {
	module, err := ctx.App(moduleName)
	if err != nil {
		return err
	}
	app, logger := module.(*App), ctx.Logger()
	server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	at := app.locate(ctx, server, h)
	compiled, err := h.compile(&ctx)
	if err != nil {
		return err
	}
	h.compiled, compiled.Clock, compiled.Manual = compiled, app.scope.Clock, app.registry.Manual
	compiled.Surroundings = request.Surroundings{ErrorRoutes: true, Intercept: true, DeferredHeaders: true}
	if at != nil {
		compiled.Surroundings = request.Surroundings{ErrorRoutes: at.MayMeetErrorRoutes(), Intercept: at.MayBeIntercepted(), DeferredHeaders: at.MayMeetDeferredHeaders()}
	}
	compiled.Clients.Server = server
	compiled.Witness, _ = ctx.Value(request.WitnessKey).(request.Witness)
	compiled.Log = observe.RefusalLog{Logger: logger, Sampler: app.sampler, LogKey: h.LogKey, Events: app.events, Origin: ctx}

	compiled.Backend.Local = app.registry.Backends[backend.MemoryName].Store()
	if compiled.Backend.Backend, err = app.registry.Backends.Find(h.Backend); err != nil {
		return h.Rules[0].wrapHandler(err)
	}
	if h.JWT != nil {
		if err := h.JWT.provision(ctx, app, compiled.Token); err != nil {
			return h.Rules[0].wrapHandler(fmt.Errorf("jwt: %w", err))
		}
	}
	if at != nil && h.Usage != "" && at.ExcludesGET(h.Usage) {
		return h.Rules[0].wrapHandler(syntax.Mistakef("usage", "%s is never reached, since the directive's matcher leaves a GET of it out: "+
			"choose a path within the matcher, or move the matcher into a match block", h.Usage))
	}
	if at != nil { // what holds for all rules is checked once, with the first
		compiled.Rules[0].Inputs = append(compiled.Rules[0].Inputs, h.inputs(compiled, at)...)
	}
	for i, rule := range compiled.Rules {
		rule.Logger, rule.ShowsKeys, rule.Exempt = logger, h.LogKey, compiled.Exempt
		rule.NotePublicKeys(func(name string) bool {
			return strings.HasPrefix(name, placeholder.JWT) && h.JWT != nil && !h.JWT.Unverified || at != nil && at.IsConstant(name)
		})
		err := cmp.Or(compiled.Backend.CheckAlgorithm(rule.Policy.Config().Algorithm), app.registry.Add(rule, compiled.Backend.Backend))
		if err == nil && at != nil {
			err = place(rule, at)
		}
		if err != nil {
			return h.Rules[i].wrap(err)
		}
		if _, global := rule.Keys[0].(*keyresolvers.Global); !global { // any other can come to the client's address
			compiled.Clients.Logger = logger
		}
	}
	h.provisionBodies(at)
	return nil
}

// provisionBodies finds out what the rules need of the bodies of requests and responses.
func (h *Handler) provisionBodies(at *routes.Handler) {
	var paths []string
	if at != nil {
		paths = slices.Clone(at.BodyPaths())
	}
	reads := at == nil // a map may then be out of sight
	for _, rule := range h.compiled.Rules {
		rule.NoteBodyUse()
		reads, paths = reads || rule.Body.Any, append(paths, rule.Body.Paths...)
		if rule.ResponseCost != nil && at != nil && h.compiled.Surroundings.LogFields == nil {
			h.compiled.Surroundings.LogFields = at.LogFields()
		}
	}
	if reads {
		h.compiled.Bodies = &request.Bodies{Max: int64(cmp.Or(h.MaxBody, body.DefaultMax)), Logger: h.compiled.Log.Logger, Fields: body.NewFields(paths...)}
	}
}

// hasConfig reports whether the handler, which is not provisioned yet, was decoded from some JSON.
func (h *Handler) hasConfig(raw json.RawMessage) bool {
	type plain Handler // which lets the field "handler" pass
	var other plain
	_ = json.Unmarshal(raw, &other) // if that fails, it is not this one's
	return reflect.DeepEqual((*Handler)(&other), h)
}

// inputs returns what the handler reads for all its rules.
func (h *Handler) inputs(compiled *request.Handler, at *routes.Handler) (inputs []rules.Input) {
	for _, name := range at.MatcherInputs() {
		inputs = append(inputs, rules.Input{Option: rules.OwnMatcher, Placeholder: name, Guessed: true})
	}
	if h.JWT != nil && h.JWT.Unverified && compiled.Token.Field.Kind == field.Header {
		inputs = append(inputs, rules.Input{Option: "jwt", Placeholder: placeholder.Header + compiled.Token.Field.Name})
	}
	return inputs
}

// ServeHTTP implements caddyhttp.MiddlewareHandler.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	return h.compiled.ServeHTTP(w, r, next)
}

// compile does all that needs no app. The Caddyfile adapter gives it a nil context.
func (h *Handler) compile(ctx *caddy.Context) (*request.Handler, error) {
	if len(h.Rules) == 0 || slices.Contains(h.Rules, nil) {
		return nil, errors.New(`rules is empty: write one such as {"name": "api", "limit": 100, "window": "1m"}`)
	}
	if len(h.Rules) > engine.MaxClaims {
		return nil, fmt.Errorf("a handler takes at most %d rules, not %d: split them over several handlers", engine.MaxClaims, len(h.Rules))
	}
	compiled := new(request.Handler)
	for i, config := range h.Rules {
		rule, err := config.compile(ctx, h.JWT != nil)
		if slices.ContainsFunc(h.Rules[:i], func(earlier *Rule) bool { return earlier.Name == config.Name }) {
			err = errors.New("its name is used twice in one handler: rename one, or give one rule several match blocks and cost lines")
		}
		if err != nil {
			return nil, config.wrap(err)
		}
		compiled.Rules = append(compiled.Rules, rule)
	}
	if err := h.compileOptions(compiled); err != nil {
		return nil, h.Rules[0].wrapHandler(err)
	}
	return compiled, nil
}

var failurePolicies = map[string]engine.FailurePolicy{"open": engine.FailOpen, "closed": engine.FailClosed, "local": engine.FailLocal}

var rejectBodies = map[string]headers.BodyWriter{"problem": headers.WriteProblem, "llm": headers.WriteModelError}

func (h *Handler) compileOptions(compiled *request.Handler) error {
	var known bool
	if compiled.Backend.OnFailure, known = failurePolicies[strings.TrimPrefix(syntax.Fold(cmp.Or(h.OnFailure, "local")), "fail")]; !known {
		return syntax.Mistakef("on_failure", "%q is unknown: write open, closed or local", h.OnFailure)
	}
	kind, err := syntax.Choose("reject_body", cmp.Or(h.RejectBody, "none"), "problem", "llm", "none")
	if compiled.RejectBody = rejectBodies[kind]; err != nil {
		return err
	}
	if h.MaxBody < 0 || h.MaxBody > body.LargestMax {
		return syntax.Mistakef("max_body", "must be from 1 to %d (128MiB), not %d", body.LargestMax, h.MaxBody)
	}
	address, err := syntax.Choose("client_ip", cmp.Or(h.ClientIP, "untrusted"), "untrusted", "caddy")
	if compiled.Clients.UseCaddys = address == "caddy"; err != nil {
		return err
	}
	if compiled.UsagePath = h.Usage; h.Usage != "" && (h.Usage[0] != '/' || strings.ContainsAny(h.Usage, "*?{#")) {
		return syntax.Mistakef("usage", "takes one exact path: write one such as /v1/usage")
	}
	if compiled.Headers, err = headers.Parse(h.Headers); err != nil {
		return err
	}
	if compiled.Exempt, err = client.ParseNetworks(h.Exempt); err == nil && h.JWT != nil {
		compiled.Token, err = h.JWT.compile()
	}
	return err
}

var (
	_ caddy.Provisioner           = (*Handler)(nil)
	_ caddyhttp.MiddlewareHandler = (*Handler)(nil)
	_ json.Unmarshaler            = (*Handler)(nil)
)
