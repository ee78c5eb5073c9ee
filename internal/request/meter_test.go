package request_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/llmtest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

const chat = "POST /v1/chat/completions"

func model(w http.ResponseWriter, r *http.Request) error {
	llmtest.Upstream(w, r)
	return nil
}

func reply(status int, kind, body string) caddyhttp.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) error {
		w.Header().Set("Content-Type", kind)
		w.WriteHeader(status)
		_, err := io.WriteString(w, body)
		return err
	}
}

// metered returns a site with one rule by the header Key, and a function that tells what a key has used.
func metered(t *testing.T, global, options string) (_ *site, used func(key string) int) {
	s := loadSite(t, global, "ratelimit_engine 1000000 1h {\nusage /usage\nkey header Key\n"+options+"\n}")
	return s, func(key string) (units int) {
		_, figure, _ := strings.Cut(s.expect("200", "/usage", key).Body.String(), `"used":`)
		_, _ = fmt.Sscanf(figure, "%d", &units)
		return units
	}
}

func (s *site) call(application caddyhttp.HandlerFunc, request, body string, headers ...string) *httptest.ResponseRecorder {
	return s.send(s.t.Context(), application, request, strings.NewReader(body), headers...)
}

func TestUsageCannotBeLeftOut(t *testing.T) {
	onEachBackend(t, func(t *testing.T, global string) {
		s, used := metered(t, global, "cost tokens\nresponse_cost tokens")
		for body, includesUsage := range map[string]bool{
			`{"stream":true}`: false, "\n{ \"stream_options\" : null , \"stream\" : true }": false, `{"stream":true,"stream_options":{}}`: false,
			`{"stream":true,"stream_options":{"include_usage":false,"x":1}}`: false, `{"stream":true,"stream_options":{"include_usage":true}}`: true,
		} {
			key := fmt.Sprintf("Key: %q", body)
			testenv.Equal(t, body, s.call(model, chat, body, key).Body.String(), llmtest.ChatStream(includesUsage).Body)
			testenv.Equal(t, "the cost of "+body, used(key), llmtest.Total)
		}
		for _, body := range []string{
			`{"stream":false,"stream":true}`, `{"Stream":true}`, `{"stream":true,"x":NaN}`, `{"stream":true}{"stream":false}`,
			`{"stream":true,"stream_options":{"include_usage":true,"Include_Usage":false}}`,
			`{"stream":true,"stream_options":{"include_usage":true},"stream_options":null}`,
		} {
			testenv.Equal(t, body, s.call(answer(http.StatusOK), chat, body).Code, http.StatusBadRequest)
		}
		// The other APIs refuse stream_options, and so does chat without a stream.
		for request, body := range map[string]string{chat: `{"stream":false}`, "POST /v1/messages": `{"stream":true}`, "POST /v1/responses": `{"stream":true}`} {
			testenv.Equal(t, request, s.call(echo, request, body).Body.String(), body)
		}
		testenv.Equal(t, "a stream by another spelling", s.call(echo, "POST /v1/chat/completions/", `{"stream":"yes"}`).Body.String(),
			`{"stream_options":{"include_usage":true},"stream":"yes"}`)
	})
}

func TestTwoLimitersMeterOneStream(t *testing.T) {
	const limiter = "ratelimit_engine 10000 1h {\nname %s\nusage /%[1]s\ncost tokens\nresponse_cost tokens %s\n}\n"
	s := newSite(t, "route {\n"+fmt.Sprintf(limiter, "in", "input")+fmt.Sprintf(limiter, "out", "output")+"}")
	testenv.Equal(t, "the stream", s.call(model, chat, `{"stream":true}`).Body.String(), llmtest.ChatStream(false).Body)
	testenv.Equal(t, "input", strings.Contains(s.expect("200", "/in").Body.String(), `"used":120,`), true)
	testenv.Equal(t, "output", strings.Contains(s.expect("200", "/out").Body.String(), `"used":45,`), true)
}

func TestCompressionCannotHideUsage(t *testing.T) {
	s := newSite(t, "ratelimit_engine 1000 1h {\nresponse_cost tokens\n}\nencode zstd gzip {\nminimum_length 1\n}")
	for _, coding := range []string{"gzip", "zstd"} {
		s.Advance(time.Hour)
		testenv.Equal(t, "the coding", s.call(model, chat, "{}", "Accept-Encoding: "+coding).Header().Get("Content-Encoding"), coding)
		testenv.Equal(t, "what is left", number(s.expect("200", "/"), "X-RateLimit-Remaining"), 999-llmtest.Total)
	}
	for sent, want := range map[string]string{"gzip,  BR": "gzip,  BR", "xz, gzip;q=0.5, *": "gzip;q=0.5", "dcb": "identity"} {
		s.serve(t.Context(), func(_ http.ResponseWriter, r *http.Request) error {
			testenv.Equal(t, sent, r.Header.Get("Accept-Encoding"), want)
			return nil
		}, "/", "Accept-Encoding: "+sent)
	}
}

