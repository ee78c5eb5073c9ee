package ratelimit

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

const (
	defaultAlgorithm = "fixed_window"
	defaultLimit     = 100
	defaultWindow    = Duration(time.Minute)
)

// Rule is one limit.
type Rule struct {
	// The identity of the counters: rules of one name share them, across routes,
	// sites and nodes. Up to 64 letters, digits and `_-.:/`. Required.
	Name string `json:"name,omitempty"`

	// `fixed_window` (the default), `sliding_window`, `token_bucket`, `gcra`,
	// `sliding_counter`, `concurrency`, or another module in the namespace
	// http.ratelimit_engine.algorithms.
	Algorithm string `json:"algorithm,omitempty"`

	// Units in each window, from 1 to 10^12. Default: 100.
	Limit *Quota `json:"limit,omitempty"`

	// From 1ms to 366d. Default: 1m.
	Window Duration `json:"window,omitempty"`

	// The capacity of `token_bucket` and `gcra`. Default: the limit.
	Burst *Quota `json:"burst,omitempty"`

	// The units that a request takes: the first cost that matches, else the
	// one without matchers, else 1.
	Cost Costs `json:"cost,omitempty"`

	// Who is limited: the first of these that resolves. Default: the client's IP.
	KeysRaw Keys `json:"key,omitempty" caddy:"namespace=http.ratelimit_engine.keys inline_key=resolver"`

	// What to do when no key resolves: `ip` (the default) limits by the
	// client's IP, `skip` leaves this rule out, and `reject` answers 400.
	OnMissingKey string `json:"on_missing_key,omitempty"`

	// The requests that this rule applies to. Default: all.
	MatcherSetsRaw caddyhttp.RawMatcherSets `json:"match,omitempty" caddy:"namespace=http.matchers"`

	// The final cost. With it, `cost` is only reserved until the response ends.
	ResponseCost *ResponseCost `json:"response_cost,omitempty"`

	// How long a key is shut out once this rule refuses it or, with
	// `response_cost`, once settled units alone have used the limit up.
	Ban Duration `json:"ban,omitempty"`

	// Count, log and measure as if enforcing, but never refuse.
	DryRun bool `json:"dry_run,omitempty"`

	policy       *engine.Policy
	onMissingKey string
	resolvers    []keyresolvers.Resolver
	mayLackKey   bool
	logger       *zap.Logger
	matchers     caddyhttp.MatcherSets
	group        *ruleGroup
}

// UnmarshalJSON implements json.Unmarshaler.
func (r *Rule) UnmarshalJSON(data []byte) error {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(data, &fields); err != nil {
		return errors.New(`a rule is an object such as {"name": "api", "limit": 100, "window": "1m"}`)
	}
	type plain Rule
	err := syntax.Object(data, (*plain)(r))
	if err == nil {
		return nil
	}
	// A value does not know its field, so find the field that fails alone.
	r.Name = syntax.Text(fields["name"])
	for name, value := range fields {
		alone, _ := json.Marshal(map[string]json.RawMessage{name: value})
		if err := syntax.Object(alone, new(plain)); err != nil {
			return r.blame(syntax.Rename(err, name))
		}
	}
	return r.blame(err)
}

// ruleError is an error in one rule, or in the handler that it is the first of.
type ruleError struct {
	rule      *Rule
	inHandler bool
	err       error
}

func (e *ruleError) Error() string {
	if e.inHandler {
		return fmt.Sprintf("the handler of rule %q: %v", e.rule.Name, e.err)
	}
	return fmt.Sprintf("rule %q: %v", e.rule.Name, e.err)
}

func (e *ruleError) Unwrap() error { return e.err }

func (r *Rule) blame(err error) error        { return &ruleError{r, false, err} }
func (r *Rule) blameHandler(err error) error { return &ruleError{r, true, err} }

// validName keeps names usable as they are in headers, labels and Redis keys.
var validName = regexp.MustCompile(`^[A-Za-z0-9_.:/-]{1,64}$`)

