package replay_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/ratelimit-engine/caddy-ratelimit-engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/replay"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

const midnight = 1798848000

// line is one of Caddy's. Times are seconds from midnight.
type line struct {
	start, duration         float64
	client, host, uri, user string
	headers, response       string
	status, size            int
}

func (l line) String() string {
	return fmt.Sprintf(`{"ts":%.6f,"request":{"remote_ip":%q,"proto":"HTTP/1.1","method":"POST","host":%q,"uri":%q,"headers":{%s}},"user_id":%q,"duration":%.6f,"size":%d,"status":%d,"resp_headers":{%s}}`+"\n",
		midnight+l.start+l.duration, cmp.Or(l.client, "192.0.2.1"), cmp.Or(l.host, "example.com"), cmp.Or(l.uri, "/"), l.headers, l.user, l.duration, l.size, cmp.Or(l.status, 200), l.response)
}

// every returns a line for each of some starts.
func every(l line, starts ...float64) (log string) {
	for _, l.start = range starts {
		log += l.String()
	}
	return log
}

func try(t *testing.T, caddyfile, log, host string) (*replay.Report, error) {
	return replay.Run(replay.Options{
		Config: testenv.WriteFile(t, "Caddyfile", caddyfile), Logs: []string{"-"}, Stdin: strings.NewReader(log), Host: host, OnProgress: func(string) {},
	})
}

func run(t *testing.T, directives, log string) *replay.Report {
	t.Helper()
	report, err := try(t, "example.com {\n"+directives+"\nreverse_proxy app:8080\n}", log, "")
	testenv.Check(t, err)
	return report
}

func verdicts(report *replay.Report) (text string) {
	for _, r := range report.Rules {
		text += fmt.Sprintf("%d allowed %d rejected %d unknown; ", r.Allowed, r.Rejected, r.Unknown)
	}
	return strings.TrimSuffix(text, "; ")
}

func TestTheLogStandsInForTheResponse(t *testing.T) {
	for _, test := range []struct{ name, directives, log, want string }{
		{"a long request is logged late", "ratelimit_engine 1 1m", line{start: 61}.String() + line{start: 59, duration: 30}.String(), "2 allowed 0 rejected 0 unknown"},
		{"slots", "ratelimit_engine {\nalgorithm concurrency\nlimit 2\n}", every(line{duration: 600}, 0, 1, 599, 600.5, 600.7), "3 allowed 2 rejected 0 unknown"},
		{"waiting for units", "ratelimit_engine 1 1s {\nalgorithm gcra\nwait 2500ms\n}", every(line{}, 0, 0, 0, 0, 0, 3), "4 allowed 2 rejected 0 unknown"},
		{"waiting for slots", "ratelimit_engine {\nalgorithm concurrency\nlimit 1\nwait 25s\n}", every(line{duration: 10}, 0, 1, 2, 3, 29), "4 allowed 1 rejected 0 unknown"},
		{"a wait that is in the log", "log_append waited {http.ratelimit.waited}\nratelimit_engine {\nalgorithm concurrency\nlimit 1\nwait 12s\n}",
			every(line{duration: 10}, 0, 11) + strings.Replace(line{start: 1, duration: 19}.String(), `{"ts"`, `{"waited":9,"ts"`, 1), "3 allowed 0 rejected 0 unknown"},
		{"reservations", "ratelimit_engine 2 1h {\nresponse_cost 1 401\n}", every(line{duration: 5}, 0, 1, 2, 7, 8), "4 allowed 1 rejected 0 unknown"},
		{"a ban by settling", "ratelimit_engine 2 1m {\nresponse_cost 1 401\nban 1h\n}", every(line{status: 401}, 0, 1, 3000, 3602), "3 allowed 1 rejected 0 unknown"},
		{"bytes", "ratelimit_engine 10GB 1d {\nresponse_cost bytes\n}", every(line{size: 6e9}, 0, 1, 2), "2 allowed 1 rejected 0 unknown"},
		{"a header", "ratelimit_engine 10 1d {\nresponse_cost {http.response.header.Cost}\n}", every(line{response: `"Cost":["5"]`}, 0, 1, 2) + every(line{}, 3), "2 allowed 1 rejected 1 unknown"},
		{"a map and a rewrite", "map {header.X-Plan} {quota} {\npro 2\n}\nrewrite /old /new\nratelimit_engine /new {\nlimit {quota} 1\n}",
			every(line{uri: "/old", headers: `"X-Plan":["pro"]`}, 0, 1, 2) + every(line{}, 3), "2 allowed 1 rejected 0 unknown"},
		{"an error route", "handle /files/* {\nfile_server\n}\nhandle_errors 404 {\nratelimit_engine 1 1m\n}", every(line{uri: "/files/a", status: 404}, 0, 1) + every(line{status: 404}, 2), "1 allowed 1 rejected 0 unknown"},
		{"a user", "route {\nbasic_auth {\nann {$REPLAY_TEST_HASH}\n}\nratelimit_engine 1 1m {\nkey {http.auth.user.id}\n}\n}",
			every(line{user: "ann"}, 0, 1) + every(line{user: "bob"}, 2) + every(line{status: 401}, 3), "2 allowed 1 rejected 0 unknown"},
		{"redir runs first", "redir /old /new\nratelimit_engine 1 1m", every(line{uri: "/old", status: 302}, 0, 1) + every(line{}, 2), "1 allowed 0 rejected 0 unknown"},
	} {
		testenv.Equal(t, test.name, verdicts(run(t, test.directives, test.log)), test.want)
	}
}

