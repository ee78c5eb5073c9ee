// Package field reads one value that a client sends: a header, a cookie or a
// query parameter.
package field

import (
	"fmt"
	"net/http"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// Kinds of field.
const (
	Header = "header"
	Cookie = "cookie"
	Query  = "query"
)

// Field names a part of a request.
type Field struct {
	Kind, Name string
}

// New checks a field's name, and spells it as Caddy looks it up.
func New(kind, name string) (Field, error) {
	if name == "" || kind != Query && !httpguts.ValidHeaderFieldName(name) {
		return Field{}, fmt.Errorf("%q is not the name of a %s: write the name alone, as in X-Api-Key", name, kind)
	}
	switch kind {
	case Header:
		name = http.CanonicalHeaderKey(name)
	case Cookie:
		name = strings.ToLower(name)
	}
	return Field{kind, name}, nil
}

// Read returns the field's value, or "". Differing values are an error, since a
// client could be limited under one while the application reads another.
func (f Field) Read(r *http.Request) (string, error) {
	var values []string
	switch f.Kind {
	case Header:
		values = r.Header[f.Name]
	case Query:
		values = r.URL.Query()[f.Name]
	case Cookie:
		for _, cookie := range r.Cookies() {
			if strings.EqualFold(cookie.Name, f.Name) {
				values = append(values, cookie.Value)
			}
		}
	}
	if len(values) == 0 {
		return "", nil
	}
	for _, value := range values[1:] {
		if value != values[0] {
			return "", fmt.Errorf("the %s %s was sent twice with different values", f.Kind, f.Name)
		}
	}
	return values[0], nil
}