func TestCostsFromBodiesThatEndEarly(t *testing.T) {
	stream := llmtest.Samples["messages stream"].Body
	start, delta := stream[:strings.Index(stream, "event: message_delta")], "data: "+llmtest.ChatChunk(`{"delta":{"content":"a"}}`, "")+"\n\n"
	for _, test := range []struct {
		name, options string
		answer        caddyhttp.HandlerFunc
		hangUp        bool
		want          int
	}{
		{"more was reserved", "cost 500\nresponse_cost tokens", reply(200, llmtest.Events, start), true, 500},
		{"more was seen", "cost 50\nresponse_cost tokens", reply(200, llmtest.Events, start), true, llmtest.Input + 1},
		{"after the last event", "cost 500\nresponse_cost tokens", reply(200, llmtest.Events, stream), true, llmtest.Total},
		{"just before the usage", "cost 50\nresponse_cost tokens", reply(200, llmtest.Events, strings.Repeat(delta, 3000)), true, 3000},
		{"before any answer", "cost 50\nresponse_cost tokens", nil, true, 50},
		{"a success with no usage", "cost 50\nresponse_cost tokens", reply(200, llmtest.JSON, "{}"), false, 50},
		{"a long stream with no usage", "cost 50\nresponse_cost tokens", reply(200, llmtest.Events, strings.Repeat(delta, 3000)), false, 3000},
		{"an error in a stream", "cost 500\nresponse_cost tokens", reply(200, llmtest.Events, start+"event: error\ndata: {}\n\n"), false, 500},
		{"an error", "cost 50\nresponse_cost tokens", reply(400, llmtest.JSON, `{"error":{}}`), false, 0},
		{"a status that is not listed", "response_cost tokens 2xx", reply(500, llmtest.JSON, llmtest.Samples["chat"].Body), false, 0},
		{"a number", "response_cost json extensions.cost", reply(200, llmtest.JSON, `{"extensions":{"cost":77}}`), false, 77},
		{"bytes", "response_cost bytes", reply(404, "text/plain", "12345"), false, 5},
		{"an aborted download", "cost 1MB\nresponse_cost bytes", reply(200, "text/plain", "12345"), true, 5},
	} {
		s, used := metered(t, "", test.options)
		if test.hangUp {
			s.cutShort(true, test.answer, "Key: k")
		} else {
			s.serve(t.Context(), test.answer, "/", "Key: k")
		}
		testenv.Equal(t, test.name, used("Key: k"), test.want)
	}
}

func TestEstimates(t *testing.T) {
	s := newSite(t, `
		header >Reserved {http.ratelimit.cost}
		ratelimit_engine /v1/* 100000 1h {
			key {uuid}
			cost tokens
		}
		ratelimit_engine /input 100000 1h {
			cost tokens
			response_cost tokens input
		}`)
	image := `"data:image/png;base64,` + strings.Repeat("QUJD", 1<<18) + `"`
	for _, test := range []struct {
		request, body string
		want          int // beside a token for each four bytes
	}{
		{chat, `{"max_tokens":100}`, 100},
		{chat, `{"max_completion_tokens":"100","max_tokens":1,"n":3}`, 300},
		{chat, `{"messages":[{"content":"` + strings.Repeat("word ", 4000) + `"}]}`, 1024},
		{chat, `{"max_tokens":10,"messages":[{"content":[{"image_url":{"url":` + image + `}}]}]}`, 10 + 1500 - len(image)/4},
		{"POST /v1/responses", `{"max_output_tokens":70}`, 70},
		{"POST /v1/models/m:generateContent", `{"generationConfig":{"maxOutputTokens":80,"candidateCount":2}}`, 160},
		{"POST /v1/chat", `{"options":{"num_predict":90}}`, 90},
		{"POST /v1/chat", `{"options":{"num_predict":-1}}`, 1024},
		{"POST /v1/embeddings", `{"input":"a"}`, 0},
		{"POST /input", `{"max_tokens":100}`, 0},
		{"POST /v1/messages/count_tokens", `{"max_tokens":100}`, 1 - 5},
		{"GET /v1/models", ``, 1},
		{chat, `{"max_tokens":1e99,"n":1e99}`, 100_000 - 7},
	} {
		got := number(s.call(answer(http.StatusOK), test.request, test.body), "Reserved")
		testenv.Equal(t, fmt.Sprintf("%s %.60s", test.request, test.body), got, test.want+(len(test.body)+3)/4)
	}
}

