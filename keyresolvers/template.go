package keyresolvers

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/field"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/hint"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

// template is the resolver behind every key that is made of placeholders, so
// that "header X" and "{header.X}" are one key. It looks each placeholder up
// once and never expands the result.
type template struct {
	Spelling

	source string
	parts  []part
	logger *zap.Logger
}

// part is one placeholder of a template.
type part struct {
	name      string
	field     field.Field // if the placeholder stands for one
	normalize func(string) string
}

var fieldKinds = map[string]string{placeholder.Header: field.Header, placeholder.Cookie: field.Cookie, placeholder.Query: field.Query}

func (t *template) newPart(name string) (p part, err error) {
	if strings.EqualFold(name, placeholder.Header+"Host") {
		name = "http.request.hostport" // net/http keeps it out of the headers
	}
	for prefix, kind := range fieldKinds {
		if rest, ok := strings.CutPrefix(name, prefix); ok {
			p.field, err = field.New(kind, rest)
			name = prefix + p.field.Name
		}
	}
	p.name, p.normalize = name, t.normalizer(name)
	return p, err
}

func (t *template) parse(text string) error {
	names, literals, err := placeholder.Split(text)
	if err != nil {
		return err
	}
	if len(names) == 0 {
		return fmt.Errorf("%q has no placeholder, so all clients would share it: "+
			"write ip, header <name>, bearer, jwt <claim>, a placeholder such as {client_ip}, or global for one key", text)
	}
	t.source, t.parts = literals[0], nil
	for i, name := range names {
		p, err := t.newPart(name)
		if err != nil {
			return err
		}
		t.source, t.parts = t.source+"{"+p.name+"}"+literals[i+1], append(t.parts, p)
	}
	if t.source == "{"+placeholder.ClientIP+"}" {
		t.source = ipSource
	}
	return nil
}

func (t *template) provision(ctx caddy.Context, compile func() error) error {
	if err := compile(); err != nil {
		return err
	}
	t.logger = ctx.Logger()
	for _, p := range t.parts {
		p.field.WarnIfDropped(ctx)
		if p.name == "http.request.remote" {
			hint.Once(t.logger, "this key holds the client's port, so each connection gets a fresh limit", "{remote}", "write key ip")
		}
		if isListHeader(p.name) {
			hint.Once(t.logger, "a client can add to this header, and so get a fresh limit", p.field.Name, "write key ip, and set trusted_proxies")
		}
	}
	return nil
}

func (t *template) describe(compile func() error) (d Description) {
	if t.parts == nil && compile() != nil {
		return d // Provision reports it
	}
	d.Source = t.source
	for _, p := range t.parts {
		d.Placeholders = append(d.Placeholders, p.name)
	}
	return d
}

// Resolve implements [Resolver].
func (t *template) Resolve(r *http.Request) (Key, error) {
	// One flat list, with each part's count, stays on the stack where a list of lists would not.
	values, counts, combinations := make([]string, 0, 4), make([]int, 0, 4), 1
	for i := range t.parts {
		list, err := t.read(r, &t.parts[i], make([]string, 0, field.MaxValues))
		if err != nil {
			return Key{}, err
		}
		values, counts = append(values, list...), append(counts, len(list))
		combinations = min(combinations*len(list), field.MaxValues+1)
	}
	switch {
	case combinations == 0:
		return Key{}, nil
	case combinations == 1:
		return t.join(values, counts, 0), nil
	case combinations > field.MaxValues:
		return Key{}, fmt.Errorf("the request's cookies make over %d keys", field.MaxValues)
	}
	several := make(SeveralKeys, combinations)
	for i := range several {
		several[i] = t.join(values, counts, i)
	}
	return Key{}, several
}

// read appends the values of one part, in their one spelling.
func (t *template) read(r *http.Request, p *part, values []string) ([]string, error) {
	var text string
	switch {
	case isListHeader(p.name):
		text = strings.Join(r.Header[p.field.Name], ",")
	case p.field.Kind != "":
		return p.field.Values(values, r, p.normalize)
	default:
		value, known := placeholder.GetWithCleanPath(r, p.name)
		if err, failed := value.(error); failed {
			return nil, err
		}
		if !known || value == nil && strings.HasPrefix(p.name, "http.vars.") {
			hint.Once(t.logger, "nothing had set this key placeholder when the limiter ran", p.name,
				"check its spelling; if authentication sets it, write authentication, ratelimit_engine and the content handler in one route")
		}
		text = caddy.ToString(value)
	}
	if text = p.normalize(text); p.name == placeholder.ClientIP {
		text = cmp.Or(text, unknownClient)
	}
	if text == "" {
		return values, nil
	}
	return append(values, text), nil
}

// join returns the key of one combination of the parts' values.
func (t *template) join(values []string, counts []int, combination int) Key {
	if len(counts) == 1 {
		return Key{t.source, values[combination]}
	}
	var joined []byte
	for _, count := range counts {
		// Quotes keep ("a b", "c") apart from ("a", "b c").
		joined = append(strconv.AppendQuote(joined, values[combination%count]), ' ')
		values, combination = values[count:], combination/count
	}
	return Key{t.source, string(joined[:len(joined)-1])}
}

// KeyOf implements [Resolver]. It takes one value for each placeholder.
func (t *template) KeyOf(values []string) Key {
	if len(values) != len(t.parts) {
		return Key{}
	}
	normal := make([]string, len(values))
	for i, value := range values {
		if normal[i] = t.parts[i].normalize(value); normal[i] == "" {
			return Key{}
		}
	}
	return t.join(normal, slices.Repeat([]int{1}, len(normal)), 0)
}

// unmarshalArgument reads a resolver that has one argument, and its block.
func (t *template) unmarshalArgument(d *caddyfile.Dispenser, target *string, compile func() error) error {
	d.Next()
	if err := syntax.String(target)("key "+d.Val(), d); err != nil {
		return err
	}
	if err := compile(); err != nil {
		return syntax.Mistakef("key", "%v", err)
	}
	if d.CountRemainingArgs() > 0 {
		return nil // the caller says that they are too many
	}
	return t.unmarshalBlock(d)
}
