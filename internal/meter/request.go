package meter

import (
	"bytes"
	"cmp"
	"encoding/json"
	"maps"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/go-faster/jx"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/body"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/jsonpath"
)

// The terms of an estimate.
const (
	bytesPerToken = 4
	mediaTokens   = 1500 // for an image, a sound or a document, whose size says little
	usualOutput   = 1024 // for a request that sets no bound
	shortestMedia = 1024 // in bytes
)

const maxOptions = 4 << 10 // the bytes of stream_options

// The fields of a request, by their position in requestPaths.
const (
	stream = iota
	streamOptions
	includeUsage
	firstCount                  // how many answers
	firstBound = firstCount + 5 // the most tokens in each
)

var (
	requestPaths = []string{
		"stream", "stream_options", "stream_options.include_usage",
		"n", "generationConfig.candidateCount", "generationConfig.candidate_count", "generation_config.candidateCount", "generation_config.candidate_count",
		"max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "options.num_predict",
		"generationConfig.maxOutputTokens", "generationConfig.max_output_tokens", "generation_config.maxOutputTokens", "generation_config.max_output_tokens",
	}
	requestSet = jsonpath.NewSet(requestPaths...)

	// mediaNames are those under which the APIs take base64.
	mediaNames = []string{"url", "image_url", "file_data", "data", "images", "image", "result"}
)

// Request is what a call to a model says of its cost. The zero Request has no body.
type Request struct {
	input, output int64

	// To ask for usage, replace old with options. Without options there is no need.
	old     body.Span
	options []byte
}

// ReadRequest reads a call's body. Its errors are handler errors, and come with a Request all the same.
func ReadRequest(b *body.Body, r *http.Request) (*Request, error) {
	if onlyCounts(r) {
		return new(Request), nil
	}
	text := b.JSON()
	if text == nil {
		if len(b.Bytes()) == 0 {
			return new(Request), nil
		}
		return &Request{input: mediaTokens, output: usualOutput}, nil // as a recording to transcribe
	}
	var ambiguity error
	raw, prompt := make([][]byte, len(requestPaths)), promptSize{text: len(text)}
	visitor := jsonpath.Visitor{
		Found: func(field int, d *jx.Decoder) error {
			value, err := d.Raw()
			if field < firstCount || count(value) >= count(raw[field]) { // a batch can have several
				raw[field] = value
			}
			return err
		},
		Ambiguous: func(field int, how string) {
			if ambiguity == nil {
				ambiguity = body.Ambiguous(requestPaths[field], how)
			}
		},
	}
	documents := 0
	if visitor.Document = func() { documents++ }; len(text) > shortestMedia {
		visitor.Other = prompt.read
	}
	if requestSet.Walk(jx.DecodeBytes(text), &visitor) != nil {
		return new(Request), body.ErrNotJSON
	}
	request := &Request{input: prompt.tokens(), output: mostOutput(raw, r)}
	switch {
	case !TakesIncludeUsage(r) || raw[stream] == nil:
	case documents > 1 || text[0] != '{':
		return request, body.Ambiguous("stream", "is not in a single object")
	case len(raw[streamOptions]) > maxOptions:
		return request, body.Ambiguous("stream_options", "is over 4 KiB")
	case isOn(raw[stream]) && string(raw[includeUsage]) != "true":
		old, options := usageOption(text, raw[streamOptions])
		request.old, request.options = b.SpanOf(old), options
	}
	return request, ambiguity
}

// TakesIncludeUsage reports whether a request is for one of the APIs whose streams lack usage unless asked.
// The others refuse the option.
func TakesIncludeUsage(r *http.Request) bool {
	return strings.Contains(strings.ToLower(r.URL.Path), "completions")
}

// onlyCounts reports whether a request asks for the size of a prompt, which costs nothing.
func onlyCounts(r *http.Request) bool {
	isSuffix := func(end string) bool { return strings.HasSuffix(r.URL.Path, end) }
	return !TakesIncludeUsage(r) && slices.ContainsFunc([]string{"/count_tokens", ":countTokens", "/input_tokens", "/tokenize"}, isSuffix)
}

// isOn is true for 1 and "yes" too, as Python's servers read them.
func isOn(raw []byte) bool {
	return !slices.Contains([]string{"false", "null", "0", `"false"`}, string(raw))
}

// count reads a number that may be in quotes. Any other value is 0.
func count(raw []byte) int64 {
	if raw == nil {
		return 0
	}
	number, err := strconv.ParseFloat(string(bytes.Trim(raw, `"`)), 64)
	if err != nil || !(number > 0) {
		return 0
	}
	return int64(min(number, engine.MaxUnits))
}

func mostOutput(raw [][]byte, r *http.Request) int64 {
	var answers, each int64
	for _, value := range raw[firstCount:firstBound] {
		answers = max(answers, count(value))
	}
	for _, value := range raw[firstBound:] {
		each = max(each, count(value))
	}
	if each == 0 && strings.Contains(strings.ToLower(path.Base(r.URL.Path)), "embed") {
		return 0
	}
	return min(max(answers, 1), 1<<20) * cmp.Or(each, usualOutput)
}

// usageOption returns the part of a body to replace so that it asks for usage, and what to put there.
func usageOption(text, options []byte) (old, replacement []byte) {
	if options == nil {
		return text[1:1], []byte(`"stream_options":{"include_usage":true},`)
	}
	members := map[string]json.RawMessage{"include_usage": json.RawMessage("true")}
	var sent map[string]json.RawMessage
	_ = json.Unmarshal(options, &sent) // any other value has no options to keep
	delete(sent, "include_usage")
	maps.Copy(members, sent)
	replacement, _ = json.Marshal(members) // they were just decoded
	return options, replacement
}

// promptSize measures a body, with its media apart.
type promptSize struct {
	text  int // in bytes
	media int
}

func (p *promptSize) read(name []byte, d *jx.Decoder) error {
	switch d.Next() {
	case jx.Object:
		return d.ObjBytes(func(d *jx.Decoder, name []byte) error { return p.read(name, d) })
	case jx.Array:
		return d.Arr(func(d *jx.Decoder) error { return p.read(name, d) })
	}
	raw, err := d.Raw()
	if len(raw) > shortestMedia && slices.Contains(mediaNames, string(name)) && !bytes.Contains(raw, []byte(" ")) {
		p.text, p.media = p.text-len(raw), p.media+1
	}
	return err
}

func (p *promptSize) tokens() int64 {
	return int64((p.text+bytesPerToken-1)/bytesPerToken + p.media*mediaTokens)
}

// Estimate returns the most tokens of a kind that the request is likely to use, and 1 at least.
func (q *Request) Estimate(kind Kind) (units int64) {
	if kind&Input != 0 {
		units += q.input
	}
	if kind&Output != 0 {
		units += q.output
	}
	return max(units, 1)
}

// AskForUsage makes the request ask for the usage of its stream, and reports whether that has changed it.
func (q *Request) AskForUsage(b *body.Body, r *http.Request) bool {
	options := q.options
	q.options = nil
	return options != nil && b.Replace(r, q.old, options)
}
