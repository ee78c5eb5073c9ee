package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"

	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/admin"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func TestMetricsOutliveReloadsAndIgnoreKeys(t *testing.T) {
	t.Parallel()
	c := config{Site: "ratelimit_engine 1 366d {\nname api\nkey header Key\n}"}
	n := testcaddy.Start(t, c)
	n.Expect("200 429 429", "/")
	before := n.Series("caddy_ratelimit_")
	n.Reload(c)
	testenv.Equal(t, "series after a reload", fmt.Sprint(n.Series("caddy_ratelimit_")), fmt.Sprint(before))

	testcaddy.Flood(50_000, 8, func(i int) response { return n.Do("/", fmt.Sprint("Key: ", i)) })
	testenv.Equal(t, "series", len(n.Series("caddy_ratelimit_")), len(before))
	for name, want := range map[string]int{
		"requests_allowed_total": 50_001, "requests_rejected_total": 2, "requests_dry_run_total": 0, "missing_key_total": 3,
		"evaluation_duration_seconds_count": 50_003, "evaluation_failures_total": 0, "backend_up": 1, "keys": 50_001, "evictions_total": 0,
	} {
		testenv.Equal(t, name, n.Metric(name), want)
	}
}

func TestSpans(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	spans := map[string]*tracepb.Span{}
	collector := upstream(t, func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		var data tracepb.TracesData
		if proto.Unmarshal(body, &data) != nil || r.URL.Path != "/v1/traces" {
			return
		}
		mu.Lock()
		defer mu.Unlock()
		for _, scope := range data.ResourceSpans[0].ScopeSpans {
			for _, span := range scope.Spans {
				spans[string(span.SpanId)] = span
			}
		}
	})
	n := testcaddy.Start(t, config{
		Env:  []string{"OTEL_EXPORTER_OTLP_ENDPOINT=http://" + collector, "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf", "OTEL_BSP_SCHEDULE_DELAY=10"},
		Site: "tracing {\nspan request\n}\nratelimit_engine 1 366d {\nname api\n}\nratelimit_engine /slow 1 500ms {\nalgorithm gcra\nwait 1m\nkey global\n}",
	})
	n.Expect("200 429", "/")
	n.Expect("429 429", "/slow")
	testenv.Eventually(t, "all spans have arrived", func() bool {
		mu.Lock()
		defer mu.Unlock()
		return len(spans) == 4+6
	})
	var attributes string
	for _, span := range spans {
		if span.Name == "ratelimit.evaluate" {
			testenv.Equal(t, "parent", spans[string(span.ParentSpanId)].GetName(), "request")
			attributes += fmt.Sprint(span.Attributes)
		}
	}
	contains(t, attributes, `"allowed"`, `"rejected"`, `"api"`, `"memory"`, `"ratelimit.waited"`)
}

func TestRefusalLogs(t *testing.T) {
	t.Parallel()
	n := testcaddy.Start(t, config{Global: "debug", Site: `
		ratelimit_engine /quiet 1 366d {
			name quiet
			key header Key
		}
		ratelimit_engine /keyed 1 366d {
			name keyed
			key {query.key}
			log_key
			ban 1h
		}`})
	n.Expect("200 429 429 429", "/quiet", "Key: hunter2", "Client-Ip: 203.0.113.7")
	n.Expect("200 429", "/keyed?key=a%0A%22b")
	lines := n.Logged(`"logger":"http.handlers.ratelimit_engine","msg":"rate limit exceeded"`)
	testenv.Equal(t, "lines", len(lines), 2)
	contains(t, lines[0], `"rule":"quiet","client_ip":"203.0.113.7"`)
	testenv.Equal(t, "the key is logged unasked", strings.Contains(lines[0], "hunter2"), false)
	contains(t, lines[1], `"key":"a\n\"b"`)

	events := n.Logged(`"name":"ratelimit_exceeded"`)
	testenv.Equal(t, "events", len(events), 2)
	contains(t, events[0], `"client_ip":"203.0.113.7"`, `"rule":"quiet"`, `"origin":"http.handlers.ratelimit_engine"`)

	run(t, n, "ban", "198.51.100.1", "1m")
	events = n.Logged(`"name":"ratelimit_ban_started"`)
	testenv.Equal(t, "events of bans", len(events), 2)
	contains(t, events[0], `"rule":"keyed"`, `"duration":3600`, `"by_hand":false`)
	contains(t, events[1], `"client_ip":"198.51.100.1"`, `"by_hand":true`)
}

