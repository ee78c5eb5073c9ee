package meter_test

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/meter"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/llmtest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func source(words string) meter.Source {
	s, _, _ := meter.Parse(strings.Fields(words))
	return s
}

// response is one run of a meter.
type response struct {
	llmtest.Sample
	words, coding string
	hide          bool
}

func (r response) begin(to http.ResponseWriter) *meter.Writer {
	request := httptest.NewRequest(http.MethodPost, "/", nil)
	w := meter.NewWriter(to, request)
	if w.Add(source(r.words), request); r.hide {
		w.HideUsage(request)
	}
	w.Begin(http.Header{"Content-Type": {r.Type}, "Content-Encoding": {r.coding}})
	return w
}

// pass writes the body in chunks of the sizes that a function gives, and returns what the client gets.
func (r response) pass(size func() int) (meter.Reading, string) {
	client := httptest.NewRecorder()
	w := r.begin(client)
	for rest := r.Body; rest != ""; {
		chunk := []byte(rest[:min(size(), len(rest))])
		_, _ = w.Write(chunk)
		rest = rest[len(chunk):]
		clear(chunk) // as a proxy reuses its buffer
	}
	w.Close()
	return w.Reading(source(r.words)), client.Body.String()
}

func whole() int { return 1 << 30 }

func upTo(most int, seed uint64) func() int {
	random := rand.New(rand.NewPCG(seed, 0))
	return func() int { return 1 + random.IntN(most) }
}

type flusher interface {
	io.WriteCloser
	Flush() error
}

var encoders = map[string]func(io.Writer) flusher{
	"gzip":    func(w io.Writer) flusher { return gzip.NewWriter(w) },
	"deflate": func(w io.Writer) flusher { return zlib.NewWriter(w) },
	"br":      func(w io.Writer) flusher { return brotli.NewWriter(w) },
	"zstd":    func(w io.Writer) flusher { e, _ := zstd.NewWriter(w); return e },
}

// encode compresses a text, and leaves the stream open unless it is to end.
func encode(coding, text string, end bool) string {
	var encoded bytes.Buffer
	encoder := encoders[coding](&encoded)
	_, _ = io.WriteString(encoder, text)
	if _ = encoder.Flush(); end {
		_ = encoder.Close()
	}
	return encoded.String()
}

func TestAnySplitOfAnySampleGivesItsUsage(t *testing.T) {
	for name, sample := range llmtest.Samples {
		long := strings.Replace(sample.Body, `{"`, `{"padding":"`+strings.Repeat("x", 70_000)+`","`, 9)
		forms := map[string]response{
			"plain":        {Sample: sample},
			"a BOM":        {Sample: llmtest.Sample{Type: sample.Type, Body: "\uFEFF" + sample.Body}},
			"keep-alives":  {Sample: llmtest.Sample{Type: sample.Type, Body: "\n\n" + sample.Body}},
			"CRLF":         {Sample: llmtest.Sample{Type: strings.ToUpper(sample.Type), Body: strings.ReplaceAll(strings.ReplaceAll(sample.Body, "\r", ""), "\n", "\r\n")}},
			"no last line": {Sample: llmtest.Sample{Type: sample.Type, Body: strings.TrimSpace(sample.Body)}},
			"long lines":   {Sample: llmtest.Sample{Type: sample.Type, Body: long}},
			"two codings":  {Sample: llmtest.Sample{Type: sample.Type, Body: encode("br", encode("gzip", sample.Body, true), true)}, coding: "GZIP, br"},
		}
		for coding := range encoders {
			forms[coding] = response{Sample: llmtest.Sample{Type: sample.Type, Body: encode(coding, sample.Body, true)}, coding: coding}
			forms[coding+", cut short"] = response{Sample: llmtest.Sample{Type: sample.Type, Body: encode(coding, sample.Body, false)}, coding: coding}
		}
		for form, r := range forms {
			for i, most := range []int{1, 3, 17, 200, 5000, 1 << 20} {
				for words, want := range map[string]int64{"tokens": llmtest.Total, "tokens input": llmtest.Input, "tokens output": llmtest.Output} {
					r.words = words
					reading, sent := r.pass(upTo(max(most, len(r.Body)/2000), uint64(i)))
					what := fmt.Sprint(name, ", ", form, ", ", words, ", chunks up to ", most)
					testenv.Equal(t, what, reading.Units, want)
					testenv.Equal(t, what+": the client has the same bytes", sent == r.Body, true)
				}
			}
		}
	}
}