// compile checks all that needs nothing outside the rule.
func (r *Rule) compile(hasJWT bool) (err error) {
	if r.Name == "" {
		return syntax.Mistakef("name", `is missing: in JSON a rule needs one, as in "name": "api"`)
	}
	if !validName.MatchString(r.Name) {
		return syntax.Mistakef("name", "must be 1 to 64 letters, digits and _-.:/ such as api; to limit by a placeholder, put it in key")
	}
	if r.onMissingKey, err = syntax.Choose("on_missing_key", cmp.Or(r.OnMissingKey, "ip"), "ip", "skip", "reject"); err != nil {
		return err
	}
	algorithm, err := findAlgorithm(r.Algorithm)
	if err != nil {
		return err
	}
	if err := r.compilePolicy(algorithm.New().(engine.Algorithm)); err != nil {
		return err
	}
	if err := cmp.Or(r.compileCosts(), r.compileKeys()); err != nil {
		return err
	}
	if !hasJWT {
		return r.forbidClaims()
	}
	return nil
}

func (r *Rule) compilePolicy(algorithm engine.Algorithm) (err error) {
	config := engine.PolicyConfig{Name: r.Name, Algorithm: algorithm, Window: time.Duration(r.Window), Ban: time.Duration(r.Ban)}
	if !algorithm.Traits().Leases {
		config.Window = time.Duration(cmp.Or(r.Window, defaultWindow))
	}
	if config.Limit, err = r.Limit.compile("limit", defaultLimit); err != nil {
		return err
	}
	if config.Burst, err = r.Burst.compile("burst", 0); err != nil {
		return err
	}
	r.policy, err = engine.NewPolicy(config)
	if mistake, ok := errors.AsType[*engine.PolicyError](err); ok {
		return syntax.Mistakef(mistake.Field, "%s", mistake.Problem)
	}
	return err
}

// compile returns the figure for the policy, which requests may override.
func (q *Quota) compile(option string, unset int64) (units int64, err error) {
	switch {
	case q == nil:
		return unset, nil
	case q.Placeholder == "" && q.Units == 0:
		return 0, syntax.Mistakef(option, "must be from 1 to %d, not 0", int64(engine.MaxUnits))
	}
	q.name, err = compilePlaceholder(option, q.Placeholder)
	return max(q.Units, 1), err
}

func (q *Quota) varies() bool { return q != nil && q.Placeholder != "" }

func compilePlaceholder(option, text string) (string, error) {
	if text == "" {
		return "", nil
	}
	name, err := placeholder.Single(text)
	if err != nil {
		return "", syntax.Mistakef(option, "%v", err)
	}
	if strings.HasPrefix(name, "http.response.") {
		if _, isField := responseField(name, nil); option != "response_cost" || !isField {
			return "", syntax.Mistakef(option, "%s never has a value here: only response_cost reads the response, as {http.response.header.Name}", text)
		}
	}
	return name, nil
}

func (a *Amount) compile(option string) (err error) {
	if a == nil {
		return syntax.Mistakef(option, `lacks its amount: add "cost": 1`)
	}
	a.name, err = compilePlaceholder(option, a.Placeholder)
	return err
}

func (r *Rule) compileCosts() error {
	capacity, unmatched := r.policy.Config().Burst, 0
	for _, cost := range r.Cost {
		if err := cost.Amount.compile("cost"); err != nil {
			return err
		}
		if cost.Amount.Units > capacity && !cmp.Or(r.Burst, r.Limit).varies() {
			return syntax.Mistakef("cost", "%d can never fit in %d units: lower it, or raise the limit or the burst", cost.Amount.Units, capacity)
		}
		if len(cost.MatcherSetsRaw) == 0 {
			unmatched++
		}
	}
	switch {
	case unmatched > 1:
		return syntax.Mistakef("cost", "is given twice without a matcher: keep one, or add a matcher as in cost /export 10")
	case r.ResponseCost == nil:
		return nil
	case r.policy.Leases():
		return syntax.Mistakef("response_cost", "does not apply to %s: remove it", r.policy.Traits().Name)
	}
	final := r.ResponseCost.Amount
	if final != nil && final.Units > capacity && final.Units%100 != 0 && http.StatusText(int(min(final.Units, 1000))) != "" {
		return syntax.Mistakef("response_cost", "%d is over the limit and looks like a status: the cost comes first, as in response_cost 1 %[1]d", final.Units)
	}
	return final.compile("response_cost")
}

