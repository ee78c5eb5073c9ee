// Package llmtest has responses in the forms of the model APIs, and an upstream that sends them.
package llmtest

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
)

// Every sample reports this usage.
const (
	Input  = 120
	Output = 45
	Total  = Input + Output
)

// Answer is the text of every sample. It must never be read as usage.
const Answer = `{"usage":{"total_tokens":1,"prompt_tokens":1},"eval_count":1,"usage":null}` + "\n\ndata: {\"usage\":{\"total_tokens\":1}}\n\ndata: [DONE]\n\n"

// Content types.
const (
	JSON   = "application/json; charset=utf-8"
	Events = "text/event-stream"
	Lines  = "application/x-ndjson"
)

// Sample is a response.
type Sample struct{ Type, Body string }

var answer = func() string { quoted, _ := json.Marshal(Answer); return string(quoted) }()

// events frames JSON documents. One with a type gets that as its event's name.
func events(documents ...string) Sample {
	var stream strings.Builder
	for _, document := range documents {
		var typed struct{ Type string }
		if json.Unmarshal([]byte(document), &typed) == nil && typed.Type != "" {
			fmt.Fprintf(&stream, "event: %s\n", typed.Type)
		}
		fmt.Fprintf(&stream, "data: %s\n\n", document)
	}
	return Sample{Events, stream.String()}
}

const chatUsage = `"usage":{"prompt_tokens":120,"completion_tokens":45,"total_tokens":165,` +
	`"prompt_tokens_details":{"cached_tokens":100},"completion_tokens_details":{"reasoning_tokens":20}}`

// ChatChunk is one event's document in a stream of OpenAI's chat API.
func ChatChunk(choices, usage string) string {
	return `{"id":"chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ6PeG","object":"chat.completion.chunk","created":1798875722,"model":"m",` +
		`"service_tier":"default","system_fingerprint":"fp_fc9f1d7035","choices":[` + choices + `]` + usage + `,"obfuscation":"r4N7"}`
}

// ChatStream is a stream of OpenAI's chat API, as it is with and without include_usage.
func ChatStream(includeUsage bool) Sample {
	null, last := "", []string{"[DONE]"}
	if includeUsage {
		null, last = `,"usage":null`, []string{ChatChunk("", ","+chatUsage), "[DONE]"}
	}
	return events(append([]string{
		ChatChunk(`{"index":0,"delta":{"role":"assistant","content":`+answer+`},"finish_reason":null}`, null),
		ChatChunk(`{"index":0,"delta":{},"finish_reason":"stop"}`, null),
	}, last...)...)
}

var (
	response = `{"id":"resp_1","object":"response","status":"completed","metadata":{"usage":{"total_tokens":1}},"output":[{"type":"message","role":"assistant",` +
		`"content":[{"type":"output_text","text":` + answer + `}]}],"usage":{"input_tokens":120,"input_tokens_details":{"cached_tokens":64},"output_tokens":45,"total_tokens":165}}`
	anthropicInput = `"input_tokens":20,"cache_creation_input_tokens":30,"cache_read_input_tokens":70,"cache_creation":{"ephemeral_5m_input_tokens":30}`
	geminiStart    = `{"candidates":[{"content":{"parts":[{"text":` + answer + `}]}}],"usageMetadata":{"promptTokenCount":100,"totalTokenCount":100}}`
	geminiEnd      = "{\n  \"candidates\": [{\"finishReason\": \"STOP\"}],\n  \"usageMetadata\": {\n    \"promptTokenCount\": 100, \"toolUsePromptTokenCount\": 20,\n" +
		"    \"candidatesTokenCount\": 15, \"thoughtsTokenCount\": 30, \"totalTokenCount\": 165\n  }\n}"
	ollamaStart = `{"model":"m","message":{"role":"assistant","content":` + answer + `},"done":false}`
	ollamaEnd   = `{"model":"m","message":{"role":"assistant","content":""},"done":true,"prompt_eval_count":120,"eval_count":45,"eval_duration":4709213000}`
)

// Samples are responses by name.
var Samples = map[string]Sample{
	"chat":             {JSON, `{"id":"c","object":"chat.completion","choices":[{"index":0,"message":{"role":"assistant","content":` + answer + `}}],` + chatUsage + `}`},
	"chat stream":      ChatStream(true),
	"responses":        {JSON, response},
	"responses stream": events(`{"type":"response.created","response":{"id":"resp_1","usage":null}}`, `{"type":"response.output_text.delta","delta":`+answer+`}`, `{"type":"response.completed","response":`+response+`}`),
	"running totals": events(ChatChunk(`{"delta":{"content":"a"}}`, `,"usage":{"prompt_tokens":120,"completion_tokens":1,"total_tokens":121}`),
		ChatChunk(`{"delta":{"content":"b"}}`, ","+chatUsage), "[DONE]"),
	"messages": {JSON, `{"id":"m","type":"message","role":"assistant","content":[{"type":"text","text":` + answer + `},` +
		`{"type":"tool_use","id":"t","name":"f","input":{"usage":{"input_tokens":1}}}],"usage":{` + anthropicInput + `,"output_tokens":45}}`},
	"messages stream": events(
		`{"type":"message_start","message":{"id":"m","type":"message","role":"assistant","content":[],"usage":{`+anthropicInput+`,"output_tokens":1}}}`,
		`{"type":"content_block_start","index":0,"content_block":{"type":"text","text":""}}`, `{"type": "ping"}`,
		`{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":`+answer+`}}`, `{"type":"content_block_stop","index":0}`,
		`{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"input_tokens":null,"output_tokens":45}}`, `{"type":"message_stop"}`),
	"gemini":        {JSON, geminiEnd},
	"gemini list":   {JSON, "[" + geminiStart + "\n,\r\n" + geminiEnd + "\n]"},
	"gemini stream": {Events, "data: " + geminiStart + "\r\n\r\ndata: " + strings.ReplaceAll(geminiEnd, "\n", "\r\ndata: ") + "\r\n\r\n"},
	"ollama":        {JSON, ollamaEnd},
	"ollama stream": {Lines, ollamaStart + "\n" + ollamaEnd + "\n"},
}

// Upstream answers a call to OpenAI's or Anthropic's API with its sample. Like them, it
// sends a chat stream's usage only if asked, and refuses that option elsewhere.
func Upstream(w http.ResponseWriter, r *http.Request) {
	var call struct {
		Stream        bool
		StreamOptions *struct {
			IncludeUsage bool `json:"include_usage"`
		} `json:"stream_options"`
	}
	data, _ := io.ReadAll(r.Body) // a part of it is not valid JSON
	name := strings.TrimSuffix(strings.TrimPrefix(r.URL.Path, "/v1/"), "/completions")
	if json.Unmarshal(data, &call) != nil || call.StreamOptions != nil && (name != "chat" || !call.Stream) {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	sample := Samples[name]
	switch {
	case name == "embeddings":
		sample = Sample{JSON, `{"object":"list","data":[{"object":"embedding","index":0,"embedding":[0.25,-1e-3]}],"usage":{"prompt_tokens":165,"total_tokens":165}}`}
	case call.Stream && name == "chat":
		sample = ChatStream(call.StreamOptions != nil && call.StreamOptions.IncludeUsage)
	case call.Stream:
		sample = Samples[name+" stream"]
	}
	w.Header().Set("Content-Type", sample.Type)
	for line := range strings.Lines(sample.Body) {
		_, _ = io.WriteString(w, line) // the client may have left
		if call.Stream {
			_ = http.NewResponseController(w).Flush()
		}
	}
}