func TestWhatTheLogLacksIsNotCountedByTheFallback(t *testing.T) {
	redacted := every(line{headers: `"Authorization":["REDACTED"],"Cookie":[],"X-Key":["k"]`}, 0, 1) + every(line{}, 2, 3)
	combined := strings.Repeat(`192.0.2.1 - - [02/Jan/2027:07:42:02 +0000] "GET / HTTP/1.1" 200 5 "-" "curl"`+"\n", 2)
	const half, none = "1 allowed 1 rejected 2 unknown", "0 allowed 0 rejected 4 unknown"
	for _, test := range []struct{ options, log, want string }{
		{"key bearer", redacted, half},
		{"key {cookie.id}\non_missing_key skip", redacted, "0 allowed 0 rejected 2 unknown"},
		{"key {customer}", redacted, half},
		{"key jwt sub\njwt {\njwks_url https://id.example.com/keys\nissuer {env.REPLAY_TEST_ISSUER}\n}", redacted, half},
		{"key header X-Key\nkey bearer", redacted, "2 allowed 2 rejected 0 unknown"},
		{"match not header Authorization Bearer*", redacted, half},
		{"key {body.user}", redacted, none},
		{"key {body.user}\nmatch path /login", redacted, "0 allowed 0 rejected 0 unknown"},
		{"response_cost tokens", redacted, none},
		{"key header X-Key", combined, "0 allowed 0 rejected 2 unknown"},
		{"key header User-Agent", combined, "1 allowed 1 rejected 0 unknown"},
	} {
		report := run(t, "map {header.Authorization} {customer} {\nk acme\n}\nratelimit_engine 1 1m {\n"+test.options+"\n}", test.log)
		testenv.Equal(t, test.options, verdicts(report), test.want)
		testenv.Equal(t, "a note says so", strings.Contains(fmt.Sprint(report.Rules[0].Notes), "Not known for"), report.Unknown > 0)
	}
	report := run(t, "route {\nforward_auth auth:9091 {\nuri /\ncopy_headers Remote-User\n}\nratelimit_engine 1 1m {\nkey header Remote-User\n}\n}", redacted)
	testenv.Equal(t, "a header of forward_auth", verdicts(report), none)
}