// SDKs hang up as soon as they have the last event, and must not pay the reservation for that.
func TestUsageIsFinalOnlyAtTheLastEvent(t *testing.T) {
	for name, last := range map[string]string{
		"chat": `"usage":{"prompt_tokens":120`, "chat stream": "data: [DONE]\n", "running totals": "data: [DONE]\n", "messages stream": "event: message_stop",
		"responses stream": "event: response.completed", "ollama stream": `"done":true`,
	} {
		r := response{Sample: llmtest.Samples[name], words: "tokens"}
		reading, _ := r.pass(whole)
		testenv.Equal(t, name, reading.Final, true)
		r.Body = r.Body[:strings.LastIndex(r.Body, last)]
		reading, _ = r.pass(whole)
		testenv.Equal(t, name+", cut short", reading.Final, false)
	}
}

func TestReadings(t *testing.T) {
	const none = -1
	for _, test := range []struct {
		words, kind, body string
		want              int64
	}{
		{"tokens", llmtest.JSON, `{"choices":[{"usage":{"total_tokens":5}}],"message":{"usage":{"input_tokens":5}},"usage":null}`, none},
		{"tokens", "text/plain", `{"usage":{"total_tokens":0}}`, none},
		{"tokens", llmtest.Events, `{"usage":{"total_tokens":0}}` + "\n", none},
		{"tokens", llmtest.JSON, `{"usage":{"total_tokens":-5,"prompt_tokens":"5"}}`, none},
		{"tokens", llmtest.JSON, `{"usage":{"total_tokens":1e30}}`, 1_000_000_000_000},
		{"tokens input", llmtest.JSON, `{"usage":{"total_tokens":7}}`, 7},
		{"tokens output", llmtest.JSON, `{"usage":{"prompt_tokens":7,"completion_tokens":1,"total_tokens":20}}`, 13},
		{"tokens", llmtest.JSON, `{"usage":{"prompt_tokens":100,"cache_read_input_tokens":90,"completion_tokens":1}}`, 101},
		{"tokens", llmtest.Lines, `{"done": true}`, 0},
		{"tokens", llmtest.Events, "data:{\"usage\":{\"total_tokens\":1}}\ndata:{\"usage\":{\"total_tokens\":2}}\n", 2},
		{"json extensions.cost", "application/graphql-response+json", `{"data":{"extensions":{"cost":1}},"extensions":{"cost":11.2}}`, 12},
		{"json extensions.cost", llmtest.JSON, `[{"extensions":{"cost":500}},{"extensions":{"cost":1}}]`, 501},
		{"json extensions.cost", llmtest.Events, "data: {\"extensions\":{\"cost\":5}}\n\ndata: {\"extensions\":{\"cost\":8}}\n\n", 8},
		{"json costs.1", llmtest.Lines, `{"costs":[1,2,3]}`, 2},
		{"json 1.cost", llmtest.JSON, `[{"cost":1},{"cost":2}]`, 2},
		{"json cost", llmtest.JSON, `{"cost":{"cost":1}}`, none},
		{"bytes", "image/png", "12345", 5},
	} {
		reading, _ := response{Sample: llmtest.Sample{Type: test.kind, Body: test.body}, words: test.words}.pass(whole)
		if !reading.Found {
			reading.Units = none
		}
		testenv.Equal(t, test.words+" in "+test.body, reading.Units, test.want)
	}
}

