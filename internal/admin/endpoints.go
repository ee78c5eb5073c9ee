package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

func init() {
	caddy.RegisterModule(router{})
}

// router serves the endpoints under /ratelimit_engine/.
type router struct{}

func (router) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.ratelimit_engine", New: func() caddy.Module { return new(router) }}
}

func (router) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{
		get(RulesPath, func(registry *rules.Registry, _ *http.Request) (Rules, error) { return describe(registry), nil }),
		get(TopPath, top),
		get(BansPath, listBans),
		get(OverridesPath, listOverrides),
		post(InspectPath, `{"rule": "api", "key": "203.0.113.7"}`, inspect),
		post(ResetPath, `{"rule": "api", "key": "203.0.113.7"}`, reset),
		post(BanPath, `{"key": "203.0.113.7", "duration": "1h"}`, ban),
		post(UnbanPath, `{"key": "203.0.113.7"}`, unban),
		post(OverridePath, `{"rule": "api", "key": "203.0.113.7", "limit": 500, "duration": "1d"}`, override),
	}
}

func apiError(status int, format string, args ...any) error {
	return caddy.APIError{HTTPStatus: status, Err: fmt.Errorf(format, args...)}
}

// answer is what an endpoint returns.
type answer interface{ Rules | Keys | Top | Listing }

func get[Answer answer](path string, serve func(*rules.Registry, *http.Request) (Answer, error)) caddy.AdminRoute {
	return endpoint(http.MethodGet, path, func(r *http.Request) (Answer, error) { return serve(rules.Running(), r) })
}

func post[Answer answer](path, example string, serve func(context.Context, *rules.Registry, Query) (Answer, error)) caddy.AdminRoute {
	return endpoint(http.MethodPost, path, func(r *http.Request) (answer Answer, _ error) {
		query, err := readQuery(r.Body)
		if err == nil {
			answer, err = serve(r.Context(), rules.Running(), query)
		}
		return answer, withStatus(err, example)
	})
}

// withStatus turns an error that has no status into a 400, with an example of a good body.
func withStatus(err error, example string) error {
	if _, hasStatus := errors.AsType[caddy.APIError](err); err != nil && !hasStatus {
		return apiError(http.StatusBadRequest, "%v: send a body such as %s", err, example)
	}
	return err
}

func endpoint[Answer answer](method, path string, serve func(*http.Request) (Answer, error)) caddy.AdminRoute {
	return caddy.AdminRoute{Pattern: path, Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		if r.Method != method {
			w.Header().Set("Allow", method)
			return apiError(http.StatusMethodNotAllowed, "%s takes %s", path, method)
		}
		answer, err := serve(r)
		if err != nil {
			return err
		}
		w.Header().Set("Content-Type", "application/json")
		return json.NewEncoder(w).Encode(answer)
	})}
}

func readQuery(body io.Reader) (query Query, err error) {
	data, err := io.ReadAll(io.LimitReader(body, MaxBody+1))
	if len(data) > MaxBody {
		return query, apiError(http.StatusRequestEntityTooLarge, "the body is over %d bytes", MaxBody)
	}
	// A decoder would stop after the first value, and ignore the rest.
	data = []byte(syntax.Decode(string(data)))
	err = cmp.Or(err, json.Unmarshal(data, new(json.RawMessage)), syntax.Object(data, &query))
	if err == nil && len(query.Key) == 0 {
		err = errors.New("key is missing")
	}
	return query, err
}

// groupsOf returns the rules of a name, or of all names in their order.
func groupsOf(registry *rules.Registry, name string) (groups []*rules.Group, _ error) {
	for _, other := range slices.Sorted(maps.Keys(registry.Groups)) {
		if name == "" || name == other {
			groups = append(groups, registry.Groups[other])
		}
	}
	if len(groups) == 0 && name == "" {
		return nil, apiError(http.StatusNotFound, "the running config has no rate limits")
	}
	if len(groups) == 0 {
		if len(name) >= 16 { // it may be a key in the wrong place, and Caddy logs the error
			name = observe.Masked(name)
		}
		return nil, apiError(http.StatusNotFound, "no rule is named %q: caddy ratelimit rules lists them", name)
	}
	return groups, nil
}

var _ caddy.AdminRouter = router{}
