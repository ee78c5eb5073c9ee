package ratelimit

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/keyresolvers"
)

var repeatableRuleOptions = []string{"cost", "key", "match"}

// writtenRule is a rule, and where its options stand in the Caddyfile.
type writtenRule struct {
	Rule
	lines syntax.Lines
}

func (r *writtenRule) options(h httpcaddyfile.Helper) syntax.Options {
	return syntax.Options{
		"algorithm":      syntax.String(&r.Algorithm),
		"limit":          readQuota(&r.Limit),
		"window":         syntax.Value(&r.Window, parseWindow),
		"timezone":       readSetting(&r.Timezone),
		"reset_day":      readSetting(&r.ResetDay),
		"wait":           syntax.Value(&r.Wait, syntax.ParseDuration),
		"queue":          syntax.Int(&r.Queue, 1),
		"burst":          readQuota(&r.Burst),
		"cost":           func(option string, d *caddyfile.Dispenser) error { return r.readCost(option, h.WithDispenser(d)) },
		"key":            r.readKey,
		"on_missing_key": syntax.String(&r.OnMissingKey),
		"match":          r.readMatch,
		"response_cost":  r.readResponseCost,
		"ban":            r.readBan,
		"ban_after":      syntax.Int(&r.BanAfter, 1),
		"dry_run":        syntax.Flag(&r.DryRun),
		"prefetch":       syntax.Flag(&r.Prefetch),
	}
}

// readShortForm reads "<limit> <window>", and then bars both from the block's options.
func (r *writtenRule) readShortForm(d *caddyfile.Dispenser, options syntax.Options) (err error) {
	args := d.RemainingArgs()
	if len(args) == 0 {
		return nil
	}
	if len(args) != 2 || strings.Contains(args[0], "{") {
		return errors.New("write ratelimit_engine [<matcher>] <limit> <window>, as in ratelimit_engine /api/* 100 1m: " +
			"a matcher comes first and starts with / or @, a variable is {$NAME}, and other options go in a block")
	}
	if r.Limit, err = parseQuota("limit", args[0], ""); err != nil {
		return err
	}
	options["limit"] = func(option string, _ *caddyfile.Dispenser) error {
		return syntax.Mistakef(option, "is given twice: keep this one or the one after ratelimit_engine")
	}
	options["window"] = options["limit"]
	r.Window, err = parseWindow("window", args[1])
	return err
}

func readQuota(target **Quota) syntax.Parser {
	return func(option string, d *caddyfile.Dispenser) error {
		first, err := syntax.Argument(option, d)
		if err != nil {
			return err
		}
		var fallback string
		if d.Args(&fallback) && !strings.Contains(first, "{") {
			return syntax.Mistakef(option, "takes one number: write the window on its own line, as in window 1m")
		}
		*target, err = parseQuota(option, first, fallback)
		return err
	}
}

func readSetting(target **Setting) syntax.Parser {
	return func(option string, d *caddyfile.Dispenser) error {
		first, err := syntax.Argument(option, d)
		if err != nil {
			return err
		}
		var fallback string
		d.Args(&fallback)
		*target, err = parseSetting(option, first, fallback)
		return err
	}
}

func (r *writtenRule) readCost(option string, h httpcaddyfile.Helper) error {
	cost := Cost{Amount: new(Amount)}
	if words := remainingWords(h.Dispenser); len(words) > 1 && syntax.Fold(words[0]) != "tokens" {
		matcherSet, isMatcher, err := h.MatcherToken()
		if err != nil {
			return err
		}
		if !isMatcher {
			return syntax.Mistakef(option, "%q is not a matcher: write a /path or a @name first, as in cost /export 10", h.Val())
		}
		if matcherSet != nil {
			cost.MatcherSetsRaw = caddyhttp.RawMatcherSets{matcherSet}
		}
	}
	r.Cost = append(r.Cost, cost)
	amount, rest, err := readAmount(option, h.RemainingArgs())
	for range rest {
		h.Prev() // the caller says that they are too many
	}
	*cost.Amount = amount
	return err
}

// remainingWords returns the arguments that are left, and does not consume them.
func remainingWords(d *caddyfile.Dispenser) []string {
	words := d.RemainingArgs()
	for range words {
		d.Prev()
	}
	return words
}

func (r *writtenRule) readResponseCost(option string, d *caddyfile.Dispenser) error {
	amount, statuses, err := readAmount(option, d.RemainingArgs())
	if err != nil {
		return err
	}
	r.ResponseCost = &ResponseCost{Amount: &amount}
	for _, word := range statuses {
		status, err := parseStatus(word)
		if err != nil {
			return err
		}
		r.ResponseCost.Status = append(r.ResponseCost.Status, status)
	}
	return nil
}

func (r *writtenRule) readBan(option string, d *caddyfile.Dispenser) (err error) {
	for err == nil && (len(r.Ban) == 0 || d.CountRemainingArgs() > 0) {
		r.Ban = append(r.Ban, 0)
		err = syntax.Value(&r.Ban[len(r.Ban)-1], syntax.ParseDuration)(option, d)
	}
	return err
}

