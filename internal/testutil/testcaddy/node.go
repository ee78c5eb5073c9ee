// Package testcaddy runs real Caddy processes for tests. A process is the test
// binary itself, so it has the test's modules and its race detector, unless
// $CADDY names another build.
package testcaddy

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard" // as in any build

	_ "github.com/ratelimit-engine/caddy-ratelimit-engine" // the module under test
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

const beCaddy = "RATELIMIT_TEST_BE_CADDY"

// Main is a package's TestMain.
func Main(m *testing.M) {
	if os.Getenv(beCaddy) != "" {
		caddycmd.Main()
		os.Exit(0)
	}
	os.Exit(m.Run())
}

// Command returns a command that runs Caddy, with its own data directories.
func Command(t testing.TB, args ...string) *exec.Cmd {
	cmd, home := exec.Command(cmp.Or(os.Getenv("CADDY"), os.Args[0]), args...), t.TempDir()
	cmd.Env = append(os.Environ(), beCaddy+"=1", "XDG_DATA_HOME="+home, "XDG_CONFIG_HOME="+home, "GORACE=atexit_sleep_ms=0")
	return cmd
}

// Config is a Caddyfile with one site. Its server takes the client's address
// from the header Client-Ip.
type Config struct {
	Global string // global options
	Site   string // directives
	Rest   string // snippets and named routes
	Env    []string
}

// Node is a running Caddy. It ends with its test.
type Node struct {
	Addr, AdminAddr string
	Program         string // another build of Caddy to run
	FurtherServers  int    // that a config has beside the site's

	t       testing.TB
	process *exec.Cmd
	logFile string
	client  *http.Client
}

// New chooses a node's addresses, and does not run it.
func New(t testing.TB) *Node {
	transport := &http.Transport{MaxIdleConnsPerHost: 256}
	t.Cleanup(transport.CloseIdleConnections)
	return &Node{
		Addr: testenv.FreeAddr(t), AdminAddr: testenv.FreeAddr(t),
		t: t, logFile: filepath.Join(t.TempDir(), "log"), client: &http.Client{Transport: transport},
	}
}

// Start runs a node with a config.
func Start(t testing.TB, config Config) *Node {
	t.Helper()
	n := New(t)
	n.Run("Caddyfile", n.Caddyfile(config), config.Env...)
	return n
}

// Caddyfile returns the whole text of a config.
func (n *Node) Caddyfile(config Config) string {
	if !strings.Contains(config.Global, "servers {") {
		config.Global += "\nservers {\nprotocols h1 h2c\ntrusted_proxies static 127.0.0.1\nclient_ip_headers Client-Ip\n}"
	}
	_, port, _ := strings.Cut(n.Addr, ":")
	return fmt.Sprintf("{\ndefault_bind 127.0.0.1\n%s\n}\n%s\n:%s {\n%s\n}\n", config.Global, config.Rest, port, config.Site)
}

// Run starts the process with a config file of the given name.
func (n *Node) Run(name, config string, env ...string) {
	n.t.Helper()
	log, err := os.Create(n.logFile)
	testenv.Check(n.t, err)
	n.process = Command(n.t, "run", "--config", testenv.WriteFile(n.t, name, config))
	n.process.Path = cmp.Or(n.Program, n.process.Path)
	n.process.Env = append(append(n.process.Env, "CADDY_ADMIN="+n.AdminAddr), env...)
	n.process.Stdout, n.process.Stderr = log, log
	testenv.Check(n.t, cmp.Or(n.process.Start(), log.Close()))
	n.t.Cleanup(func() {
		n.Kill()
		text := n.Log()
		if strings.Contains(text, "DATA RACE") || strings.Contains(text, "panic") {
			n.t.Errorf("Caddy's log holds a race or a panic:\n%s", text)
		} else if n.t.Failed() {
			n.t.Logf("the end of Caddy's log:\n%s", text[max(0, len(text)-3000):])
		}
	})
	testenv.Eventually(n.t, "Caddy has started", func() bool {
		text := n.Log()
		if strings.Contains(text, "Error: ") {
			n.t.Fatal("Caddy did not start")
		}
		return strings.Contains(text, "serving initial configuration")
	})
}

