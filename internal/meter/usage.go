package meter

import (
	"bytes"
	"slices"
	"strings"

	"github.com/go-faster/jx"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/jsonpath"
)

// figure is one number that a model API reports.
type figure uint8

const (
	promptTokens figure = iota // all of the input
	inputTokens                // for Anthropic, without the two below
	cacheWrites
	cacheReads
	toolInput
	outputTokens
	thoughts
	totalTokens
	figures

	// These are not numbers.
	eventType
	done
	firstChoice
)

type usagePath struct {
	path string
	figure
}

// usageObject is that of OpenAI's APIs and of Anthropic's.
func usageObject(at string) []usagePath {
	return []usagePath{
		{at + ".prompt_tokens", promptTokens}, {at + ".completion_tokens", outputTokens}, {at + ".total_tokens", totalTokens},
		{at + ".input_tokens", inputTokens}, {at + ".output_tokens", outputTokens},
		{at + ".cache_creation_input_tokens", cacheWrites}, {at + ".cache_read_input_tokens", cacheReads},
	}
}

// layout is where one form of response has its usage.
type layout struct {
	paths []usagePath
	set   *jsonpath.Set
	words [][]byte // a line with usage has one of these
}

func newLayout(paths []usagePath, words ...string) *layout {
	l := &layout{paths: paths}
	var names []string
	for _, p := range paths {
		names = append(names, p.path)
	}
	for _, word := range words {
		l.words = append(l.words, []byte(word))
	}
	l.set = jsonpath.NewSet(names...)
	return l
}

var (
	gemini = []usagePath{
		{"usageMetadata.promptTokenCount", promptTokens}, {"usageMetadata.toolUsePromptTokenCount", toolInput},
		{"usageMetadata.candidatesTokenCount", outputTokens}, {"usageMetadata.thoughtsTokenCount", thoughts},
		{"usageMetadata.totalTokenCount", totalTokens},
	}
	ollama = []usagePath{{"prompt_eval_count", promptTokens}, {"eval_count", outputTokens}, {"done", done}}

	inDocuments = newLayout(slices.Concat(usageObject("usage"), gemini, ollama), "usage", "eval_count", "true")

	// Only events wrap the answer: in "response" for OpenAI's responses API, and in "message" for Anthropic.
	inEvents = newLayout(slices.Concat(usageObject("usage"), usageObject("response.usage"), usageObject("message.usage"), gemini,
		[]usagePath{{"type", eventType}, {"choices.0", firstChoice}}), "usage")
)

var lastEvents = []string{"response.completed", "response.incomplete", "response.failed"}

// usage counts a model's tokens. A later figure replaces an earlier one.
type usage struct {
	*layout
	figures [figures]int64
	found   bool
	final   bool
	opening bool // the figures are those from before the answer

	// Of the latest event.
	hasFigures, hasChoice bool
}

// mayCount passes over "usage":null, which OpenAI puts in every event.
func (u *usage) mayCount(line []byte) bool {
	for _, word := range u.words {
		for _, rest, found := bytes.Cut(line, word); found; _, rest, found = bytes.Cut(rest, word) {
			if nullValue(rest) == 0 {
				return true
			}
		}
	}
	return false
}

// nullValue returns the length of the `":null` that follows a name, or 0.
func nullValue(rest []byte) int {
	for _, null := range [...]string{`":null`, `": null`} {
		if len(rest) >= len(null) && string(rest[:len(null)]) == null {
			return len(null)
		}
	}
	return 0
}

func (u *usage) read(d *jx.Decoder, afterDocument func()) {
	u.hasFigures, u.hasChoice = false, false
	_ = u.set.Walk(d, &jsonpath.Visitor{Document: afterDocument, Found: u.readFigure}) // what came before a fault still counts
}

func (u *usage) readFigure(path int, d *jx.Decoder) error {
	switch f := u.paths[path].figure; {
	case f == eventType && d.Next() == jx.String:
		name, err := d.Str()
		u.final = u.final || slices.Contains(lastEvents, name)
		return err
	case f == done && d.Next() == jx.Bool:
		isDone, err := d.Bool()
		u.final, u.found = u.final || isDone, u.found || isDone // Ollama leaves out counts of 0
		return err
	case f < figures:
		units, ok, err := readUnits(d)
		if ok {
			u.figures[f], u.found, u.hasFigures = units, true, true
			u.opening = strings.HasPrefix(u.paths[path].path, "message.")
		}
		return err
	default:
		u.hasChoice = u.hasChoice || f == firstChoice
		return d.Skip()
	}
}

func (u *usage) reading(kind Kind, p *progress) Reading {
	f := &u.figures
	// A gateway may give the input in both OpenAI's terms and Anthropic's.
	input := max(f[promptTokens]+f[toolInput], f[inputTokens]+f[cacheWrites]+f[cacheReads])
	output := f[outputTokens] + f[thoughts]
	if input+output == 0 {
		input = f[totalTokens] // as for embeddings
	}
	output = max(output, f[totalTokens]-input) // some count reasoning only in the total

	r := Reading{Found: u.found && (!u.opening || p.ended), Final: u.found && (u.final || p.ended)}
	if kind&Input != 0 {
		r.Units += input
	}
	if r.Least = r.Units; kind&Output != 0 {
		r.Units += output
		r.Least = max(r.Units, p.events) // an event carries a token at least, but for a few at the start
	}
	return r
}
