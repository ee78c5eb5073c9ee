package ratelimit

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/routes"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

func init() {
	httpcaddyfile.RegisterGlobalOption(moduleName, parseGlobalOption)
	httpcaddyfile.RegisterDirective(moduleName, parseDirective)
	// basicauth comes just before basic_auth, so password guessing is limited under either name.
	httpcaddyfile.RegisterDirectiveOrder(moduleName, httpcaddyfile.Before, "basicauth")
}

// parseGlobalOption reads:
//
//	ratelimit_engine {
//		backend <type> [<name>] {
//			<options of the type>
//		}
//	}
func parseGlobalOption(d *caddyfile.Dispenser, earlier any) (any, error) {
	d.Next()
	if earlier != nil {
		return nil, d.Err("ratelimit_engine is in the global options twice: declare all backends in one block")
	}
	if d.CountRemainingArgs() > 0 {
		return nil, d.Err("the global ratelimit_engine only declares backends: write limits in a site block")
	}
	app := App{BackendsRaw: map[string]json.RawMessage{}}
	if _, err := syntax.Block(d, syntax.Options{"backend": app.readBackend}, "backend"); err != nil {
		return nil, err
	}
	return httpcaddyfile.App{Name: moduleName, Value: caddyconfig.JSON(app, nil)}, nil
}

func (a *App) readBackend(option string, d *caddyfile.Dispenser) error {
	kind, err := syntax.Argument(option, d)
	if err != nil {
		return err
	}
	guest, err := findGuest[StoreModule](StoreNamespace, "backend type", kind)
	if err != nil {
		return err
	}
	name := guest.ID.Name()
	if d.Args(&name) && strings.ContainsAny(name, ":/{") {
		return syntax.Mistakef(option, "takes a type and then a name: an address goes in its block, as url <url>")
	}
	if a.BackendsRaw[name] != nil {
		return syntax.Mistakef(option, "%s is declared twice: give one a name, as in backend %s other", name, kind)
	}
	a.BackendsRaw[name], err = unmarshalGuest(guest.ModuleInfo, "type", d.NextSegment())
	return err
}

// directive is one ratelimit_engine directive, while it is being read.
type directive struct {
	helper  httpcaddyfile.Helper
	handler Handler
	own     writtenRule // the rule options outside any rule block
	blocks  []*writtenRule
}

// parseDirective reads:
//
//	ratelimit_engine [<matcher>] [<limit> <window>] {
//		<handler options>
//		<rule options>
//		rule <name> {
//			<rule options>
//		}
//	}
func parseDirective(h httpcaddyfile.Helper) ([]httpcaddyfile.ConfigValue, error) {
	h.Next()
	matcherSet, err := h.ExtractMatcherSet()
	if err != nil {
		return nil, h.WrapErr(err)
	}
	h.Next()
	inputs := routes.InputsOf(matcherSet)
	if slices.ContainsFunc(inputs, func(name string) bool { return strings.HasPrefix(name, placeholder.JWT) }) {
		return nil, h.Err("the directive's matcher runs before the token is read, so its claims are empty: move the matcher into a match block")
	}
	if slices.ContainsFunc(inputs, func(name string) bool { return strings.HasPrefix(name, placeholder.Body) }) {
		return nil, h.Err("the directive's matcher runs before the body is read, so its fields are empty: move the matcher into a match block")
	}
	dir := &directive{helper: h}
	if err := dir.read(h.Dispenser); err != nil {
		return nil, err
	}
	if err := dir.assemble(matcherSet); err != nil {
		return nil, err
	}
	return h.NewRoute(matcherSet, &dir.handler), nil
}

func (dir *directive) read(d *caddyfile.Dispenser) (err error) {
	h, options := &dir.handler, dir.own.options(dir.helper)
	maps.Copy(options, syntax.Options{
		"name":        syntax.String(&dir.own.Name),
		"backend":     dir.readBackend,
		"on_failure":  syntax.String(&h.OnFailure),
		"headers":     syntax.Arguments(&h.Headers),
		"exempt":      syntax.Arguments(&h.Exempt),
		"client_ip":   syntax.String(&h.ClientIP),
		"reject_body": syntax.String(&h.RejectBody),
		"max_body":    syntax.Value(&h.MaxBody, syntax.ParseBytes),
		"log_key":     syntax.Flag(&h.LogKey),
		"usage":       syntax.String(&h.Usage),
		"jwt":         dir.readJWT,
		"rule":        dir.readRule,
	})
	if err := dir.own.readShortForm(d, options); err != nil {
		return syntax.Lines{"": d.Token()}.Place(err)
	}
	dir.own.lines, err = syntax.Block(d, options, append([]string{"rule", "exempt"}, repeatableRuleOptions...)...)
	return err
}