func TestARouteThatTheLogCannotTellIsNotKnown(t *testing.T) {
	const limiter = "\nratelimit_engine 1 1h\n"
	log := every(line{headers: `"Authorization":["REDACTED"]`}, 0, 1, 2)
	for directives, unknown := range map[string]int64{
		"@in header Authorization Bearer*\nhandle @in {" + limiter + "}":                                                 3,
		"@in header Authorization Bearer*\nhandle @in {\nrespond ok\n}\nhandle {" + limiter + "}":                        3,
		"map {header.Authorization} {ok} {\nk yes\n}\n@bad not vars {ok} yes\nroute {\nrespond @bad 401" + limiter + "}": 3,
		"@out not header X-Token {env.REPLAY_TEST_TOKEN}\nhandle @out {" + limiter + "}":                                 3,
		"@in {\npath /other\nheader Authorization Bearer*\n}\nhandle @in {\nrespond ok\n}\nhandle {" + limiter + "}":     0,
		"@in header Authorization Bearer*\nheader @in Vary Authorization\nrespond @in ok" + limiter:                      0,
	} {
		report := run(t, directives, log)
		testenv.Equal(t, directives, fmt.Sprint(report.Unknown, report.Refused), fmt.Sprint(unknown, 2*(3-unknown)/3))
		testenv.Equal(t, "a note says so", strings.Contains(fmt.Sprint(report.Notes), "route"), unknown > 0)
	}
	report := run(t, "route {\nforward_auth auth:9091 {\nuri /\n}"+limiter+"}", every(line{status: 302}, 0, 1)+every(line{}, 2))
	testenv.Equal(t, "what forward_auth may have denied", verdicts(report), "1 allowed 0 rejected 2 unknown")
}

func TestWhatALogFilterHasChangedIsNotKnown(t *testing.T) {
	const none, known = "0 allowed 0 rejected 2 unknown", "1 allowed 1 rejected 0 unknown"
	for _, test := range []struct {
		filter, key string
		logged      line
		want        string
	}{
		{"request>remote_ip ip_mask 16 32", "ip", line{client: "192.0.0.0"}, none},
		{"request>remote_ip ip_mask 16 32", "global", line{client: "192.0.0.0"}, known},
		{"size delete", "ip", line{client: "a1b2c3d4"}, none},
		{"size delete", "{query.key}", line{uri: "/?key=REDACTED"}, none},
		{"request>uri query {\ndelete key\n}", "{query.key}", line{}, none},
		{"request>uri query {\ndelete key\n}", "{query.page}", line{uri: "/?page=1"}, known},
		{"request>headers>X-Key delete", "header X-Key", line{}, none},
		{"request>headers delete", "header X-Key", line{}, none},
		{"request>headers>X-Key hash", "header X-Key", line{headers: `"X-Key":["a1b2c3d4"]`}, known},
	} {
		report := run(t, "log {\nformat filter {\n"+test.filter+"\n}\n}\nratelimit_engine 1 1h {\nkey "+test.key+"\n}", every(test.logged, 0, 1))
		testenv.Equal(t, test.filter+" "+test.key, verdicts(report), test.want)
	}
}

func TestNotes(t *testing.T) {
	proxied := strings.ReplaceAll(every(line{}, 0, 1), `"proto"`, `"client_ip":"203.0.113.7","proto"`)
	for want, report := range map[string]*replay.Report{
		"after first, which refuses": run(t, "route {\nratelimit_engine 1 1h {\nname first\n}\nratelimit_engine 1 1h {\nname second\n}\n}", every(line{}, 0, 1)),
		"trusts no proxy":            run(t, "ratelimit_engine 1 1h", proxied),
		"log_append waited":          run(t, "ratelimit_engine {\nalgorithm concurrency\nwait 1s\n}", every(line{}, 0)),
	} {
		notes := fmt.Sprint(report.Notes, report.Rules[len(report.Rules)-1].Notes)
		testenv.Equal(t, notes, strings.Contains(notes, want), true)
	}
}

func TestRequestsFindTheirSite(t *testing.T) {
	const sites = "a.example.com, *.b.example.com {\nratelimit_engine 1 1m {\nname a\n}\n}\nhttp://a.example.com:8080 {\nratelimit_engine 2 1m {\nname port\n}\n}"
	report, err := try(t, sites, every(line{host: "A.example.com"}, 0)+every(line{host: "x.b.example.com"}, 1)+
		every(line{host: "a.example.com:8080"}, 2, 3, 4)+every(line{host: "a.example.com", status: 308}, 5)+every(line{host: "\u202eother"}, 6), "")
	testenv.Check(t, err)
	testenv.Equal(t, "verdicts", verdicts(report), "1 allowed 1 rejected 0 unknown; 2 allowed 1 rejected 0 unknown")
	testenv.Equal(t, "notes", fmt.Sprint(report.Notes), `[The config has no site for 1 request. The first is for the host "\u202eother".]`)

	const hostless = `192.0.2.1 - - [02/Jan/2027:07:42:02 +0000] "GET / HTTP/1.1" 200 5`
	_, err = try(t, sites, hostless, "")
	testenv.Equal(t, "it asks for a host", strings.Contains(fmt.Sprint(err), "--host"), true)
	report, err = try(t, sites, hostless, "a.example.com")
	testenv.Check(t, err)
	testenv.Equal(t, "with one", report.Rules[0].Allowed, 1)
}

