package replay

import (
	"cmp"
	"errors"
	"io"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/accesslog"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/reload"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

func init() {
	caddy.RegisterModule(standIn{})
}

const standInName = "ratelimit_replay"

// role is the kind of handler that a standIn replaces.
type role int

const (
	answering role = iota
	proxying
	servingFiles
	authenticating
	forwarding
	probing // it replaces none, but stands before a route whose matchers the log may not answer
)

// standIn does in a replay what the log says that a handler has done. It has no use in a config.
type standIn struct {
	Role  role     `json:"role"`
	Sets  []string `json:"sets,omitempty"`  // the request headers that forward_auth would
	Reads []string `json:"reads,omitempty"` // the placeholders of the probed route

	clock *scheduler
}

// denials are the statuses with which an authentication service turns a request away.
var denials = []int{http.StatusFound, http.StatusSeeOther, http.StatusTemporaryRedirect, http.StatusUnauthorized, http.StatusForbidden}

func standInFor(r role) object { return object{"handler": encode(standInName), "role": encode(r)} }

func (standIn) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers." + standInName, New: func() caddy.Module { return new(standIn) }}
}

func (s *standIn) Provision(ctx caddy.Context) error {
	if s.clock, _ = reload.ClockOf(ctx).(*scheduler); s.clock == nil {
		return errors.New("only caddy ratelimit replay uses this handler")
	}
	return nil
}

func (s *standIn) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	x := exchangeOf(r)
	status := x.status()
	switch {
	case s.Role == authenticating && (x.User != "" || status != http.StatusUnauthorized):
		r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer).Set(placeholder.UserID, x.User)
		return next.ServeHTTP(w, r)
	case s.Role == probing:
		if g := x.gapInInput(r, rules.Input{Guessed: true, Sources: s.Reads}); g.what != "" && !x.isUnrouted {
			x.doubt, x.isUnrouted = g, true
		}
		return next.ServeHTTP(w, r)
	case s.Role == forwarding:
		if slices.Contains(denials, status) {
			x.doubt = cmp.Or(x.doubt, gap{"to know whether forward_auth has let it pass", "its status could be a denial"})
		}
		for _, name := range s.Sets {
			r.Header.Set(name, accesslog.Redacted)
		}
		return next.ServeHTTP(w, r)
	}
	if x.holds && !x.hasLasted {
		x.hasLasted = true
		s.clock.sleep(x.Duration)
	}
	if s.fails(status) && r.Context().Value(caddyhttp.ErrorCtxKey) == nil {
		return caddyhttp.HandlerError{StatusCode: status}
	}
	x.copyResponseHeaders(w.Header())
	if w.WriteHeader(status); x.holds {
		_, _ = io.Copy(w, &io.LimitedReader{R: zeros{}, N: x.Size}) // the exchange takes any amount
	}
	return nil
}

// fails reports whether the real handler returns a status as an error, for the error routes.
func (s *standIn) fails(status int) bool {
	switch s.Role {
	case proxying:
		return status >= http.StatusBadGateway && status <= http.StatusGatewayTimeout
	case servingFiles, authenticating:
		return status >= http.StatusBadRequest
	}
	return false
}

type zeros struct{}

func (zeros) Read(into []byte) (int, error) {
	clear(into)
	return len(into), nil
}

var (
	_ caddy.Provisioner           = (*standIn)(nil)
	_ caddyhttp.MiddlewareHandler = (*standIn)(nil)
)
