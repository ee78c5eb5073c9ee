package bench

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

const wrkScript = `
local requests, turn = {}, 0
function init()
  local byKey = {}
  for key in ([[%s]]):gmatch('%%S+') do
    byKey[key] = byKey[key] or wrk.format('GET', '/', {Key = key})
    requests[#requests + 1] = byKey[key]
  end
end
function request()
  turn = turn %% #requests + 1
  return requests[turn]
end
function done(summary, latency)
  local e = summary.errors
  print('result', summary.requests, summary.duration, e.status, e.connect + e.read + e.write + e.timeout, latency:percentile(50), latency:percentile(99))
end`

// wrk loads an address for one round, with a connection for each caller.
func wrk(b *testing.B, addr string, t traffic) (s sample) {
	seconds, nextKey := max(1, int(4*roundTime.Seconds())), t.source()
	keys := make([]string, 80_000*seconds) // more than a round sends
	for i := range keys {
		keys[i] = nextKey()
	}
	script := testenv.WriteFile(b, "keys.lua", fmt.Sprintf(wrkScript, strings.Join(keys, " ")))
	output, err := exec.Command("wrk", "-t1", fmt.Sprint("-c", t.callers), fmt.Sprint("-d", seconds, "s"), "-s", script, "http://"+addr).CombinedOutput()
	testenv.Check(b, err)
	var microseconds, refused, broken, p50, p99 float64
	_, figures, _ := strings.Cut(string(output), "result")
	_, err = fmt.Sscan(figures, &s.count, &microseconds, &refused, &broken, &p50, &p99)
	if err != nil || broken > 0 || refused != map[bool]float64{true: s.count}[t.spent] {
		b.Fatalf("wrong verdicts (%v):\n%s", err, output)
	}
	s.rate, s.p50, s.p99 = s.count/microseconds*1e6, time.Duration(p50)*time.Microsecond, time.Duration(p99)*time.Microsecond
	return s
}

func startCaddy(b *testing.B, global, directive string) *testcaddy.Node {
	return testcaddy.Start(b, testcaddy.Config{Global: global + "\nservers {\n}", Site: directive + "\nrespond ok"})
}

// otherHandler admits every request.
func otherHandler(b *testing.B, name string, role role, t traffic, directive string) contender {
	node := startCaddy(b, "", directive)
	t.spent = false
	return contender{name, role, func() sample { return wrk(b, node.Addr, t) }}
}

const ceiling = "the ceiling: three headers and no limiter"

// ourHandler checks that the limiter has counted every request.
func ourHandler(b *testing.B, name string, t traffic, global string, options ...string) contender {
	metric, limit := "requests_allowed_total", "50000000 1h"
	if t.spent {
		metric, limit = "requests_rejected_total", "1 366d"
	}
	node := startCaddy(b, global, fmt.Sprintf("ratelimit_engine %s {\nname %q\nkey header Key\n%s\n}", limit, rand.Text()[:5], strings.Join(options, "\n")))
	if t.spent {
		testcaddy.Flood(len(t.keys), 8, func(i int) testcaddy.Response { return node.Do("/", "Key: "+t.keys[i]) })
	}
	return contender{name, ours, func() sample {
		before := node.Metric(metric)
		s := wrk(b, node.Addr, t)
		testenv.Equal(b, "all were counted", float64(node.Metric(metric)-before) >= s.count, true)
		testenv.Equal(b, "failures", node.Metric("evaluation_failures_total"), 0)
		return s
	}}
}

// names returns keys that are no addresses, as API keys are not.
func names(count int) []string {
	keys := make([]string, count)
	for i := range keys {
		keys[i] = fmt.Sprint("key", i)
	}
	return keys
}

func (r *report) httpMemory(b *testing.B) {
	t := traffic{callers: 128, keys: names(10_000)}
	r.compare("HTTP, memory, 10,000 keys",
		ourHandler(b, "admitted", t, ""),
		ourHandler(b, "refused", traffic{callers: t.callers, keys: t.keys, spent: true}, ""),
		otherHandler(b, ceiling, peer, t, "reference"),
		otherHandler(b, "bare Caddy", bystander, t, ""))
}

func (r *report) httpRedis(b *testing.B) {
	server := redistest.Start(b)
	compare := func(work string, t traffic, onRedis []contender, others ...contender) {
		for i := range onRedis {
			c := &onRedis[i]
			if c.round = withRedisCPU([]*redistest.Server{server}, c.round); decidesLocally(c.name, c.role, t) {
				c.round = onceSettled(c.round)
			}
		}
		r.compare("HTTP, "+work, append(onRedis, others...)...)
	}
	skewed := func(b *testing.B, work, addr string, connections int) {
		t, global := traffic{callers: connections, keys: names(100_000), skewed: true}, testcaddy.Redis("url "+addr, "timeout 250ms")
		contenders := []contender{
			ourHandler(b, "fixed_window", t, global),
			ourHandler(b, "fixed_window, prefetch", t, global, "prefetch"),
			otherHandler(b, "redis_rate in Caddy", peer, t, "reference "+addr),
		}
		if _, err := exec.LookPath("traefik"); err == nil {
			traefik := startTraefik(b, addr, server)
			contenders = append(contenders, contender{"Traefik", peer, func() sample { return wrk(b, traefik, t) }})
		}
		inMemory := ourHandler(b, "ratelimit_engine in memory", t, "")
		inMemory.role = bystander
		compare(fmt.Sprintf("%s, skewed keys, %d connections", work, connections), t, contenders, inMemory)
	}
	b.Run("skewed16", func(b *testing.B) { skewed(b, "Redis", server.Addr, 16) })
	b.Run("skewed128", func(b *testing.B) { skewed(b, "Redis", server.Addr, 128) })
	b.Run("distant", func(b *testing.B) { skewed(b, "Redis 1 ms away", oneMillisecondAway(b, server), 16) })
	b.Run("flood", func(b *testing.B) {
		t := traffic{callers: 128, keys: names(1000), spent: true}
		compare("Redis, 1,000 keys over their limit", t,
			[]contender{ourHandler(b, "refused", t, testcaddy.Redis("url "+server.Addr, "timeout 250ms"))}, otherHandler(b, ceiling, peer, t, "reference"))
	})
}

func startTraefik(b *testing.B, redisAddr string, server *redistest.Server) string {
	addr := testenv.FreeAddr(b)
	routes := testenv.WriteFile(b, "routes.yml", fmt.Sprintf(`
http:
  routers:
    all: {rule: "PathPrefix(`+"`/`"+`)", service: ping@internal, middlewares: [limit]}
  middlewares:
    limit:
      rateLimit:
        average: %d
        period: 1h
        burst: %d
        sourceCriterion: {requestHeaderName: Key}
        redis: {endpoints: [%q], poolSize: 256}
`, redisQuota.perHour(), redisQuota.capacity, redisAddr))
	traefik := exec.Command("traefik", "--entrypoints.web.address="+addr, "--providers.file.filename="+routes,
		"--ping.manualrouting", "--global.checknewversion=false", "--global.sendanonymoususage=false")
	testenv.Check(b, traefik.Start())
	b.Cleanup(func() {
		_ = traefik.Process.Kill()
		_ = traefik.Wait()
	})
	testenv.Eventually(b, "Traefik limits through Redis", func() bool {
		response, err := http.Get("http://" + addr)
		return err == nil && response.Body.Close() == nil && len(server.Keys("rate:*")) > 0
	})
	return addr
}
