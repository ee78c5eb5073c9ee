package e2e

import (
	"net"
	"strconv"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func TestNoRefusalCanBeCached(t *testing.T) {
	t.Parallel()
	const forAYear = "public, max-age=31536000, immutable"
	n := testcaddy.Start(t, config{Global: testcaddy.Redis("url " + testenv.FreeAddr(t)), Site: `
		header Cache-Control "` + forAYear + `"
		header CDN-Cache-Control max-age=99
		header /deferred >Cache-Control public
		header /deferred >CDN-Cache-Control public
		@limited path /limited /styled
		ratelimit_engine @limited 1 366d {
			key {path}
		}
		ratelimit_engine /keyless {
			key header Key
			on_missing_key reject
		}
		ratelimit_engine /closed {
			on_failure closed
		}
		@problem path /problem /deferred
		ratelimit_engine @problem 1 366d {
			key {path}
			reject_body problem
		}
		handle_errors {
			header /styled Cache-Control private
		}`})
	testenv.Equal(t, "admitted", n.Expect("200", "/limited").Field("Cache-Control"), forAYear)
	const both = "public | no-store"
	for _, step := range [][4]string{
		{"/limited", "429", "no-store", ""}, {"/keyless", "400", "no-store", ""}, {"/closed", "503", "no-store", ""},
		{"/problem", "200 429", "no-store", "no-store"}, {"/styled", "200 429", "private", ""}, {"/deferred", "200 429", both, both},
	} {
		r := n.Expect(step[1], step[0])
		testenv.Equal(t, step[0], [2]string{r.Field("Cache-Control"), r.Field("CDN-Cache-Control")}, [2]string(step[2:]))
	}
}

func TestGRPCClientGetsAStatus(t *testing.T) {
	t.Parallel()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Check(t, err)
	server := grpc.NewServer()
	healthpb.RegisterHealthServer(server, health.NewServer())
	go server.Serve(listener) //nolint:errcheck // it ends with Stop
	defer server.Stop()
	n := site(t, "ratelimit_engine 1 1h {\nalgorithm gcra\n}\nreverse_proxy h2c://"+listener.Addr().String())
	conn, err := grpc.NewClient("passthrough:///"+n.Addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	testenv.Check(t, err)
	defer conn.Close() //nolint:errcheck // nothing is left to send

	var trailer metadata.MD
	for _, want := range []codes.Code{codes.OK, codes.ResourceExhausted} {
		_, err = healthpb.NewHealthClient(conn).Check(t.Context(), new(healthpb.HealthCheckRequest), grpc.Trailer(&trailer))
		testenv.Equal(t, "the code", status.Code(err), want)
	}
	testenv.Equal(t, "the message", status.Convert(err).Message(), "rate limit exceeded")
	wait, _ := strconv.Atoi(trailer.Get("grpc-retry-pushback-ms")[0])
	testenv.Equal(t, "the pushback is about an hour", wait > 3_500_000 && wait <= 3_600_000, true)
}

func TestRefusalIsAnErrorOnlyWhereThatMatters(t *testing.T) {
	t.Parallel()
	const limiter = "ratelimit_engine 1 366d\n"
	for name, test := range map[string]struct {
		site, body string
		errors     int
	}{
		"plain":          {limiter, "", 0},
		"an error route": {limiter + "handle_errors 429 {\nrespond styled 429\n}", "styled", 1},
		"intercept":      {"intercept {\n@failed status 4xx\nhandle_response @failed {\nrespond replaced\n}\n}\nhandle {\n" + limiter + "respond ok\n}", "", 1},
	} {
		t.Run(name, func(t *testing.T) {
			n := testcaddy.Start(t, config{Global: "metrics", Site: "log\n" + test.site})
			n.Do("/")
			r := n.Expect("429", "/")
			testenv.Equal(t, "the answer", [...]string{r.Body, r.Field("Cache-Control"), r.Field("X-Ratelimit-Remaining")}, [...]string{test.body, "no-store", "0"})
			testenv.Eventually(t, "the access log has it", func() bool { return len(n.Logged(`"status":429`)) == 1 })
			count := func(prefix, label string) (sum int) {
				for series, value := range n.Series(prefix) {
					if strings.Contains(series, label) {
						sum = max(sum, int(value))
					}
				}
				return sum
			}
			testenv.Equal(t, "in Caddy's metrics", count("caddy_http_request_duration_seconds_count", `code="429"`), 1)
			testenv.Equal(t, "among its errors", count("caddy_http_request_errors_total", ""), test.errors)
		})
	}
}

func TestOtherSitesErrorRoutesTakeNoRefusal(t *testing.T) {
	t.Parallel()
	n := testcaddy.New(t)
	_, port, _ := strings.Cut(n.Addr, ":")
	n.Run("Caddyfile", strings.ReplaceAll(`{
			default_bind 127.0.0.1
			auto_https off
		}
		(limited) {
			ratelimit_engine 1 366d
			header >Written directly
		}
		http://plain.test:PORT {
			import limited
		}
		http://styled.test:PORT {
			import limited
			handle_errors {
				respond styled 429
			}
		}
		http://bücher.test:PORT {
			import limited
			handle_errors {
				respond styled 429
			}
		}`, "PORT", port))
	testenv.Equal(t, "the plain site", n.Expect("200 429", "/", "Host: plain.test").Field("Written"), "directly")
	testenv.Equal(t, "the other", n.Expect("200 429", "/", "Host: styled.test").Body, "styled")
	testenv.Equal(t, "one with an international name", n.Expect("200 429", "/", "Host: xn--bcher-kva.test").Body, "styled")
}
