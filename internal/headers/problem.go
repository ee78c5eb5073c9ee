package headers

import (
	"encoding/json"
	"net/http"
)

type problem struct {
	Type     string   `json:"type"`
	Title    string   `json:"title"`
	Status   int      `json:"status"`
	Violated []string `json:"violated-policies,omitempty"`
}

// WriteProblem answers with an RFC 9457 document, which names the quotas that refused.
func WriteProblem(w http.ResponseWriter, status int, quotas []Quota) {
	p := problem{Type: "about:blank", Title: http.StatusText(status), Status: status}
	for _, q := range quotas {
		if !q.Allowed {
			p.Type, p.Violated = "https://iana.org/assignments/http-problem-types#quota-exceeded", append(p.Violated, q.Name)
		}
	}
	w.Header().Set("Content-Type", "application/problem+json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(p) // it fails only if the client has left
}