func TestInspectShowsAFallbackOfZero(t *testing.T) {
	t.Parallel()
	n := site(t, "ratelimit_engine {\nalgorithm gcra\nrule limit {\nlimit {header.X} 0\n}\nrule burst {\nburst {header.X} 0\n}\n}")
	n.Expect("429", "/")
	for _, rule := range []string{"limit", "burst"} {
		key := inspect(t, n, rule, "127.0.0.1")
		testenv.Equal(t, rule, key, admin.Key{Rule: rule, Source: "ip", Key: "127.0.0.1", ID: key.ID, LimitFrom: admin.FromFallback})
	}
}

func TestInspectAndReset(t *testing.T) {
	onEachBackend(t, func(t *testing.T, start func(string) fleet) {
		f := start(`
			ratelimit_engine /api 2 1h {
				name api
				algorithm sliding_window
				key header Key
				ban 2h
			}
			ratelimit_engine /pair 1 366d {
				name pair
				key {host}:{header.User}
			}`)
		cli := func(args ...string) string {
			t.Helper()
			output, err := f.b.CLI(args...)
			testenv.Equal(t, output, err, nil)
			return output
		}
		f.a.Expect("200 200 429", "/api", "Client-Ip: 2001:db8::1")
		keys := decode[admin.Keys](t, cli("inspect", "api", "2001:db8::2", "--json")).Keys
		testenv.Equal(t, "under the header", keys[0], admin.Key{Rule: "api", Source: "{http.request.header.Key}", Key: "2001:db8::/64", ID: keys[0].ID, Limit: 2, Remaining: 2})
		testenv.Equal(t, "under the IP", fmt.Sprint(keys[1].Key, keys[1].Used, keys[1].BannedFor > 7000), "2001:db8::/642 true")
		contains(t, cli("inspect", "api", "2001:db8::2"), "SOURCE", "BANNED FOR", "2001:db8::/64")

		contains(t, cli("reset", "api", "2001:db8::/64"), "cleared 2 used, lifted the ban")
		f.a.Expect("200 200 429", "/api", "Client-Ip: 2001:db8::1")

		f.a.Expect("200 429", "/pair", "Host: example.com", "User: alice")
		cli("reset", "pair", "Example.com", "alice")
		f.a.Expect("200", "/pair", "Host: example.com", "User: alice")

		rules := decode[admin.Rules](t, f.a.Admin(http.MethodGet, admin.RulesPath, "").Body)
		testenv.Equal(t, "totals", rules.Rules[0].Totals, admin.Totals{Allowed: 4, Rejected: 2, MissingKey: 6})
		contains(t, cli("rules"), "api   sliding_window  2      1h      2h", "up\n")
	})
}

func TestBadAdminCallsChangeNothing(t *testing.T) {
	t.Parallel()
	n := site(t, "ratelimit_engine 1 366d {\nname api\n}")
	n.Expect("200", "/")
	const good = `{"rule": "api", "key": "127.0.0.1"}`
	for body, status := range map[string]int{
		``: 400, `{`: 400, `null`: 400, `{"rule": "api"}`: 400, `{"rule": "api", "key": 7}`: 400, good + good: 400,
		`{"rule": "api", "key": "127.0.0.1", "all": true}`: 400, `{"rule": "api", "key": "alice"}`: 400, `{"rule": "api", "key": "127.0.0.1/8"}`: 400,
		`{"rule": "absent", "key": "127.0.0.1"}`: 404, good + strings.Repeat(" ", admin.MaxBody): 413,
	} {
		testenv.Equal(t, body[:min(len(body), 80)], n.Admin(http.MethodPost, admin.ResetPath, body).Status, status)
	}
	testenv.Equal(t, "GET", n.Admin(http.MethodGet, admin.ResetPath, good).Status, http.StatusMethodNotAllowed)
	for want, args := range map[string][]string{
		`no rule is named "absent"`: {"reset", "absent", "127.0.0.1"}, "give a rule and a key": {"reset", "api"}, "unknown command": {"rest"},
	} {
		output, err := n.CLI(args...)
		testenv.Equal(t, "failed", err != nil, true)
		contains(t, output, want)
	}
	n.Expect("429", "/")

	caddyfile := testenv.WriteFile(t, "Caddyfile", "{\n\tadmin "+n.AdminAddr+"\n}\n")
	testenv.Check(t, testcaddy.Command(t, "ratelimit", "reset", "--config", caddyfile, "api", "127.0.0.1").Run())
	n.Expect("200", "/")
	testenv.Equal(t, "a body saved on Windows", n.Admin(http.MethodPost, admin.ResetPath, "\ufeff"+good+"\r\n").Status, http.StatusOK)
	n.Expect("200", "/")
}
