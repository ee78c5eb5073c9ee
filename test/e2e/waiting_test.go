package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/admin"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func awaitWaiting(t *testing.T, n *node, want int) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(want, " wait"), func() bool { return n.Metric("requests_waiting") == want })
}

// post sends a body, and delivers the status and the answer, or "left".
func post(ctx context.Context, n *node, body string) <-chan string {
	answer := make(chan string, 1)
	go func() {
		request, _ := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+n.Addr, strings.NewReader(body))
		response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Do(request)
		if err != nil {
			answer <- "left"
			return
		}
		defer response.Body.Close() //nolint:errcheck // it has been read
		text, _ := io.ReadAll(response.Body)
		answer <- fmt.Sprint(response.StatusCode, " ", string(text))
	}()
	return answer
}

func TestQueueForASlowUpstream(t *testing.T) {
	onEachBackend(t, func(t *testing.T, start func(string) fleet) {
		arrived, finish := make(chan string, 10), make(chan struct{})
		defer close(finish)
		app := upstream(t, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			arrived <- string(body[:1])
			<-finish
			_, _ = fmt.Fprint(w, len(body))
		})
		f := start(`ratelimit_engine {
			rule slots {
				algorithm concurrency
				limit 1
				wait 1m
				queue 3
			}
			rule total {
				window 366d
			}
		}
		reverse_proxy ` + app)
		first := post(t.Context(), f.b, "1")
		<-arrived
		leaving, leave := context.WithCancel(t.Context())
		defer leave()
		var answers []<-chan string
		for i, ctx := range []context.Context{leaving, t.Context(), t.Context()} {
			answers = append(answers, post(ctx, f.a, strings.Repeat(fmt.Sprint(i+2), 100_000)))
			awaitWaiting(t, f.a, i+1)
		}
		testenv.Equal(t, "one too many", f.a.Expect("429", "/").Field("Retry-After"), "1")
		leave()
		awaitWaiting(t, f.a, 2)

		f.config.Site += "\nheader Reloaded yes"
		f.a.Reload(f.config)
		answers = append(answers, post(t.Context(), f.a, "5"))
		awaitWaiting(t, f.a, 3)
		for _, want := range []string{"3", "4", "5"} {
			finish <- struct{}{}
			testenv.Equal(t, "the next to arrive", <-arrived, want)
		}
		finish <- struct{}{}
		testenv.Equal(t, "the answers", [...]string{<-first, <-answers[0], <-answers[1], <-answers[2], <-answers[3]},
			[...]string{"200 1", "left", "200 100000", "200 100000", "200 1"})
		testenv.Equal(t, "charged", inspect(t, f.a, "total", "127.0.0.1").Used, 4)
		testenv.Equal(t, "waits measured", f.a.Metric("wait_duration_seconds_count"), 4)
	})
}

func TestBodiesOfWaitingRequests(t *testing.T) {
	t.Parallel()
	app := upstream(t, func(w http.ResponseWriter, r *http.Request) {
		size, _ := io.Copy(io.Discard, r.Body)
		_, _ = fmt.Fprint(w, size)
	})
	n := site(t, "ratelimit_engine 1 30m {\nname api\nalgorithm gcra\nwait 1h\n}\nreverse_proxy "+app)
	n.Expect("200", "/")
	for _, size := range []int{5, 3 << 20, 20 << 20} {
		for _, leaves := range []bool{size < 8<<20, false} {
			conn, err := net.Dial("tcp", n.Addr)
			testenv.Check(t, err)
			sent := make(chan struct{})
			go func() {
				defer close(sent)
				_, _ = fmt.Fprintf(conn, "POST / HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s", size, strings.Repeat("x", size))
			}()
			if awaitWaiting(t, n, 1); !leaves {
				n.Admin("POST", admin.ResetPath, `{"rule": "api", "key": "127.0.0.1"}`)
				answer, _ := io.ReadAll(conn)
				testenv.Equal(t, "the upstream got it all", strings.HasSuffix(string(answer), fmt.Sprint("\n", size)), true)
			}
			<-sent
			testenv.Check(t, conn.Close())
			awaitWaiting(t, n, 0)
		}
	}

	conn, err := net.Dial("tcp", n.Addr)
	testenv.Check(t, err)
	_, _ = io.WriteString(conn, "POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n")
	awaitWaiting(t, n, 1)
	testenv.Check(t, conn.Close())
	awaitWaiting(t, n, 0)
}

