package request_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/storetest"
)

const day = 24 * time.Hour

func TestCalendarFollowsTheCustomer(t *testing.T) {
	s := newSite(t, `ratelimit_engine 1 month {
		key header Key
		timezone {header.Zone} america/new_york
		reset_day {header.Day} 1
		headers standard draft-11
	}`)
	s.Set(9 * day) // January 10
	for headers, end := range map[string]time.Duration{
		"Key: fallback":                        31*day + 5*time.Hour,
		"Key: tokyo|Zone: Asia/Tokyo|Day: 15":  14*day - 9*time.Hour,
		"Key: typed|Zone: ASIA/tokyo|Day: 05":  35*day - 9*time.Hour,
		"Key: file|Zone: ../../etc/localtime":  31*day + 5*time.Hour,
		"Key: nonsense|Zone: Local|Day: never": 31*day + 5*time.Hour,
	} {
		w := s.expect("200 429", "/", strings.Split(headers, "|")...)
		testenv.Equal(t, headers, time.Duration(number(w, "Retry-After"))*time.Second, end-9*day)
		testenv.Equal(t, "the policy", strings.HasSuffix(w.Header().Get("Ratelimit-Policy"), ";q=1;w=2592000"), true)
	}
	s.Set(15 * day)
	s.expect("200", "/", "Key: tokyo", "Zone: Asia/Tokyo", "Day: 15")
	s.expect("429", "/", "Key: fallback", "Zone: Asia/Tokyo", "Day: 15")
}

func TestUnlimitedPlan(t *testing.T) {
	s := newSite(t, `header >Shown "{http.ratelimit.outcome} {http.ratelimit.used} [{http.ratelimit.remaining}]"
		ratelimit_engine {
			limit {header.Plan} 2
			window 1h
			ban 1h
			headers standard draft-11
		}`)
	s.expect("200 200 429", "/")
	w := s.expect("200 200 200", "/", "Plan: Unlimited")
	testenv.Equal(t, "the placeholders", w.Header().Get("Shown"), "allowed 5 []")
	for name := range w.Header() {
		testenv.Equal(t, name+" is sent", strings.Contains(strings.ToLower(name), "ratelimit"), false)
	}
	testenv.Equal(t, "dry runs logged", len(s.logged("dry run")), 0)
}

func TestUsage(t *testing.T) {
	s := newSite(t, `ratelimit_engine {
		usage /usage
		key header Key
		exempt 10.0.0.0/8
		rule minute {
			limit 2
		}
		rule exports {
			match path /export
			limit {header.Plan} 50
			window day
			cost 10
		}
		rule teams {
			key header Team
			on_missing_key skip
		}
		rule admins {
			match path /admin
			key header Admin
			on_missing_key reject
		}
		rule trial {
			dry_run
		}
	}`)
	s.Set(15 * time.Second)
	s.expect("200 200 429", "/export", "Key: a")
	w := s.expect("200 200 200", "/usage?fresh", "Key: a")
	testenv.Equal(t, "the usage", w.Body.String(), `{"rules":[{"name":"minute","limit":2,"used":2,"remaining":0,"reset_after":45},`+
		`{"name":"exports","limit":50,"used":20,"remaining":30,"reset_after":86385}]}`+"\n")
	testenv.Equal(t, "its headers", w.Header().Get("Content-Type")+" "+w.Header().Get("Cache-Control"), "application/json no-store")
	testenv.Equal(t, "another client's", s.expect("200", "/usage", "Key: b", "Plan: unlimited").Body.String(),
		`{"rules":[{"name":"minute","limit":2,"used":0,"remaining":2,"reset_after":0},`+
			`{"name":"exports","limit":null,"used":0,"remaining":null,"reset_after":0}]}`+"\n")
	s.expect("429", "POST /usage", "Key: a")
	s.expect("400", "/usage", "Key: a", "Key: b")
}

func TestPlaceholdersOfEachRule(t *testing.T) {
	s := newSite(t, `route {
		header >Shown "{http.ratelimit.rules.v1.day.remaining}/{http.ratelimit.rules.v1.day.limit} {http.ratelimit.rules.minute.used} {http.ratelimit.rules.minute.outcome} {http.ratelimit.rules.minute.retry_after}|{http.ratelimit.rules.absent.remaining}|{http.ratelimit.waited}"
		ratelimit_engine 100 day {
			name v1.day
		}
		ratelimit_engine 1 1m {
			name minute
		}
	}`)
	testenv.Equal(t, "admitted", s.expect("200", "/").Header().Get("Shown"), "99/100 1 allowed ||0")
	testenv.Equal(t, "refused", s.expect("429", "/").Header().Get("Shown"), "98/100 1 rejected 60||0")
}

func TestRequestWaitsForItsTurn(t *testing.T) {
	s := newSite(t, "header >Waited {http.ratelimit.waited}\nratelimit_engine 1 500ms {\nalgorithm gcra\nwait 600ms\n}")
	s.expect("200", "/")
	waited, others := make(chan string), s.Timers()
	go func() { waited <- s.serve(t.Context(), answer(200), "/").Header().Get("Waited") }()
	testenv.Eventually(t, "it waits", func() bool { return s.Timers() == others+1 })
	testenv.Equal(t, "the wait of one that would be too late", number(s.expect("429", "/"), "Retry-After"), 1)
	s.Advance(500 * time.Millisecond)
	testenv.Equal(t, "the seconds waited", <-waited, "0.5")
}

func TestResetIsTheWindowsEndHoweverLongTheResponseTakes(t *testing.T) {
	s := newSite(t, "ratelimit_engine 5 month {\nheaders reset\n}")
	w := s.serve(t.Context(), func(http.ResponseWriter, *http.Request) error {
		s.Advance(1500 * time.Millisecond)
		return nil
	}, "/")
	testenv.Equal(t, "the reset", int64(number(w, "X-Ratelimit-Reset")), storetest.Epoch.Add(31*day).Unix())
}

func TestUsageShowsABan(t *testing.T) {
	s := newSite(t, "ratelimit_engine 1 1m {\nname api\nban 1h\nusage /usage\n}")
	s.expect("200 429", "/")
	s.Advance(time.Minute)
	testenv.Equal(t, "the usage", s.expect("200", "/usage").Body.String(),
		`{"rules":[{"name":"api","limit":1,"used":0,"remaining":0,"reset_after":3540,"banned_for":3540}]}`+"\n")
}