func (dir *directive) readRule(option string, d *caddyfile.Dispenser) (err error) {
	rule := new(writtenRule)
	if err := syntax.String(&rule.Name)(option, d); err != nil {
		return syntax.Mistakef(option, "needs a name: write rule <name> { ... }")
	}
	dir.blocks = append(dir.blocks, rule)
	rule.lines, err = syntax.Block(d, rule.options(dir.helper), repeatableRuleOptions...)
	return err
}

func (dir *directive) readBackend(option string, d *caddyfile.Dispenser) error {
	if err := syntax.String(&dir.handler.Backend)(option, d); err != nil || !d.Next() {
		return err
	}
	return syntax.Mistakef(option, "takes only a name here: declare the backend in a ratelimit_engine block of the global options")
}

func (dir *directive) readJWT(_ string, d *caddyfile.Dispenser) error {
	j := new(JWT)
	dir.handler.JWT = j
	lines, err := syntax.Block(d, syntax.Options{
		"secret":          syntax.String(&j.Secret),
		"secret_base64":   syntax.String(&j.SecretBase64),
		"leeway":          syntax.Value(&j.Leeway, parseLeeway),
		"public_key_file": syntax.String(&j.PublicKeyFile),
		"jwks_url":        syntax.String(&j.JWKSURL),
		"unverified":      syntax.Flag(&j.Unverified),
		"issuer":          syntax.String(&j.Issuer),
		"audience":        syntax.Arguments(&j.Audience),
		"from": func(option string, d *caddyfile.Dispenser) error {
			if j.From = new(TokenSource); !d.Args(&j.From.Source, &j.From.Name) {
				return syntax.Mistakef(option, "needs header, cookie or query and a name, as in from cookie session")
			}
			return nil
		},
	})
	if err != nil {
		return err
	}
	_, err = j.compile()
	return lines.Place(err)
}

// assemble makes the handler's rules, and checks them as a JSON config's are checked.
func (dir *directive) assemble(matcherSet caddy.ModuleMap) error {
	own, rules := &dir.own, dir.blocks
	switch {
	case len(rules) == 0:
		if rules = []*writtenRule{own}; own.Name == "" {
			own.Name = deriveName(dir.helper, matcherSet, own.Rule)
		}
	case own.Name != "":
		return own.lines.Place(syntax.Mistakef("name", "cannot stand beside rule blocks, which have their own: remove it"))
	case own.Limit != nil:
		return own.lines.Place(syntax.Mistakef("limit", "cannot stand beside rule blocks: move it between the braces of one, as rule <name> { limit <n> }"))
	}
	for _, rule := range dir.blocks {
		rule.inherit(own)
	}
	if err := own.checkInherited(dir.blocks); err != nil {
		return own.lines.Place(err)
	}
	for _, rule := range rules {
		dir.handler.Rules = append(dir.handler.Rules, &rule.Rule)
	}

	_, err := dir.handler.compile(nil)
	if wrapped, ok := errors.AsType[*ruleError](err); ok {
		for _, rule := range dir.blocks {
			if &rule.Rule == wrapped.rule && !wrapped.inHandler {
				return rule.lines.Place(err)
			}
		}
		err = wrapped.err // the line says more than a derived name
	}
	return own.lines.Place(err)
}

// deriveName names a rule by what it is, so that the name is the same on every
// node and after unrelated edits. A change to what is digested would reset the
// counters of every unnamed rule. The numbers of equal rules are only a first
// offer: see rules.Registry.NameSites.
func deriveName(h httpcaddyfile.Helper, matcherSet caddy.ModuleMap, rule Rule) string {
	rule.Limit, rule.Burst, rule.Timezone, rule.ResetDay, rule.Wait, rule.Queue, rule.Prefetch = nil, nil, nil, nil, 0, 0, false
	rule.Algorithm, rule.OnMissingKey = syntax.Fold(rule.Algorithm), syntax.Fold(rule.OnMissingKey)
	// Named routes are read with a State of their own, and so are counted apart.
	sum := sha256.Sum256(fmt.Appendf(nil, "%s %s %t", h.JSON(matcherSet), h.JSON(rule), h.IsNamedRoute()))
	name := fmt.Sprintf("rule_%x", sum[:5])

	twins, _ := h.State[moduleName+"."+name].(int)
	h.State[moduleName+"."+name] = twins + 1
	if twins > 0 {
		return fmt.Sprint(name, "_", twins+1)
	}
	return name
}
