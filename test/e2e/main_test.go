// Package e2e tests the module as operators and clients meet it, through real
// Caddy and Redis processes.
package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/admin"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func TestMain(m *testing.M) { testcaddy.Main(m) }

type (
	config   = testcaddy.Config
	node     = testcaddy.Node
	response = testcaddy.Response
)

// site runs a node that keeps its counters in memory.
func site(t *testing.T, directives string) *node {
	t.Helper()
	return testcaddy.Start(t, config{Site: directives})
}

// fleet is two nodes on one backend. In memory both are the same node.
type fleet struct {
	a, b   *node
	config config
}

func (f fleet) node(i int) *node { return []*node{f.a, f.b}[i%2] }

// onEachBackend runs a test in memory, on standalone Redis and on a Cluster.
func onEachBackend(t *testing.T, test func(t *testing.T, start func(directives string) fleet)) {
	t.Parallel()
	for name, global := range map[string]func(*testing.T) string{
		"memory": func(*testing.T) string { return "" },
		"redis":  func(t *testing.T) string { return testcaddy.Redis("url " + redistest.Start(t).Addr) },
		"cluster": func(t *testing.T) string {
			return testcaddy.Redis("cluster", "url "+strings.Join(redistest.Addrs(redistest.StartCluster(t)), " "))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, func(directives string) fleet {
				f := fleet{config: config{Global: global(t), Site: directives}}
				f.a = testcaddy.Start(t, f.config)
				if f.b = f.a; f.config.Global != "" {
					f.b = testcaddy.Start(t, f.config)
				}
				return f
			})
		})
	}
}

// upstream runs an application, and returns its address.
func upstream(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server.Listener.Addr().String()
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return value
}

// inspect returns a key's state under its rule's first source.
func inspect(t *testing.T, n *node, rule, key string) admin.Key {
	t.Helper()
	answer := n.Admin(http.MethodPost, admin.InspectPath, fmt.Sprintf(`{"rule": %q, "key": %q}`, rule, key))
	testenv.Equal(t, answer.Body, answer.Status, http.StatusOK)
	return decode[admin.Keys](t, answer.Body).Keys[0]
}

// awaitUsed waits for a settlement that may come after the client has its response.
func awaitUsed(t *testing.T, n *node, rule string, want int64) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint("the client has used ", want), func() bool { return inspect(t, n, rule, "127.0.0.1").Used == want })
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("%q is not in:\n%s", part, text)
		}
	}
}

// xFields returns limit, remaining and reset-after.
func xFields(r response) string {
	return r.Field("X-RateLimit-Limit") + "/" + r.Field("X-RateLimit-Remaining") + "/" + r.Field("X-RateLimit-Reset-After")
}

// The password is "right", at the lowest cost of bcrypt.
const (
	account       = "alice $2a$04$VCl8DbFbo7XbsmMbo8zk.uTev8sNwikL1bQV9feJj8Wy9qwX2UI.6"
	rightPassword = "Authorization: Basic YWxpY2U6cmlnaHQ="
	wrongPassword = "Authorization: Basic YWxpY2U6d3Jvbmc="
)
