package bench

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/body"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/meter"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/llmtest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

// answer is a response that repeats one piece.
type answer struct {
	name, kind, start, piece, end string
	pieces                        int
	flushes                       bool // after each piece, as a model does
	call                          string
}

const (
	asks     = `{"stream":true,"stream_options":{"include_usage":true}}`
	usageEnd = `"usage":{"total_tokens":1000000}}`
)

var (
	chatEvent = "data: " + llmtest.ChatChunk(`{"index":0,"delta":{"content":" because"},"logprobs":null,"finish_reason":null}`, `,"usage":null`) + "\n\n"
	chatEnd   = `data: {"choices":[],` + usageEnd + "\n\ndata: [DONE]\n\n"

	answers = []answer{
		{name: "events", kind: llmtest.Events, piece: chatEvent, end: chatEnd, pieces: 2000, flushes: true, call: asks},
		{name: "events, usage hidden", kind: llmtest.Events, piece: chatEvent, end: chatEnd, pieces: 2000, flushes: true, call: `{"stream":true}`},
		{name: "events unflushed", kind: llmtest.Events, piece: strings.Repeat(chatEvent, 100), end: chatEnd, pieces: 200, call: asks},
		{name: "lines", kind: llmtest.Lines, pieces: 2000, flushes: true, call: "{}", end: `{"done":true,"eval_count":1000000}` + "\n",
			piece: `{"model":"llama3.2","created_at":"2027-01-02T17:04:57.499127Z","message":{"role":"assistant","content":" because"},"done":false}` + "\n"},
		{name: "2 KB of JSON", kind: llmtest.JSON, start: `{"choices":[{"message":{"content":"`, piece: strings.Repeat(`Some words.\n`, 150), end: `"}}],` + usageEnd, pieces: 1, call: "{}"},
		{name: "6 MB of embeddings", kind: llmtest.JSON, start: `{"data":[`, piece: strings.Repeat("-0.006929283,", 2400), end: "0]," + usageEnd, pieces: 200, call: "{}"},
	}
)

func (a *answer) write(w http.ResponseWriter) {
	w.Header().Set("Content-Type", a.kind)
	_, _ = io.WriteString(w, a.start) // the client checks what arrives
	for piece, i := []byte(a.piece), 0; i < a.pieces; i++ {
		if _, _ = w.Write(piece); a.flushes {
			_ = http.NewResponseController(w).Flush()
		}
	}
	_, _ = io.WriteString(w, a.end)
}

// BenchmarkProxy calls an upstream through a Caddy process, by turns with and without the
// limiter. It reports the median of the ratios between their throughputs.
func BenchmarkProxy(b *testing.B) {
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		position, _ := strconv.Atoi(r.URL.RawQuery)
		answers[position].write(w)
	}))
	defer upstream.Close()
	node := testcaddy.Start(b, testcaddy.Config{Site: fmt.Sprintf(
		"ratelimit_engine /metered/* 1000000000000 1s {\ncost tokens\nresponse_cost tokens\n}\nreverse_proxy %s", upstream.Listener.Addr())})
	for position, a := range answers {
		b.Run(a.name, func(b *testing.B) {
			rate := func(path string) float64 {
				calls, start := 0, time.Now()
				for ; time.Since(start) < 100*time.Millisecond; calls++ {
					response, err := http.Post(fmt.Sprintf("http://%s/%s/completions?%d", node.Addr, path, position), llmtest.JSON, strings.NewReader(a.call))
					testenv.Check(b, err)
					_, err = io.Copy(io.Discard, response.Body)
					testenv.Check(b, err)
					testenv.Equal(b, "the status", response.StatusCode, http.StatusOK)
				}
				return float64(calls) / time.Since(start).Seconds()
			}
			var ratios, rates []float64
			for b.Loop() {
				plain := rate("plain")
				ratios, rates = append(ratios, rate("metered")/plain), append(rates, plain*float64(len(a.piece)*a.pieces)/1e6)
			}
			testenv.Equal(b, "missing costs", node.Metric("missing_cost_total"), 0)
			b.ReportMetric(slices.Sorted(slices.Values(ratios))[len(ratios)/2], "of-unmetered")
			b.ReportMetric(slices.Sorted(slices.Values(rates))[len(rates)/2], "unmetered-MB/s")
		})
	}
}

// scan passes an answer through a meter alone, and calls a function just before its end.
func scan(b *testing.B, a *answer, beforeEnd func()) {
	r, source := &http.Request{Header: http.Header{}}, meter.Source{Kind: meter.Tokens}
	w := meter.NewWriter(&nullWriter{header: http.Header{}}, r)
	if w.Add(source, r); strings.Contains(a.name, "hidden") {
		w.HideUsage(r)
	}
	w.Begin(http.Header{"Content-Type": {a.kind}})
	a.write(w)
	beforeEnd()
	w.Close()
	testenv.Equal(b, "the usage", w.Reading(source).Units, 1_000_000)
}

// BenchmarkScan gives the time that the meter adds to a chunk, and its heap at the end of 1 GB.
func BenchmarkScan(b *testing.B) {
	for _, a := range answers {
		b.Run(a.name, func(b *testing.B) {
			a.flushes = false
			b.SetBytes(int64(len(a.piece) * a.pieces))
			for b.Loop() {
				scan(b, &a, func() {})
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/1e3/float64(b.N*a.pieces), "µs/chunk")
			before := testenv.LiveHeap()
			a.pieces = 1 << 30 / len(a.piece)
			scan(b, &a, func() { b.ReportMetric(float64(testenv.LiveHeap()-before)/1e3, "KB-at-1GB") })
		})
	}
}

// BenchmarkRequestBody reads a call, finds its model and estimates its tokens.
func BenchmarkRequestBody(b *testing.B) {
	fields := body.NewFields("model")
	for _, size := range []int{1e3, 1e5, 3e7} {
		turn := `{"role":"user","content":"` + strings.Repeat(`Say \"hello\" in some words.\n`, 30) + `"},`
		call := []byte(`{"messages":[` + strings.Repeat(turn, size/len(turn)) + `{}],"model":"m","max_tokens":100}`)
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			b.SetBytes(int64(len(call)))
			for b.Loop() {
				r := &http.Request{URL: new(url.URL), Header: http.Header{"Content-Type": {"application/json"}}, ContentLength: int64(len(call)), Body: io.NopCloser(bytes.NewReader(call))}
				read, err := body.Read(r, "", body.DefaultMax)
				testenv.Check(b, err)
				read.Find(fields, r)
				_, err = meter.ReadRequest(read, r)
				testenv.Check(b, err)
				read.Release()
			}
		})
	}
}
