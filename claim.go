package ratelimit

import (
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/hint"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

var byIP = new(keyresolvers.IP)

// claim returns what a request asks of the rule, and its key. The key is the
// zero Key if the rule leaves the request out.
func (r *Rule) claim(req *http.Request, replacer *caddy.Replacer) (claim engine.Claim, key keyresolvers.Key, err error) {
	if matches, err := r.matchers.AnyMatchWithError(req); err != nil || !matches {
		return claim, key, err
	}
	if key, err = r.key(req); err != nil || key.Value == "" {
		return claim, keyresolvers.Key{}, r.badRequest(err)
	}
	cost, err := r.cost(req, replacer)
	if err != nil {
		return claim, keyresolvers.Key{}, err
	}
	claim = r.counters().Claim(key.String(), cost)
	claim.Reserve, claim.DryRun = r.ResponseCost != nil, r.DryRun
	if r.Limit.varies() || r.Burst.varies() {
		limit := r.quota(r.Limit, replacer, defaultLimit)
		claim.SetQuota(limit, r.quota(r.Burst, replacer, limit))
	}
	return claim, key, nil
}

func (r *Rule) badRequest(err error) error {
	if err == nil {
		return nil
	}
	return caddyhttp.HandlerError{StatusCode: http.StatusBadRequest, Err: fmt.Errorf("rate limit %s: %w", r.Name, err)}
}

func (r *Rule) key(req *http.Request) (keyresolvers.Key, error) {
	for _, resolver := range r.resolvers {
		if key, err := resolver.Resolve(req); err != nil || key.Value != "" {
			return key, err
		}
	}
	if isPreflight(req) {
		return keyresolvers.Key{}, nil
	}
	r.group.counts.MissingKey.Add(1)
	switch r.onMissingKey {
	case "skip":
		return keyresolvers.Key{}, nil
	case "reject":
		return keyresolvers.Key{}, errors.New("the request has no key")
	}
	return byIP.Resolve(req)
}

// isPreflight reports whether a browser sent the request for CORS, and so without credentials.
func isPreflight(r *http.Request) bool {
	return r.Method == http.MethodOptions && r.Header.Get("Origin") != "" && r.Header.Get("Access-Control-Request-Method") != ""
}

func (r *Rule) cost(req *http.Request, replacer *caddy.Replacer) (int64, error) {
	amount := &Amount{Units: 1}
	for i := range r.Cost {
		cost := &r.Cost[i]
		matches, err := cost.matchers.AnyMatchWithError(req)
		if err != nil {
			return 0, err
		}
		if matches {
			if amount = cost.Amount; len(cost.matchers) > 0 {
				break
			}
		}
	}
	if amount.name == "" {
		return amount.Units, nil
	}
	text := r.lookUp(replacer, amount.name)
	if text == "" {
		return 1, nil
	}
	if units, ok := parseUnits(text); ok {
		return units, nil
	}
	return 0, r.badRequest(errors.New("the request's cost is not a whole number"))
}

func (r *Rule) quota(q *Quota, replacer *caddy.Replacer, unset int64) int64 {
	if q == nil {
		return unset
	}
	if q.varies() {
		if units, ok := parseUnits(r.lookUp(replacer, q.name)); ok {
			return units
		}
	}
	return q.Units
}

// lookUp returns the value of a cost's or a limit's placeholder.
func (r *Rule) lookUp(replacer *caddy.Replacer, name string) string {
	text, known := replacer.GetString(name)
	// reverse_proxy sets its placeholders only once it has a response.
	if !known && !strings.HasPrefix(name, "http.reverse_proxy.") {
		hint.Once(r.logger, "nothing had set this placeholder of a cost or a limit, so its default applies", name,
			"check its spelling; a response header is {http.response.header.Name}")
	}
	return text
}

// parseUnits reads a whole number from a request or a response. One that is too
// large for an int64 comes back as the largest.
func parseUnits(text string) (int64, bool) {
	text = strings.TrimSpace(text)
	if text == "" || strings.Trim(text, "0123456789") != "" {
		return 0, false
	}
	units, _ := strconv.ParseInt(text, 10, 64)
	return units, true
}
