package headers

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/storetest"
)

func TestWrite(t *testing.T) {
	policy := func(window time.Duration) *engine.Policy {
		config := engine.PolicyConfig{Name: "test", Limit: 1, Window: window}
		if window == 0 {
			config.Algorithm = engine.Concurrency{}
		}
		p, err := engine.NewPolicy(config)
		testenv.Check(t, err)
		return p
	}
	minute := Quota{Name: "minute", Rate: 10, Policy: policy(time.Minute), Decision: &engine.Decision{Allowed: true, Limit: 10, Remaining: 4, ResetAfter: 1500 * time.Millisecond}}
	day := Quota{Name: "day", Rate: 99, Policy: policy(24 * time.Hour), Decision: &engine.Decision{Allowed: true, Limit: 99, Remaining: 50, ResetAfter: time.Hour}}
	refused := Quota{Name: "hour", Rate: 5, Policy: policy(time.Hour), Decision: &engine.Decision{Limit: 5, Remaining: 1, ResetAfter: time.Hour, RetryAfter: time.Minute}}
	never := Quota{Name: "never", Rate: 7, Policy: policy(time.Hour), Decision: &engine.Decision{Never: true, Limit: 7, Remaining: 7}}
	slots := Quota{Name: "slots", Rate: 5, Policy: policy(0), Decision: &engine.Decision{Allowed: true, Limit: 5, Remaining: 4, ResetAfter: time.Second}}

	for name, test := range map[string]struct {
		sets     string
		upstream http.Header
		quotas   []Quota
		want     string
	}{
		"the fewest units left": {"standard", nil, []Quota{day, minute}, "Limit: 10; Remaining: 4; Reset-After: 2"},
		"a reset is rounded up": {"reset", nil, []Quota{minute}, "Limit: 10; Remaining: 4; Reset: 3471292802; Reset-After: 2"},
		"a refusal":             {"standard", nil, []Quota{minute, refused}, "Retry-After: 60; Limit: 5; Remaining: 1; Reset-After: 3600"},
		"no wait would do":      {"standard", nil, []Quota{refused, never}, "Limit: 7; Remaining: 7; Reset-After: 0"},
		"none":                  {"none", nil, []Quota{refused}, "Retry-After: 60"},
		"a tighter upstream":    {"standard", http.Header{remainingField: {"3"}}, []Quota{minute}, "Remaining: 3"},
		"a looser upstream":     {"standard", http.Header{remainingField: {"5"}, resetField: {"1"}}, []Quota{minute}, "Limit: 10; Remaining: 4; Reset-After: 2"},
		"draft-11": {"draft-11", nil, []Quota{day, slots},
			`Ratelimit: "day";r=50;t=3600, "slots";r=4; Ratelimit-Policy: "day";q=99;w=86400, "slots";q=5;qu="concurrent-requests"`},
		"draft-12": {"draft-12", nil, []Quota{minute}, `Ratelimit: "minute";a=4;w=2; Ratelimit-Policy: "minute";q=10;w=60`},
	} {
		sets, err := Parse([]string{test.sets})
		testenv.Check(t, err)
		header := http.Header{}
		if test.upstream != nil {
			header = test.upstream
		}
		sets.Write(header, test.quotas, storetest.Epoch)
		var text strings.Builder
		testenv.Check(t, header.Write(&text))
		testenv.Equal(t, name, strings.NewReplacer("X-Ratelimit-", "", "\r\n", "; ").Replace(strings.TrimSpace(text.String())), test.want)
	}
}