// traffic has many light clients and a few heavy ones, in bursts.
func traffic() string {
	var log strings.Builder
	random := rand.New(rand.NewPCG(1, 2))
	zipf := rand.NewZipf(random, 1.05, 8, 1999)
	for range 2500 {
		client := zipf.Uint64()
		l := line{start: 900 * random.Float64(), client: fmt.Sprintf("10.0.%d.%d", client/256, client%256)}
		for range 1 + random.IntN(3) {
			l.start, l.duration, l.status, l.uri = l.start+random.Float64(), 3*random.Float64(), []int{200, 401}[random.IntN(2)], []string{"/", "/dear"}[random.IntN(9)/8]
			log.WriteString(l.String())
		}
	}
	return log.String()
}

func TestEachSuggestedLimitIsTheLowestThatSparesItsShare(t *testing.T) {
	log := traffic()
	for _, options := range []string{
		"algorithm fixed_window\ncost /dear 3", "algorithm sliding_window\nban 1m", "algorithm sliding_counter", "algorithm gcra", "algorithm token_bucket\nburst 9\nwindow 10m",
		"algorithm concurrency", "response_cost 1 401\nban 10m", "window day\ntimezone Asia/Tokyo\ncost 0\nresponse_cost 2",
	} {
		under := func(limit int64) replay.RuleReport {
			return run(t, fmt.Sprintf("ratelimit_engine {\nlimit %d\n%s\n}", limit, options), log).Rules[0]
		}
		spared := func(limit int64) float64 {
			r := under(limit)
			return 100 * float64(r.Clients-r.ClientsHit) / float64(r.Clients)
		}
		for _, s := range under(3).Suggested {
			what := fmt.Sprintf("%q: %d for %v%%", options, *s.Limit, s.Spares)
			testenv.Equal(t, what, spared(*s.Limit) >= s.Spares, true)
			testenv.Equal(t, what+" is the lowest", spared(*s.Limit-1) < s.Spares, true)
		}
	}
}

func TestTheReport(t *testing.T) {
	const markup = "/<script>alert(1)</script>"
	log := every(line{uri: markup + "?token=secret", headers: `"User-Agent":["<img src=x>\u001b"]`}, 0, 1, 1.0001, 30, 70) + every(line{client: "192.0.2.2", status: 429}, 5)
	report := run(t, "ratelimit_engine 2 1m {\nname api\nkey header User-Agent\nlog_key\nban 1s\n}", log)
	var text, page strings.Builder
	testenv.Check(t, cmp.Or(report.WriteText(&text), report.WriteHTML(&page)))
	testenv.Equal(t, "the text", text.String(), `6 requests from 2027-01-02 00:00:00 to 2027-01-02 00:01:10 UTC. The config refuses 2 (33.33%).
1 got a 429 then, and the config refuses 0 of those.

api: fixed_window, limit 2, window 1m, on example.com
  Requests           6
  Refusals           2 (33.33%)
  Clients hit        1 of 2 (50.00%)
  Bans               2
  Peak use           median 1, 99th 4, 99.9th 4, highest 4
  Limit that spares  4 for 99%, 4 for 99.9%, 4 for 100% of clients
  Note: Its key was missing in 1 request, so on_missing_key ip applied. That is wrong if a log filter has removed the key.
  Note: It refuses 1 request as a close call: so near another request of that client, or the end of its wait, that the log's clock cannot tell their order.

  MOST REFUSED       REFUSALS  REQUESTS  FIRST                LAST                 MOST OFTEN AT
  "<img src=x>\x1b"  2         5         2027-01-02 00:00:01  2027-01-02 00:00:30  POST example.com/<script>alert(1)</script>
`)
	for _, part := range []string{"<script", "<img", "secret", "src=\"", "href="} {
		testenv.Equal(t, "the page has "+part, strings.Contains(page.String(), part), false)
	}
	testenv.Equal(t, "charts", strings.Count(page.String(), "<svg"), 3)
}