func TestReservationsHoldParallelCallsBack(t *testing.T) {
	onEachBackend(t, func(t *testing.T, global string) {
		s := loadSite(t, global, "ratelimit_engine 100 1m {\nreject_body llm\ncost tokens\nresponse_cost tokens\n}")
		first := s.call(func(w http.ResponseWriter, r *http.Request) error {
			for range 4 {
				testenv.Equal(t, "a parallel call", s.call(model, chat, "{}").Code, http.StatusTooManyRequests)
			}
			return model(w, r)
		}, chat, "{}")
		testenv.Equal(t, "an idle key, whose estimate is over the limit", first.Code, http.StatusOK)
	})
}

func TestRefusalsForModelSDKs(t *testing.T) {
	s := newSite(t, "ratelimit_engine 1 2m {\nname tokens\nreject_body llm\ncost {body.n}\nmax_body 20\n}")
	describe := func(w *httptest.ResponseRecorder) string {
		return fmt.Sprint(w.Code, " ", w.Header().Get("Retry-After-Ms"), " ", w.Header().Get("X-Should-Retry"), " ", strings.TrimSpace(w.Body.String()))
	}
	const refusal = `{"type":"error","error":{"type":"rate_limit_error","code":"rate_limit_exceeded","message":"%s"}}`
	s.post("200", "/", "{}")
	testenv.Equal(t, "a long wait", describe(s.call(model, chat, "{}")), "429 120000 false "+fmt.Sprintf(refusal, "The rate limit tokens is exceeded. Try again in 120 s."))
	s.Advance(118500 * time.Millisecond)
	testenv.Equal(t, "a short one", describe(s.call(model, chat, "{}")), "429 1500  "+fmt.Sprintf(refusal, "The rate limit tokens is exceeded. Try again in 2 s."))
	testenv.Equal(t, "never", describe(s.call(model, chat, `{"n":2}`)), "429  false "+fmt.Sprintf(refusal, "This request can never fit in the rate limit tokens."))
	testenv.Equal(t, "a large body", describe(s.call(model, chat, strings.Repeat(" ", 21))),
		`413   {"type":"error","error":{"type":"request_too_large","message":"rate limit tokens: the body is over 20 bytes"}}`)
}

func TestTheAccessLogHasEveryFinalCost(t *testing.T) {
	s := newSite(t, `
		log
		log_append cost {http.ratelimit.cost}
		log_append model {body.model}
		log_append /other other yes
		ratelimit_engine {
			rule requests {
				limit 2
			}
			rule tokens {
				limit 10000
				cost tokens
				response_cost tokens
			}
		}`)
	s.call(model, chat, `{"model":"a"}`)
	func() {
		defer func() { _ = recover() }()
		ctx, hangUp := context.WithCancel(t.Context())
		s.send(ctx, func(w http.ResponseWriter, _ *http.Request) error {
			w.WriteHeader(http.StatusOK)
			hangUp()
			panic(http.ErrAbortHandler)
		}, chat, strings.NewReader(`{"model":"b","max_tokens":93}`))
	}()
	s.call(model, chat, `{"model":"c"}`)
	lines := s.logged("handled request")
	for i, want := range [][2]string{{`"cost":165`, `"model":"a"`}, {`"cost":101`, `"model":"b"`}, {`"cost":0`, `"model":"c"`}} {
		testenv.Equal(t, lines[i], fmt.Sprint(strings.Count(lines[i], want[0]), strings.Count(lines[i], want[1]), strings.Count(lines[i], `"other"`)), "1 1 0")
	}
}

func TestALongResponseDoesNotHoldItsRequestsBody(t *testing.T) {
	s := newSite(t, "ratelimit_engine 1000 1h {\ncost tokens\nkey {body.model}\n}")
	call := `{"model":"m","stream":true,"prompt":"` + strings.Repeat("x", 8<<20) + `"}`
	before := testenv.LiveHeap()
	s.call(func(_ http.ResponseWriter, r *http.Request) error {
		_, err := io.Copy(io.Discard, r.Body)
		testenv.Equal(t, "under 1 MiB is held", testenv.LiveHeap()-before < 1<<20, true)
		return err
	}, chat, call)
	runtime.KeepAlive(call)
}
