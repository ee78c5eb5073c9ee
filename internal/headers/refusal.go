package headers

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// ForbidCaching undoes what earlier handlers have said of caching. A cached
// refusal would be served to every client.
func ForbidCaching(h http.Header) {
	for name := range h {
		// CDNs let fields such as CDN-Cache-Control override Cache-Control.
		if name == "Expires" || name == "Surrogate-Control" || strings.HasSuffix(name, "-Cache-Control") {
			delete(h, name)
		}
	}
	h["Cache-Control"] = []string{"no-store"}
}

// KeepCachingForbidden is for a refusal that a deferred header directive will see,
// which may allow caching. Our fields go under names that it does not replace,
// and caches obey the stricter of the two.
func KeepCachingForbidden(h http.Header) {
	delete(h, "Cache-Control")
	for _, name := range [...]string{"cache-control", "cdn-cache-control", "surrogate-control"} {
		h[name] = []string{"no-store"}
	}
}

// BodyWriter answers a request that was stopped.
type BodyWriter func(w http.ResponseWriter, status int, cause error, quotas []Quota)

type problem struct {
	Type     string   `json:"type"`
	Title    string   `json:"title"`
	Status   int      `json:"status"`
	Detail   string   `json:"detail,omitempty"`
	Violated []string `json:"violated-policies,omitempty"`
}

// WriteProblem answers with an RFC 9457 document. It names the quotas that
// refused or, if the request itself is at fault, the cause.
func WriteProblem(w http.ResponseWriter, status int, cause error, quotas []Quota) {
	p := problem{Type: "about:blank", Title: http.StatusText(status), Status: status}
	if status != http.StatusTooManyRequests && status != http.StatusServiceUnavailable {
		p.Detail = cause.Error()
	}
	for _, q := range quotas {
		if !q.Allowed {
			p.Type, p.Violated = "https://iana.org/assignments/http-problem-types#quota-exceeded", append(p.Violated, q.Name)
		}
	}
	w.Header().Set("Content-Type", "application/problem+json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(p) // it fails only if the client has left
}

// modelError has the fields that OpenAI's and Anthropic's SDKs read.
type modelError struct {
	Type  string `json:"type"`
	Error struct {
		Type    string `json:"type"`
		Code    string `json:"code,omitempty"`
		Message string `json:"message"`
	} `json:"error"`
}

var modelErrorTypes = map[int]string{
	http.StatusTooManyRequests: "rate_limit_error", http.StatusRequestEntityTooLarge: "request_too_large", http.StatusServiceUnavailable: "api_error",
}

// WriteModelError answers as a model's API would. Its SDKs are told not to retry
// after a wait of over a minute, since some would retry early and others sleep through it.
func WriteModelError(w http.ResponseWriter, status int, cause error, quotas []Quota) {
	h, answer := w.Header(), modelError{Type: "error"}
	answer.Error.Type, answer.Error.Message = cmp.Or(modelErrorTypes[status], "invalid_request_error"), cause.Error()
	if status == http.StatusTooManyRequests && len(quotas) > 0 {
		d := tightest(quotas)
		name := quotas[slices.IndexFunc(quotas, func(q Quota) bool { return q.Decision == d })].Name
		answer.Error.Code, answer.Error.Message = "rate_limit_exceeded", fmt.Sprintf("This request can never fit in the rate limit %s.", name)
		if !d.Never {
			answer.Error.Message = fmt.Sprintf("The rate limit %s is exceeded. Try again in %d s.", name, Seconds(d.RetryAfter))
			h.Set("Retry-After-Ms", strconv.FormatInt(milliseconds(d.RetryAfter), 10))
		}
		if d.Never || d.RetryAfter > time.Minute {
			h.Set("X-Should-Retry", "false")
		}
	}
	h.Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(answer) // it fails only if the client has left
}

// milliseconds rounds a duration up.
func milliseconds(d time.Duration) int64 {
	return int64((d + time.Millisecond - 1) / time.Millisecond)
}

// GRPCType returns the content type of the answer to a gRPC or gRPC-Web call, and "" for any other request.
func GRPCType(r *http.Request) string {
	if r.Method != http.MethodPost {
		return ""
	}
	sent := strings.ToLower(r.Header.Get("Content-Type"))
	for _, kind := range [...]string{"application/grpc", "application/grpc-web", "application/grpc-web-text"} {
		if rest, ok := strings.CutPrefix(sent, kind); ok && (rest == "" || rest[0] == '+' || rest[0] == ';') {
			return kind
		}
	}
	return ""
}

// grpcCodes are RESOURCE_EXHAUSTED and UNAVAILABLE. Any other status is 3, INVALID_ARGUMENT.
var grpcCodes = map[int]string{http.StatusTooManyRequests: "8", http.StatusServiceUnavailable: "14"}

// WriteGRPC answers a gRPC call with a status and no message. Given an HTTP
// status instead, a client would take a 429 for an outage and retry at once.
func WriteGRPC(w http.ResponseWriter, contentType string, status int, cause error, quotas []Quota) {
	h := w.Header()
	h.Set("Content-Type", contentType)
	h.Set("Grpc-Status", cmp.Or(grpcCodes[status], "3"))
	h.Set("Grpc-Message", strings.ReplaceAll(cause.Error(), "%", "%25"))
	if len(quotas) > 0 {
		wait := int64(-1) // tells the client not to retry
		if d := tightest(quotas); !d.Never {
			wait = milliseconds(d.RetryAfter)
		}
		h.Set("Grpc-Retry-Pushback-Ms", strconv.FormatInt(wait, 10))
	}
	w.WriteHeader(http.StatusOK)
}
