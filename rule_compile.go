package ratelimit

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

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
