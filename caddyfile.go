package ratelimit

import (
	"bytes"
	"errors"
	"maps"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

func init() {
	httpcaddyfile.RegisterGlobalOption(moduleName, parseGlobalOption)
	httpcaddyfile.RegisterDirective(moduleName, parseDirective)
	// basicauth comes just before basic_auth, so password guessing is limited under either name.
	httpcaddyfile.RegisterDirectiveOrder(moduleName, httpcaddyfile.Before, "basicauth")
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
	if bytes.Contains(h.JSON(matcherSet), []byte("{"+placeholder.JWT)) {
		return nil, h.Err("the directive's matcher runs before the token is read, so its claims are empty: move the matcher into a match block")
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
		"headers":     syntax.Strings(&h.Headers),
		"exempt":      syntax.Strings(&h.Exempt),
		"reject_body": syntax.String(&h.RejectBody),
		"log_key":     syntax.Flag(&h.LogKey),
		"jwt":         dir.readJWT,
		"rule":        dir.readRule,
	})
	if err := dir.own.readShortForm(d, options); err != nil {
		return syntax.Lines{"": d.Token()}.Blame(err)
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
		"public_key_file": syntax.String(&j.PublicKeyFile),
		"jwks_url":        syntax.String(&j.JWKSURL),
		"unverified":      syntax.Flag(&j.Unverified),
		"issuer":          syntax.String(&j.Issuer),
		"audience":        syntax.Strings(&j.Audience),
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
	return lines.Blame(j.compile())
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
		return own.lines.Blame(syntax.Mistakef("name", "cannot stand beside rule blocks, which have their own: remove it"))
	case own.Limit != nil:
		return own.lines.Blame(syntax.Mistakef("limit", "cannot stand beside rule blocks: move it between the braces of one, as rule <name> { limit <n> }"))
	}
	for _, rule := range dir.blocks {
		rule.inherit(own)
	}
	if err := own.checkInherited(dir.blocks); err != nil {
		return own.lines.Blame(err)
	}
	for _, rule := range rules {
		dir.handler.Rules = append(dir.handler.Rules, &rule.Rule)
	}

	err := dir.handler.compile()
	if blamed, ok := errors.AsType[*ruleError](err); ok {
		for _, rule := range dir.blocks {
			if &rule.Rule == blamed.rule && !blamed.inHandler {
				return rule.lines.Blame(err)
			}
		}
		err = blamed.err // the line says more than a derived name
	}
	return own.lines.Blame(err)
}
