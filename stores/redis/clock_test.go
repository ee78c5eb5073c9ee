package redis

import (
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func TestServersClockChoosesTheCalendarWindow(t *testing.T) {
	server := redistest.Start(t)
	store := open(t, Options{Addresses: []string{server.Addr}, Timeout: patient})
	p, err := engine.NewPolicy(engine.PolicyConfig{Name: "daily", Limit: 5, Calendar: engine.Calendar{Period: engine.Day}})
	testenv.Check(t, err)
	const day = 24 * time.Hour
	for _, skew := range []time.Duration{0, 20 * time.Hour, -20 * time.Hour, 3 * day, -400 * day} {
		store.clockSkew.Store(skew.Microseconds()) // as if this node's clock were that far off
		d := store.must(t, p.Claim(skew.String(), 1))
		end := time.UnixMicro(d.Stamp).Add(d.ResetAfter)
		testenv.Equal(t, "the window's end", end.Equal(time.UnixMicro(d.Stamp).Truncate(day).Add(day)), true)
		testenv.Equal(t, "used", d.Used, 1)

		life := server.Client.PTTL(t.Context(), recordKeys(DefaultKeyPrefix, digestOf(skew.String()), p)[0]).Val()
		testenv.Equal(t, "the key outlives its window, by less than another", life > time.Until(end) && life < d.ResetAfter+day, true)
	}
}
