package bench

import (
	"net/http"
	"strconv"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/go-redis/redis_rate/v10"
	goredis "github.com/redis/go-redis/v9"
)

func init() {
	caddy.RegisterModule(reference{})
	httpcaddyfile.RegisterHandlerDirective("reference", func(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
		handler := new(reference)
		h.Next()
		h.Args(&handler.Redis)
		return handler, nil
	})
	httpcaddyfile.RegisterDirectiveOrder("reference", httpcaddyfile.Before, "respond")
}

// reference writes the three standard headers. With the address of a Redis it
// takes their values from redis_rate, and otherwise it does nothing else.
type reference struct {
	Redis   string `json:"redis,omitempty"`
	limiter *redis_rate.Limiter
}

func (reference) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.reference", New: func() caddy.Module { return new(reference) }}
}

func (h *reference) Provision(caddy.Context) error {
	if h.Redis != "" {
		h.limiter = redis_rate.NewLimiter(goredis.NewClient(&goredis.Options{Addr: h.Redis, PoolSize: 256}))
	}
	return nil
}

func (h *reference) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	remaining, reset := "49999999", "3600"
	if h.limiter != nil {
		result, err := h.limiter.Allow(r.Context(), r.Header.Get("Key"),
			redis_rate.Limit{Rate: redisQuota.perHour(), Burst: redisQuota.capacity, Period: time.Hour})
		if err != nil || result.Allowed == 0 {
			return caddyhttp.Error(http.StatusTooManyRequests, err)
		}
		remaining, reset = strconv.Itoa(result.Remaining), strconv.Itoa(int(result.ResetAfter.Seconds()))
	}
	w.Header().Set("X-Ratelimit-Limit", "50000000")
	w.Header().Set("X-Ratelimit-Remaining", remaining)
	w.Header().Set("X-Ratelimit-Reset-After", reset)
	return next.ServeHTTP(w, r)
}
