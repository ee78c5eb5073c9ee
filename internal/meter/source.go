// Package meter finds what a request has used in the body of its response, as
// that passes: a model's tokens, any number in JSON, or the bytes themselves.
package meter

import (
	"errors"
	"strings"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/jsonpath"
)

// Kind is what a source counts.
type Kind uint8

// The kinds. Tokens is both Input and Output.
const (
	Input Kind = 1 << iota
	Output
	Bytes
	JSON

	Tokens = Input | Output
)

// Source says what to count. The zero Source counts nothing.
type Source struct {
	Kind Kind
	Path string // for JSON

	set *jsonpath.Set
}

// Parse reads "tokens [input|output]", "bytes" or "json <path>", and returns the
// words after it. If the first is none of these, the source is zero.
func Parse(words []string) (_ Source, rest []string, _ error) {
	switch first, second := wordAt(words, 0), wordAt(words, 1); {
	case first == "tokens" && second == "input":
		return Source{Kind: Input}, words[2:], nil
	case first == "tokens" && second == "output":
		return Source{Kind: Output}, words[2:], nil
	case first == "tokens":
		return Source{Kind: Tokens}, words[1:], nil
	case first == "bytes":
		return Source{Kind: Bytes}, words[1:], nil
	case first == "json" && second == "":
		return Source{}, nil, errors.New("json needs the path of a number, as in json extensions.cost.actual")
	case first == "json":
		return Source{Kind: JSON, Path: words[1], set: jsonpath.NewSet(words[1])}, words[2:], jsonpath.Check(words[1])
	}
	return Source{}, words, nil
}

func wordAt(words []string, position int) string {
	if position < len(words) {
		return strings.ToLower(words[position])
	}
	return ""
}

var kindWords = map[Kind]string{Tokens: "tokens", Input: "tokens input", Output: "tokens output", Bytes: "bytes"}

// String returns the words that [Parse] reads.
func (s Source) String() string {
	if s.Kind == JSON {
		return "json " + s.Path
	}
	return kindWords[s.Kind]
}

// Reading is what a response has shown of its cost so far.
type Reading struct {
	Units int64
	Found bool // the response has reported Units
	Final bool // no later part of it can change them

	// Least is a lower bound for a response that was cut short or has not reported its cost.
	Least int64
}
