package headers

import (
	"encoding/json"
	"net/http"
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

type problem struct {
	Type     string   `json:"type"`
	Title    string   `json:"title"`
	Status   int      `json:"status"`
	Detail   string   `json:"detail,omitempty"`
	Violated []string `json:"violated-policies,omitempty"`
}

// WriteProblem answers with an RFC 9457 document. It names the quotas that
// refused or, for a 400, the cause.
func WriteProblem(w http.ResponseWriter, status int, cause error, quotas []Quota) {
	p := problem{Type: "about:blank", Title: http.StatusText(status), Status: status}
	if status == http.StatusBadRequest {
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

// grpcCodes are INVALID_ARGUMENT, RESOURCE_EXHAUSTED and UNAVAILABLE.
var grpcCodes = map[int]string{http.StatusBadRequest: "3", http.StatusTooManyRequests: "8", http.StatusServiceUnavailable: "14"}

// WriteGRPC answers a gRPC call with a status and no message. Given an HTTP
// status instead, a client would take a 429 for an outage and retry at once.
func WriteGRPC(w http.ResponseWriter, contentType string, status int, cause error, quotas []Quota) {
	h := w.Header()
	h.Set("Content-Type", contentType)
	h.Set("Grpc-Status", grpcCodes[status])
	h.Set("Grpc-Message", strings.ReplaceAll(cause.Error(), "%", "%25"))
	if len(quotas) > 0 {
		wait := int64(-1) // tells the client not to retry
		if d := tightest(quotas); !d.Never {
			wait = int64((d.RetryAfter + time.Millisecond - 1) / time.Millisecond)
		}
		h.Set("Grpc-Retry-Pushback-Ms", strconv.FormatInt(wait, 10))
	}
	w.WriteHeader(http.StatusOK)
}
