// Package sdk calls a Caddy with OpenAI's and Anthropic's own SDKs. It is a
// module of its own, so that they stay out of the product's go.mod.
package sdk

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/anthropics/anthropic-sdk-go/v2"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/responses"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/llmtest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func TestMain(m *testing.M) { testcaddy.Main(m) }

type gateway struct {
	*testcaddy.Node
	openai    openai.Client
	anthropic anthropic.Client
}

func start(t *testing.T, rule, directives string) *gateway {
	upstream := httptest.NewServer(http.HandlerFunc(llmtest.Upstream))
	t.Cleanup(upstream.Close)
	n := testcaddy.Start(t, testcaddy.Config{Site: fmt.Sprintf(`
		ratelimit_engine {
			key bearer
			key header X-Api-Key
			reject_body llm
			rule tokens {
				%s
				cost tokens
				response_cost tokens
			}
		}
		%s
		reverse_proxy %s`, rule, directives, upstream.Listener.Addr())})
	return &gateway{
		n, openai.NewClient(option.WithBaseURL("http://"+n.Addr+"/v1"), option.WithAPIKey("one")),
		anthropic.NewClient(anthropicoption.WithBaseURL("http://"+n.Addr), anthropicoption.WithAPIKey("two")),
	}
}

var (
	chat    = openai.ChatCompletionNewParams{Model: "m", Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("Hello")}}
	respond = responses.ResponseNewParams{Model: "m", Input: responses.ResponseNewParamsInputUnion{OfString: openai.String("Hello")}}
	message = anthropic.MessageNewParams{Model: "m", MaxTokens: 500, Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock("Hello"))}}
)

func (g *gateway) streamChat(t *testing.T, params openai.ChatCompletionNewParams) (usage int64) {
	var whole openai.ChatCompletionAccumulator
	stream := g.openai.Chat.Completions.NewStreaming(t.Context(), params)
	for stream.Next() {
		chunk := stream.Current()
		whole.AddChunk(chunk)
		if !params.StreamOptions.IncludeUsage.Value {
			testenv.Equal(t, "choices and usage in "+chunk.RawJSON(), fmt.Sprint(len(chunk.Choices), chunk.JSON.Usage.Raw()), "1")
		}
	}
	testenv.Check(t, errors.Join(stream.Err(), stream.Close()))
	testenv.Equal(t, "the answer", whole.Choices[0].Message.Content, llmtest.Answer)
	return whole.Usage.TotalTokens
}

func anthropicTotal(u anthropic.Usage) int64 {
	return u.InputTokens + u.CacheCreationInputTokens + u.CacheReadInputTokens + u.OutputTokens
}

// calls return the usage that their SDK has read.
var calls = map[string]func(*testing.T, *gateway) int64{
	"chat": func(t *testing.T, g *gateway) int64 {
		answer, err := g.openai.Chat.Completions.New(t.Context(), chat)
		testenv.Check(t, err)
		return answer.Usage.TotalTokens
	},
	"a chat stream": func(t *testing.T, g *gateway) int64 {
		asking := chat
		asking.StreamOptions.IncludeUsage = openai.Bool(true)
		return g.streamChat(t, asking)
	},
	"a chat stream without include_usage": func(t *testing.T, g *gateway) int64 {
		testenv.Equal(t, "the usage that the client sees", g.streamChat(t, chat), 0)
		return llmtest.Total
	},
	"responses": func(t *testing.T, g *gateway) int64 {
		answer, err := g.openai.Responses.New(t.Context(), respond)
		testenv.Check(t, err)
		return answer.Usage.TotalTokens
	},
	"a responses stream": func(t *testing.T, g *gateway) (usage int64) {
		stream := g.openai.Responses.NewStreaming(t.Context(), respond)
		for stream.Next() {
			usage = stream.Current().Response.Usage.TotalTokens
		}
		testenv.Check(t, stream.Err())
		return usage
	},
	"embeddings": func(t *testing.T, g *gateway) int64 {
		answer, err := g.openai.Embeddings.New(t.Context(), openai.EmbeddingNewParams{Model: "m", Input: openai.EmbeddingNewParamsInputUnion{OfString: openai.String("Hello")}})
		testenv.Check(t, err)
		return answer.Usage.TotalTokens
	},
	"messages": func(t *testing.T, g *gateway) int64 {
		answer, err := g.anthropic.Messages.New(t.Context(), message)
		testenv.Check(t, err)
		return anthropicTotal(answer.Usage)
	},
	"a messages stream": func(t *testing.T, g *gateway) int64 {
		var whole anthropic.Message
		stream := g.anthropic.Messages.NewStreaming(t.Context(), message)
		for stream.Next() {
			testenv.Check(t, whole.Accumulate(stream.Current()))
		}
		testenv.Check(t, stream.Err())
		return anthropicTotal(whole.Usage)
	},
}

func TestChargesEqualTheReportedUsage(t *testing.T) {
	for _, directives := range []string{"", "encode gzip {\nminimum_length 1\n}"} {
		g, total := start(t, "limit 100000\nwindow 366d", directives), 0
		for range 5 {
			for name, call := range calls {
				usage := int(call(t, g))
				testenv.Equal(t, name, usage, llmtest.Total)
				before := total
				testenv.Eventually(t, name+" is settled", func() bool { total = g.Metric("settled_units_total"); return total > before })
				testenv.Equal(t, "the cost of "+name, total-before, usage)
			}
		}
		testenv.Equal(t, "missing costs", g.Metric("missing_cost_total"), 0)
	}
}

func TestALongWaitIsAnErrorAndNoRetry(t *testing.T) {
	g := start(t, "algorithm gcra\nlimit 100\nwindow 1d", "")
	calls["chat"](t, g)
	calls["messages"](t, g)

	_, err := g.openai.Chat.Completions.New(t.Context(), chat)
	refusal, _ := errors.AsType[*openai.Error](err)
	testenv.Equal(t, "OpenAI's error", fmt.Sprint(refusal.StatusCode, " ", refusal.Type, " ", refusal.Code), "429 rate_limit_error rate_limit_exceeded")
	_, err = g.anthropic.Messages.New(t.Context(), message)
	other, _ := errors.AsType[*anthropic.Error](err)
	testenv.Equal(t, "Anthropic's error", fmt.Sprint(other.StatusCode, " ", other.Type()), "429 rate_limit_error")
	testenv.Equal(t, "refusals", g.Metric("requests_rejected_total"), 2)
}

func TestAShortWaitIsRetriedUntilItPasses(t *testing.T) {
	g := start(t, "algorithm sliding_window\nlimit 200\nwindow 1500ms", "")
	for _, name := range []string{"chat", "chat", "messages", "messages"} {
		calls[name](t, g)
	}
	testenv.Equal(t, "there were refusals", g.Metric("requests_rejected_total") > 0, true)
}
