package request

import (
	"cmp"
	"errors"
	"net/http"

	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/body"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/hint"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/meter"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

// Bodies is how a handler reads the bodies of requests.
type Bodies struct {
	Max    int64
	Logger *zap.Logger
	Fields *body.Fields // all that the server's config names, so that they outlast the body

	refused refusedKeys
}

// bodyState is what the handlers know of a request's body. It is read when a rule first asks for it.
type bodyState struct {
	request *http.Request
	body    *body.Body // the latest that was read whole
	call    *meter.Request
	callErr error

	matching *bodyReader // nil unless a handler is matching its rules
}

// bodyReader is one handler's use of the body.
type bodyReader struct {
	*bodyState
	config *Bodies

	opened  bool
	own     *body.Body // if this handler has read it, and so must release it
	readErr error
	problem error // for the rule that is being matched
}

func (s *state) newBodyReader(config *Bodies, r *http.Request) *bodyReader {
	if s.body == nil {
		s.body = new(bodyState)
	}
	s.body.request = r
	return &bodyReader{bodyState: s.body, config: config}
}

// open reads the body if that has not been tried, and reports whether it can be used.
func (b *bodyReader) open() bool {
	if r := b.request; !b.opened {
		b.opened = true
		if b.body != nil && r.Body == b.body {
			b.readErr = b.body.CheckSize(b.config.Max)
		} else {
			client, _ := rules.ByIP.Resolve(r) // it never fails
			if b.own, b.readErr = body.Read(r, client.Value, b.config.Max); b.readErr == nil {
				b.body, b.call, b.callErr = b.own, nil, nil
			}
		}
		if b.readErr == nil {
			b.body.Find(b.config.Fields, r)
		} else if errors.Is(b.readErr, body.ErrFull) {
			hint.Once(b.config.Logger, "a request got a 503, since its client held too much of the memory for bodies", "max_body",
				"lower max_body, or limit requests in flight in an earlier directive")
		}
	}
	b.problem = cmp.Or(b.problem, b.readErr)
	return b.readErr == nil
}

// takeProblem returns what has kept the latest rule from reading the body, if anything.
func (b *bodyReader) takeProblem() (problem error) {
	if b != nil {
		problem, b.problem = b.problem, nil
	}
	return problem
}

func (b *bodyReader) release() {
	if b.own != nil {
		b.own.Release()
	}
}

// field is the value of {body.<path>}. Only a rule makes the body be read.
func (s *bodyState) field(path string) string {
	reader := s.matching
	if reader != nil && !reader.open() || s.body == nil {
		return ""
	}
	text, err := s.body.Field(path, s.request)
	if reader != nil {
		reader.problem = cmp.Or(reader.problem, err)
	}
	return text
}

// modelCall returns the request as a call to a model.
func (b *bodyReader) modelCall() *meter.Request {
	if !b.open() {
		return new(meter.Request)
	}
	if b.call == nil {
		b.call, b.callErr = meter.ReadRequest(b.body, b.request)
	}
	b.problem = cmp.Or(b.problem, b.callErr)
	return b.call
}

// Estimate implements [rules.Estimator].
func (b *bodyReader) Estimate(kind meter.Kind) int64 { return b.modelCall().Estimate(kind) }

// prepare reads what a rule that applies will need for its final cost.
func (b *bodyReader) prepare(cost *rules.ResponseCost) {
	switch {
	case cost == nil:
	case cost.Source.Kind&meter.Tokens != 0 && meter.TakesIncludeUsage(b.request):
		b.modelCall()
	default:
		for _, path := range cost.BodyPaths {
			b.field(path)
		}
	}
}

// askForUsage reports whether it has added include_usage to the request.
func (s *bodyState) askForUsage() bool {
	return s.call != nil && s.callErr == nil && s.call.AskForUsage(s.body, s.request)
}