func TestHiddenUsageLeavesTheStreamAsItWouldHaveBeen(t *testing.T) {
	asked, plain := llmtest.ChatStream(true).Body, llmtest.ChatStream(false).Body
	long := "data: " + llmtest.ChatChunk(`{"delta":{"content":"`+strings.Repeat("x", 70_000)+`"}}`, "") + "\n\n"
	for from, want := range map[string]string{
		asked:                                   plain,
		strings.ReplaceAll(asked, "\n", "\r\n"): strings.ReplaceAll(plain, "\n", "\r\n"),
		": hello\n\n" + long + asked + "data:":  ": hello\n\n" + long + plain + "data:",
		"data: {\"usage\": null, \"choices\": []}\n\ndata: {\"a\": 1, \"usage\": null}\n\n" + asked: "data: {\"choices\": []}\n\ndata: {\"a\": 1}\n\n" + plain,
		"data: {\"a\":{\"b\":1,\"usage\":null}}\n\n" + asked:                                        "data: {\"a\":{\"b\":1,\"usage\":null}}\n\n" + plain,
		llmtest.Samples["running totals"].Body:                                                      llmtest.Samples["running totals"].Body,
	} {
		for seed := range uint64(20) {
			reading, sent := response{Sample: llmtest.Sample{Type: llmtest.Events, Body: from}, words: "tokens", hide: true}.pass(upTo(1+int(seed*seed), seed))
			testenv.Equal(t, "the stream", sent, want)
			testenv.Equal(t, "the usage", reading.Units, llmtest.Total)
		}
	}
}

// socket notes the reader that it is given, since sendfile needs the file itself.
type socket struct {
	http.ResponseWriter
	from io.Reader
}

func (s *socket) ReadFrom(from io.Reader) (int64, error) {
	s.from = from
	return io.CopyN(io.Discard, from, 3) // and then the client leaves
}

func TestCountingBytesKeepsSendfile(t *testing.T) {
	client, file := new(socket), strings.NewReader("12345")
	w := response{Sample: llmtest.Sample{Type: llmtest.JSON}, words: "bytes"}.begin(client)
	_, _ = w.ReadFrom(file)
	w.Close()
	testenv.Equal[io.Reader](t, "the reader", client.from, file)
	testenv.Equal(t, "the bytes", w.Reading(source("bytes")).Units, 3)
}

type discard struct{ http.ResponseWriter }

func (discard) Write(chunk []byte) (int, error) { return len(chunk), nil }

func TestMemoryDoesNotGrowWithTheBody(t *testing.T) {
	for _, form := range []struct{ kind, start, repeated, end string }{
		{llmtest.JSON, `{"text":"`, "x", `","usage":{"total_tokens":9}}`},
		{llmtest.JSON, `{"data":[`, `{"a":[0.5]},`, `1],"usage":{"total_tokens":9}}`},
		{llmtest.Events, `data: {"response":{"text":"`, "x", `","usage":{"total_tokens":9}}}`},
		{llmtest.Events, "", "data: {\"usage\":null}\n\n", `data: {"usage":{"total_tokens":9}}`},
		{llmtest.Events, ":", "x", "\n" + `data: {"usage":{"total_tokens":9}}`},
	} {
		goroutines, chunk := runtime.NumGoroutine(), bytes.Repeat([]byte(form.repeated), 32<<10/len(form.repeated))
		w, before := response{Sample: llmtest.Sample{Type: form.kind}, words: "tokens", hide: true}.begin(discard{}), testenv.LiveHeap()
		_, _ = io.WriteString(w, form.start)
		for range 256 {
			_, _ = w.Write(chunk)
		}
		testenv.Equal(t, form.start+" takes under 512 KiB for 8 MiB", testenv.LiveHeap()-before < 512<<10, true)
		_, _ = io.WriteString(w, form.end)
		w.Close()
		testenv.Equal(t, form.start, w.Reading(source("tokens")).Units, 9)
		testenv.Equal(t, "no goroutine is left", runtime.NumGoroutine() <= goroutines, true)
	}
}

func FuzzScanners(f *testing.F) {
	kinds := []string{llmtest.JSON, llmtest.Events, llmtest.Lines}
	for _, sample := range llmtest.Samples {
		for kind := range kinds {
			f.Add(sample.Body, uint8(kind), uint64(kind))
		}
	}
	f.Fuzz(func(t *testing.T, body string, kind uint8, seed uint64) {
		for _, r := range []response{{words: "tokens"}, {words: "tokens", hide: true}, {words: "json usage.total_tokens"}} {
			r.Sample = llmtest.Sample{Type: kinds[int(kind)%len(kinds)], Body: body}
			want, wantSent := r.pass(whole)
			got, sent := r.pass(upTo(1+int(seed%40), seed))
			testenv.Equal(t, "the reading", got, want)
			testenv.Equal(t, "what is sent", sent, wantSent)
			testenv.Equal(t, "it is sent as it came, and costs 0 or more", (r.hide || sent == body) && got.Units >= 0, true)
		}
	})
}