var certainKey = regexp.MustCompile(`(?i)"resolver":\s*"(ip|global)"`)

// compileKeys finds whether the rule can lack a key, and fails on a fallback that is never reached.
func (r *Rule) compileKeys() error {
	certain := slices.IndexFunc(r.KeysRaw, func(raw json.RawMessage) bool { return certainKey.Match(raw) })
	if certain >= 0 && certain < len(r.KeysRaw)-1 {
		return syntax.Mistakef("key", "is never tried after key ip or key global, since several keys are fallbacks: "+
			"put that one last, combine them as {client_ip}:{header.Name}, or write a rule for each")
	}
	r.mayLackKey = certain < 0 && len(r.KeysRaw) > 0
	return nil
}

var jwtResolver = regexp.MustCompile(`(?i)"resolver":"jwt"`)

// forbidClaims fails if any option reads a token.
func (r *Rule) forbidClaims() error {
	encoded, err := json.Marshal(r)
	if err != nil || !bytes.Contains(bytes.ToLower(encoded), []byte("jwt")) {
		return err
	}
	var fields map[string]json.RawMessage
	_ = json.Unmarshal(encoded, &fields) // it was just encoded
	for option, value := range fields {
		if bytes.Contains(value, []byte("{"+placeholder.JWT)) || jwtResolver.Match(value) {
			return syntax.Mistakef(option, "reads a JWT claim, but the handler has no jwt block: "+
				"add one with secret, public_key_file, jwks_url or unverified")
		}
	}
	return nil
}

// limit returns Limit, or its default.
func (r *Rule) limit() *Quota { return cmp.Or(r.Limit, &Quota{Units: defaultLimit}) }

// provision loads the modules of a compiled rule, and joins it to the others of its name.
func (r *Rule) provision(ctx caddy.Context, app *App, backend *backend) error {
	r.logger = ctx.Logger()
	algorithm, err := app.algorithm(r.Algorithm)
	if err != nil {
		return err
	}
	if err := r.compilePolicy(algorithm); err != nil {
		return err
	}
	if err := backend.runs(algorithm); err != nil {
		return err
	}
	if err := r.loadKeys(ctx); err != nil {
		return fmt.Errorf("key: %w", err)
	}
	if err := loadMatchers(ctx, r, &r.matchers); err != nil {
		return fmt.Errorf("match: %w", err)
	}
	for i := range r.Cost {
		if err := loadMatchers(ctx, &r.Cost[i], &r.Cost[i].matchers); err != nil {
			return fmt.Errorf("cost: %w", err)
		}
	}
	r.group, err = app.join(r, backend)
	return err
}

func (r *Rule) loadKeys(ctx caddy.Context) error {
	for _, raw := range r.KeysRaw {
		resolver, _, err := loadGuest[keyresolvers.Resolver](ctx, keyresolvers.Namespace, "resolver", "", raw)
		if err != nil {
			return err
		}
		r.resolvers = append(r.resolvers, resolver)
	}
	if len(r.resolvers) == 0 {
		r.resolvers = []keyresolvers.Resolver{byIP}
	}
	return nil
}

// loadMatchers loads a struct's field MatcherSetsRaw.
func loadMatchers[Owner Rule | Cost](ctx caddy.Context, owner *Owner, into *caddyhttp.MatcherSets) error {
	modules, err := ctx.LoadModule(owner, "MatcherSetsRaw")
	if err != nil {
		return err
	}
	return into.FromInterface(modules)
}