func (r *writtenRule) readMatch(option string, d *caddyfile.Dispenser) error {
	if d.NextArg() {
		if strings.ContainsAny(d.Val()[:min(1, len(d.Val()))], "/@*") {
			return syntax.Mistakef(option, "takes matchers written out, not a path or a @name: write match path /api/*, or a block")
		}
		d.Prev()
	}
	matcherSet, err := caddyhttp.ParseCaddyfileNestedMatcherSet(d)
	if err != nil {
		return err
	}
	if len(matcherSet) == 0 {
		return syntax.Mistakef(option, "is empty: write a block of request matchers, such as path /api/*")
	}
	r.MatcherSetsRaw = append(r.MatcherSetsRaw, matcherSet)
	return nil
}

func (r *writtenRule) readKey(option string, d *caddyfile.Dispenser) error {
	word, err := syntax.Argument(option, d)
	if err != nil {
		return err
	}
	switch kind := syntax.Fold(word); {
	case kind == "cookie" || kind == "query":
		return syntax.Mistakef(option, "%s is written as a placeholder: key {%s.<name>}", word, kind)
	case strings.ContainsAny(word, "{}"):
		if d.NextArg() {
			return syntax.Mistakef(option, "takes one text: join placeholders as {host}:{client_ip}")
		}
		word = "placeholder"
		d.Prev() // the text is this resolver's argument
	}
	guest, err := findGuest[keyresolvers.Resolver](keyresolvers.Namespace, option, word)
	if err != nil {
		return fmt.Errorf("%w; a bare word would put all clients in one bucket, which is key global, and the client's address is key ip", err)
	}
	raw, err := unmarshalGuest(guest.ModuleInfo, "resolver", d.NextSegment())
	r.KeysRaw = append(r.KeysRaw, raw)
	return err
}

// unmarshalGuest lets a module read its tokens, and returns its JSON with its name under a key.
func unmarshalGuest(info caddy.ModuleInfo, key string, tokens []caddyfile.Token) (json.RawMessage, error) {
	module, ok := info.New().(caddyfile.Unmarshaler)
	if !ok {
		return nil, fmt.Errorf("module %s has no Caddyfile syntax: configure it in JSON", info.ID)
	}
	d := caddyfile.NewDispenser(tokens)
	if err := module.UnmarshalCaddyfile(d); err != nil {
		return nil, err
	}
	if d.Next() {
		return nil, fmt.Errorf("%s has too many arguments, or a block that it does not take", info.ID.Name())
	}
	return caddyconfig.JSONModuleObject(module, key, info.ID.Name(), nil), nil
}

// inherit fills in the options that a rule block lacks, where its algorithm takes them.
func (r *writtenRule) inherit(from *writtenRule) {
	take := func(option string, applies bool) bool {
		line, written := from.lines[option]
		if _, overridden := r.lines[option]; overridden || !written || !applies {
			return false
		}
		r.lines[option] = line
		return true
	}
	inheritIf(take("algorithm", true), &r.Algorithm, from.Algorithm)
	var traits engine.Traits
	if guest, err := findAlgorithm(r.Algorithm); err == nil { // compile reports the error
		traits = guest.New().(engine.Algorithm).Traits()
	}
	inheritIf(take("window", !traits.Leases), &r.Window, from.Window)
	inheritIf(take("timezone", r.Window.Period != 0), &r.Timezone, from.Timezone)
	inheritIf(take("reset_day", r.Window.Period > engine.Day), &r.ResetDay, from.ResetDay)
	inheritIf(take("wait", true), &r.Wait, from.Wait)
	inheritIf(take("queue", r.Wait != 0), &r.Queue, from.Queue)
	inheritIf(take("burst", traits.Bursts), &r.Burst, from.Burst)
	inheritIf(take("cost", true), &r.Cost, from.Cost)
	inheritIf(take("key", true), &r.KeysRaw, from.KeysRaw)
	inheritIf(take("on_missing_key", true), &r.OnMissingKey, from.OnMissingKey)
	inheritIf(take("match", true), &r.MatcherSetsRaw, from.MatcherSetsRaw)
	inheritIf(take("response_cost", !traits.Leases), &r.ResponseCost, from.ResponseCost)
	inheritIf(take("ban", !traits.Leases), &r.Ban, from.Ban)
	inheritIf(take("ban_after", len(r.Ban) > 0), &r.BanAfter, from.BanAfter)
	inheritIf(take("dry_run", true), &r.DryRun, from.DryRun)
	inheritIf(take("prefetch", !traits.Leases && !traits.Logs && r.ResponseCost == nil), &r.Prefetch, from.Prefetch)
}

func inheritIf[T any](condition bool, option *T, value T) {
	if condition {
		*option = value
	}
}

// checkInherited fails on a default that no rule block takes.
func (r *writtenRule) checkInherited(blocks []*writtenRule) error {
	for _, option := range []string{"window", "timezone", "reset_day", "queue", "burst", "response_cost", "ban", "ban_after", "prefetch"} {
		has := func(block *writtenRule) bool { _, has := block.lines[option]; return has }
		if len(blocks) > 0 && has(r) && !slices.ContainsFunc(blocks, has) {
			return syntax.Mistakef(option, "applies to no rule here: remove it")
		}
	}
	return nil
}