func TestWaitersDoNotHoldUpAStop(t *testing.T) {
	t.Parallel()
	n := site(t, "ratelimit_engine 1 30m {\nalgorithm gcra\nwait 1h\n}")
	n.Expect("200", "/")
	answer := post(t.Context(), n, "body")
	awaitWaiting(t, n, 1)
	n.Stop()
	testenv.Equal(t, "the answer", <-answer, "429 ")
}

// burstOf sends 25 requests at once. It returns the status of each and the half second in which it came.
func burstOf(t *testing.T, addr string) string {
	var mu sync.Mutex
	var answers []string
	var clients sync.WaitGroup
	start := time.Now()
	for range 25 {
		clients.Go(func() {
			response, err := http.Get("http://" + addr)
			if err != nil {
				t.Error(err)
				return
			}
			_ = response.Body.Close()
			mu.Lock()
			defer mu.Unlock()
			answers = append(answers, fmt.Sprintf("%d@%.1f", response.StatusCode, (time.Since(start)+50*time.Millisecond).Truncate(500*time.Millisecond).Seconds()))
		})
	}
	clients.Wait()
	slices.Sort(answers)
	return strings.Join(answers, " ")
}

// It does not run beside other tests, because nginx has only the real clock.
func TestPacingIsAsInNginx(t *testing.T) {
	if _, err := exec.LookPath("nginx"); err != nil && os.Getenv("CI") == "" {
		t.Skip("nginx is not installed")
	}
	addr, dir, page := testenv.FreeAddr(t), t.TempDir(), readDoc(t, "docs/nginx.md")
	nginx := exec.Command("nginx", "-p", dir, "-e", "stderr", "-c", testenv.WriteFile(t, "nginx.conf", `
		daemon off; master_process off; pid nginx.pid; error_log stderr crit;
		events {}
		http {
			access_log off;
			client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
			`+codeBlocks(page, "text")[0]+`
			limit_req_status 429;
			server {
				listen `+addr+`;
				location / { empty_gif; }
			}
		}`))
	nginx.Stderr = t.Output()
	testenv.Check(t, nginx.Start())
	defer func() {
		_ = nginx.Process.Kill()
		_ = nginx.Wait()
	}()
	testenv.Eventually(t, "nginx listens", func() bool { return testenv.Listens(addr) })
	n := testcaddy.Start(t, config{Site: regexp.MustCompile(`(?s)ratelimit_engine.*?}`).FindString(codeBlocks(page, "caddyfile")[0])})

	theirs := make(chan string)
	go func() { theirs <- burstOf(t, addr) }()
	ours := burstOf(t, n.Addr)
	testenv.Equal(t, "beside nginx", ours, <-theirs)
	testenv.Equal(t, "at once, last, and refused", [...]int{strings.Count(ours, "200@0.0"), strings.Count(ours, "200@6.0"), strings.Count(ours, "429@0.0")}, [...]int{9, 1, 4})
}

func TestWaitersFollowAReload(t *testing.T) {
	onEachBackend(t, func(t *testing.T, start func(string) fleet) {
		f := start("ratelimit_engine 1 30m {\nalgorithm sliding_window\nwait 1h\n}")
		f.a.Expect("200", "/")
		first := post(t.Context(), f.a, "")
		awaitWaiting(t, f.a, 1)
		second := post(t.Context(), f.a, "")
		awaitWaiting(t, f.a, 2)
		f.config.Site = strings.Replace(f.config.Site, "1 30m", "2 30m", 1)
		f.a.Reload(f.config)
		testenv.Equal(t, "the answer under a higher limit", <-first, "200 ")

		f.a.Reload(config{Site: "respond ok"})
		f.a.Stop()
		testenv.Equal(t, "the answer at a stop, when no limiter is left", <-second, "429 ")
	})
}

func TestStalledUploadHoldsNoRefusalUp(t *testing.T) {
	t.Parallel()
	n := site(t, "ratelimit_engine 1 30m {\nalgorithm gcra\nwait 1h\n}")
	n.Expect("200", "/")
	conn, err := net.Dial("tcp", n.Addr)
	testenv.Check(t, err)
	defer conn.Close() //nolint:errcheck // Caddy has closed it
	_, _ = io.WriteString(conn, "POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 900000\r\n\r\nthe start")
	awaitWaiting(t, n, 1)
	n.Terminate()
	testenv.Check(t, conn.SetDeadline(time.Now().Add(10*time.Second)))
	answer, err := io.ReadAll(conn)
	testenv.Check(t, err)
	contains(t, string(answer), "429 Too Many Requests", "Connection: close")
}
