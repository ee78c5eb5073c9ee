package body

import (
	"bytes"
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/go-faster/jx"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/jsonpath"
)

// maxValue is the longest value of a field, in bytes.
const maxValue = 1 << 20

// Fields are some paths, which are looked for together.
type Fields struct {
	paths    []string
	loose    []string  // the paths, after asLoosePath
	mayBegin [256]bool // whether a byte can be the first of such a name in a form
	set      *jsonpath.Set
}

// NewFields compiles paths such as "user.email".
func NewFields(paths ...string) *Fields {
	paths = slices.Compact(slices.Sorted(slices.Values(paths)))
	f := &Fields{paths: paths, set: jsonpath.NewSet(paths...)}
	for _, path := range paths {
		f.loose = append(f.loose, asLoosePath.Replace(path))
		first := path[:min(1, len(path))]
		for _, letter := range []byte(first + strings.ToLower(first) + strings.ToUpper(first) + "%+ []._") {
			f.mayBegin[letter] = true
		}
	}
	return f
}

// result is what a request has for one path.
type result struct {
	text  string
	found bool
	err   error
}

// search collects the results for some fields, from each way of reading a request.
type search struct {
	*Fields
	results []result
}

func (s *search) add(path int, text string) {
	switch r := &s.results[path]; {
	case len(text) > maxValue:
		s.refuse(path, "is over 1 MiB")
	case !utf8.ValidString(text) || strings.ContainsRune(text, 0):
		s.refuse(path, "is not text in UTF-8")
	case r.found && r.text != text:
		s.refuse(path, "was sent twice with different values")
	default:
		r.text, r.found = text, true
	}
}

func (s *search) refuse(path int, how string) {
	if s.results[path].err == nil {
		s.results[path].err = Ambiguous(s.paths[path], how)
	}
}

func (s *search) refuseAll(err error) {
	for i := range s.results {
		s.results[i].err = cmp.Or(s.results[i].err, err)
	}
}

// Find looks for fields, so that [Body.Field] knows them after the body's release.
func (b *Body) Find(fields *Fields, r *http.Request) {
	data := b.Bytes()
	if data == nil || !slices.ContainsFunc(fields.paths, func(path string) bool { _, known := b.fields[path]; return !known }) {
		return
	}
	s := search{fields, make([]result, len(fields.paths))}
	if text := b.JSON(); text != nil {
		s.readJSON(text)
	}
	// One body can be both JSON and a form, with other values in each.
	if b.format.boundary != "" {
		s.readMultipart(data, b.format.boundary)
	} else if !b.format.isJSON {
		s.readForm(data)
	}
	if len(data) > 0 || r.Method != http.MethodGet && r.Method != http.MethodHead {
		s.readQuery(r.URL.RawQuery, len(data) > 0)
	}
	for i, path := range fields.paths {
		b.fields[path] = s.results[i]
	}
}

// Field returns the text of a field, or "" if the body lacks it.
func (b *Body) Field(path string, r *http.Request) (string, error) {
	if _, known := b.fields[path]; !known {
		b.Find(NewFields(path), r)
	}
	if result := b.fields[path]; result.err != nil {
		return "", result.err
	}
	return b.fields[path].text, nil
}

func (s *search) readJSON(text []byte) {
	if s.set.Walk(jx.DecodeBytes(text), &jsonpath.Visitor{Found: s.readValue, Ambiguous: s.refuse}) != nil {
		s.refuseAll(ErrNotJSON)
	}
}

func (s *search) readValue(path int, d *jx.Decoder) error {
	kind := d.Next()
	raw, err := d.Raw()
	if err != nil {
		return err
	}
	switch kind {
	case jx.Object, jx.Array:
		s.refuse(path, notOneValue)
	case jx.Null:
		s.add(path, "")
	case jx.String:
		text, err := jx.DecodeBytes(raw).Str()
		s.add(path, text)
		return err
	case jx.Number:
		s.add(path, plainNumber(raw))
	default:
		s.add(path, string(raw))
	}
	return nil
}

const notOneValue = "is a list, an object or a file"

// plainNumber gives 100, 100.0 and 1e2 one spelling, and leaves a long whole number exact.
func plainNumber(raw []byte) string {
	if number, err := strconv.ParseFloat(string(raw), 64); err == nil && bytes.ContainsAny(raw, ".eE") {
		return strconv.FormatFloat(number, 'f', -1, 64)
	}
	return string(raw)
}

// readQuery is for the many frameworks that take a field from the query as well as from the body.
func (s *search) readQuery(query string, hasBody bool) {
	if query == "" {
		return
	}
	inQuery := search{s.Fields, make([]result, len(s.paths))}
	inQuery.readForm([]byte(query))
	for i, r := range inQuery.results {
		switch {
		case !hasBody:
			s.results[i] = r
		case r.err != nil || r.text != "" && r.text != s.results[i].text:
			s.refuse(i, "has another value in the query")
		}
	}
}
