package request_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/ratelimit-engine/caddy-ratelimit-engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/reload"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/storetest"
)

// site is a Caddyfile's routes on an injected clock, with no process and no listener.
type site struct {
	storetest.Clock
	t       *testing.T
	routes  http.Handler
	logFile string
	unload  func()
}

func newSite(t *testing.T, directives string) *site {
	return loadSite(t, "", directives)
}

func loadSite(t *testing.T, global, directives string) *site {
	t.Helper()
	s := &site{t: t, logFile: filepath.Join(t.TempDir(), "log")}
	adapted, _, err := caddyconfig.GetAdapter("caddyfile").Adapt(fmt.Appendf(nil,
		"{\nlog {\noutput file %s\n}\norder app after respond\n%s\n}\n:80 {\n%s\napp\n}", s.logFile, global, directives), nil)
	testenv.Check(t, err)
	var config caddy.Config
	testenv.Check(t, json.Unmarshal(adapted, &config))

	ctx, err := caddy.ProvisionContext(&caddy.Config{Logging: config.Logging})
	testenv.Check(t, err)
	ctx, unload := caddy.NewContext(ctx.WithValue(reload.ClockKey, &s.Clock))
	s.unload = sync.OnceFunc(unload)
	t.Cleanup(s.unload)
	limiter, err := ctx.LoadModuleByID("ratelimit_engine", config.AppsRaw["ratelimit_engine"])
	testenv.Check(t, err)
	servers, err := ctx.LoadModuleByID("http", config.AppsRaw["http"])
	testenv.Check(t, err)
	testenv.Check(t, limiter.(caddy.App).Start())
	s.routes = servers.(*caddyhttp.App).Servers["srv0"]
	return s
}

// app is the last handler of each site. It runs the function that came with its request.
type app struct{}

type appKey struct{}

func init() {
	caddy.RegisterModule(app{})
	httpcaddyfile.RegisterHandlerDirective("app", func(httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) { return app{}, nil })
}

func (app) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.app", New: func() caddy.Module { return new(app) }}
}

func (app) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	return r.Context().Value(appKey{}).(caddyhttp.HandlerFunc)(w, r)
}

// answer is an application that writes a status, and headers such as "Name: value".
func answer(status int, headers ...string) caddyhttp.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) error {
		addHeaders(w.Header(), headers)
		w.WriteHeader(status)
		return nil
	}
}

func addHeaders(to http.Header, headers []string) {
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		to.Add(name, value)
	}
}

// serve takes a request such as "/path" or "POST /path" to an application.
func (s *site) serve(ctx context.Context, application caddyhttp.HandlerFunc, request string, headers ...string) *httptest.ResponseRecorder {
	return s.send(ctx, application, request, nil, headers...)
}

// send is serve with a body.
func (s *site) send(ctx context.Context, application caddyhttp.HandlerFunc, request string, body io.Reader, headers ...string) *httptest.ResponseRecorder {
	method, path, found := strings.Cut(request, " ")
	if !found {
		method, path = http.MethodGet, request
	}
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(context.WithValue(ctx, appKey{}, application), method, path, body)
	addHeaders(r.Header, headers)
	s.routes.ServeHTTP(w, r)
	return w
}

// expect repeats a request once for each of the statuses that it must get, as in "200 429".
func (s *site) expect(statuses, request string, headers ...string) (last *httptest.ResponseRecorder) {
	s.t.Helper()
	var got []string
	for range strings.Fields(statuses) {
		last = s.serve(s.t.Context(), answer(http.StatusOK), request, headers...)
		got = append(got, strconv.Itoa(last.Code))
	}
	testenv.Equal(s.t, fmt.Sprint(request, " ", headers), strings.Join(got, " "), statuses)
	return last
}

// logged returns the log lines that hold a text.
func (s *site) logged(text string) (lines []string) {
	log, _ := os.ReadFile(s.logFile) // it is made for the first line
	for line := range strings.Lines(string(log)) {
		if strings.Contains(line, text) {
			lines = append(lines, line)
		}
	}
	return lines
}

func number(w *httptest.ResponseRecorder, header string) int {
	n, _ := strconv.Atoi(w.Header().Get(header))
	return n
}
