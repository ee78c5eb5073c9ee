// Package admin has the admin endpoints, and their client "caddy ratelimit".
package admin

import (
	"encoding/json"
	"strconv"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/manual"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

// The endpoints.
const (
	RulesPath     = "/ratelimit_engine/rules"
	InspectPath   = "/ratelimit_engine/inspect"
	ResetPath     = "/ratelimit_engine/reset"
	TopPath       = "/ratelimit_engine/top"
	BansPath      = "/ratelimit_engine/bans"
	BanPath       = "/ratelimit_engine/ban"
	UnbanPath     = "/ratelimit_engine/unban"
	OverridesPath = "/ratelimit_engine/overrides"
	OverridePath  = "/ratelimit_engine/override"
)

// MaxBody is the largest request body, in bytes.
const MaxBody = 64 << 10

// Rules is the answer of RulesPath.
type Rules struct {
	Rules    []Rule    `json:"rules"`
	Backends []Backend `json:"backends"`
}

// Rule describes the rules of one name, with this node's totals.
type Rule struct {
	Name             string `json:"name"`
	Algorithm        string `json:"algorithm"`
	Limit            int64  `json:"limit"`
	LimitPlaceholder string `json:"limit_placeholder,omitempty"`
	Window           string `json:"window,omitempty"`
	Burst            int64  `json:"burst,omitempty"`
	Ban              string `json:"ban,omitempty"`
	BanAfter         int64  `json:"ban_after,omitempty"`
	Backend          string `json:"backend"`
	DryRun           bool   `json:"dry_run"`
	Site             string `json:"site"`
	Matcher          string `json:"matcher"` // * for all requests
	Totals           Totals `json:"totals"`
}

// Totals count requests since the rule's name entered the config.
type Totals struct {
	Allowed    uint64 `json:"allowed"`
	Rejected   uint64 `json:"rejected"`
	DryRun     uint64 `json:"dry_run"`
	MissingKey uint64 `json:"missing_key"`
}

// Backend tells a backend's health.
type Backend struct {
	Name     string `json:"name"`
	Type     string `json:"type"`
	Up       bool   `json:"up"`
	Error    string `json:"error,omitempty"`
	Failures uint64 `json:"failures"`
}

// Query is the body of a POST. Each endpoint takes some of its fields.
type Query struct {
	Rule string         `json:"rule,omitempty"` // "" for all
	Key  syntax.Strings `json:"key"`

	// Limit is that of an override. For InspectPath it stands in for the fallback of a limit's placeholder.
	Limit *Limit `json:"limit,omitempty"`

	Duration syntax.Duration `json:"duration,omitempty"` // of a ban or an override
	Remove   bool            `json:"remove,omitempty"`   // an override
}

// Limit is a number of units. In JSON it can also be a size, or "unlimited".
type Limit int64

// ParseLimit reads a number, a size or "unlimited".
func ParseLimit(text string) (*Limit, error) {
	if syntax.Fold(text) == "unlimited" {
		return new(Limit(manual.Unlimited)), nil
	}
	units, err := syntax.Units("limit", text)
	if units > engine.MaxUnits {
		err = syntax.Mistakef("limit", "must be from 0 to %d, or unlimited", int64(engine.MaxUnits))
	}
	return new(Limit(units)), err
}

func (l Limit) String() string {
	if l == manual.Unlimited {
		return "unlimited"
	}
	return strconv.FormatInt(int64(l), 10)
}

// MarshalJSON implements json.Marshaler.
func (l Limit) MarshalJSON() ([]byte, error) {
	if l == manual.Unlimited {
		return json.Marshal(l.String())
	}
	return json.Marshal(int64(l))
}

// UnmarshalJSON implements json.Unmarshaler.
func (l *Limit) UnmarshalJSON(data []byte) error {
	parsed, err := ParseLimit(syntax.Text(data))
	*l = *parsed
	return err
}

// Keys is the answer of InspectPath, and of ResetPath for the time before the reset.
type Keys struct {
	Rule string `json:"rule"` // "" if all were asked for
	Keys []Key  `json:"keys"`
}

// Key is the state under one of a rule's key sources. Times are whole seconds.
type Key struct {
	Rule       string `json:"rule"`
	Source     string `json:"source"`
	Key        string `json:"key"` // masked if it may be a secret
	ID         string `json:"id"`
	DryRun     bool   `json:"dry_run,omitempty"`
	Limit      Limit  `json:"limit"`
	LimitFrom  string `json:"limit_from,omitempty"` // FromFallback or FromOverride
	Used       int64  `json:"used"`
	Remaining  int64  `json:"remaining"`
	ResetAfter int64  `json:"reset_after"`
	RetryAfter int64  `json:"retry_after"` // for a request of cost 1; under FromFallback, only for a ban
	BannedFor  int64  `json:"banned_for"`
	ByHand     bool   `json:"banned_by_hand,omitempty"`
}

// Where a key's limit comes from, if not from the rule or the query.
const (
	FromFallback = "fallback" // the client's plan may give it another
	FromOverride = "override"
)

// Top is the answer of TopPath.
type Top struct {
	Rules []RuleTop `json:"rules"`
}

// RuleTop has a rule's heaviest and most refused clients, the heaviest first.
type RuleTop struct {
	Name    string      `json:"name"`
	DryRun  bool        `json:"dry_run,omitempty"`
	Clients []TopClient `json:"clients"`

	// The most by which the figures of any client can be too low, listed or not.
	UnitsError    int64 `json:"units_error"`
	RefusalsError int64 `json:"refusals_error"`
}

// TopClient has figures that are never too high, and too low by their errors at most.
type TopClient struct {
	Client        string `json:"client"`
	ID            string `json:"id"`
	Units         int64  `json:"units"`
	UnitsError    int64  `json:"units_error"`
	Refusals      int64  `json:"refusals"`
	RefusalsError int64  `json:"refusals_error"`
}

// Listing is the answer of BansPath and OverridesPath. From the other endpoints
// for bans and overrides, it has those that were started or ended.
type Listing struct {
	Bans      []Entry  `json:"bans,omitzero"`
	Overrides []Entry  `json:"overrides,omitzero"`
	Warnings  []string `json:"warnings,omitempty"`
}

// Entry is a ban or an override.
type Entry struct {
	Rule   string    `json:"rule"`   // AllRules, or a name
	Client string    `json:"client"` // "" if only its ID is known
	Source string    `json:"source,omitempty"`
	ID     string    `json:"id,omitempty"` // a network has none
	Limit  *Limit    `json:"limit,omitempty"`
	Since  time.Time `json:"since,omitzero"`
	Left   int64     `json:"left"` // in seconds
	ByHand bool      `json:"by_hand"`
}

// AllRules stands for a rule's name in a ban that holds under every rule.
const AllRules = "*"