// Kill ends the process with SIGKILL.
func (n *Node) Kill() {
	_ = n.process.Process.Kill() // it may have ended already
	_ = n.process.Wait()
}

// Terminate sends SIGTERM, and does not wait.
func (n *Node) Terminate() {
	n.t.Helper()
	testenv.Check(n.t, n.process.Process.Signal(syscall.SIGTERM))
}

// Stop ends the process with SIGTERM, and waits for it.
func (n *Node) Stop() {
	n.t.Helper()
	n.Terminate()
	testenv.Check(n.t, n.process.Wait())
}

// Log returns all that the process has written.
func (n *Node) Log() string {
	text, err := os.ReadFile(n.logFile)
	testenv.Check(n.t, err)
	return string(text)
}

// Logged returns the log lines that hold a text.
func (n *Node) Logged(text string) (lines []string) {
	for line := range strings.Lines(n.Log()) {
		if strings.Contains(line, text) {
			lines = append(lines, line)
		}
	}
	return lines
}

// TryAdmin calls the admin API, with JSON unless headers say otherwise.
func (n *Node) TryAdmin(method, path, body string, headers ...string) (Response, error) {
	if len(headers) == 0 {
		headers = []string{"Content-Type: application/json"}
	}
	return send(http.DefaultClient, method, "http://"+n.AdminAddr+path, body, append(headers, "Connection: close"))
}

// Admin is [Node.TryAdmin] for a call that must get a response. Each load
// replaces the admin listener, which can reset a connection, so it tries again.
func (n *Node) Admin(method, path, body string, headers ...string) (response Response) {
	n.t.Helper()
	var err error
	for range 3 {
		if response, err = n.TryAdmin(method, path, body, headers...); err == nil {
			break
		}
	}
	testenv.Check(n.t, err)
	return response
}

// TryReload loads a config, and returns Caddy's error message, or "".
func (n *Node) TryReload(config Config) string {
	n.t.Helper()
	response := n.Admin(http.MethodPost, "/load", n.Caddyfile(config), "Content-Type: text/caddyfile", "Cache-Control: must-revalidate")
	// After warnings, the status is 200 whatever follows.
	var failure struct{ Error string }
	if start := strings.Index(response.Body, `{"error"`); start >= 0 {
		testenv.Check(n.t, json.Unmarshal([]byte(response.Body[start:]), &failure))
	}
	return failure.Error
}

// Reload loads a config that must be accepted.
func (n *Node) Reload(config Config) {
	n.t.Helper()
	testenv.Equal(n.t, "the reload's error", n.TryReload(config), "")
	n.AwaitHandover()
}

// AwaitHandover waits for the end of the server that a load has replaced. As it
// shuts down, Caddy drops requests that it has accepted but not begun.
func (n *Node) AwaitHandover() {
	n.t.Helper()
	n.client.CloseIdleConnections()
	testenv.Eventually(n.t, "the old server has closed its listener", func() bool {
		stacks := n.Admin(http.MethodGet, "/debug/pprof/goroutine?debug=2", "").Body
		return strings.Count(stacks, "net/http.(*Server).Serve(") == 2+n.FurtherServers // the site's and the admin API's
	})
}

// Series returns the samples whose name and labels start with a prefix.
func (n *Node) Series(prefix string) map[string]float64 {
	n.t.Helper()
	samples := map[string]float64{}
	for line := range strings.Lines(n.Admin(http.MethodGet, "/metrics", "").Body) {
		if space := strings.LastIndexByte(line, ' '); strings.HasPrefix(line, prefix) {
			samples[line[:space]], _ = strconv.ParseFloat(strings.TrimSpace(line[space:]), 64)
		}
	}
	return samples
}

// Metric returns the sum of this module's series that start with a prefix.
func (n *Node) Metric(prefix string) int {
	n.t.Helper()
	samples, sum := n.Series("caddy_ratelimit_"+prefix), 0.0
	if len(samples) == 0 {
		n.t.Fatalf("no series %s", prefix)
	}
	for _, value := range samples {
		sum += value
	}
	return int(sum)
}

// CLI runs "caddy ratelimit" against the node.
func (n *Node) CLI(args ...string) (output string, err error) {
	text, err := Command(n.t, append([]string{"ratelimit", "--address", n.AdminAddr}, args...)...).CombinedOutput()
	return string(text), err
}
