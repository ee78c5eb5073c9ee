package request_test

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/manual"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func (s *site) byHand(duration time.Duration, e manual.Entry) {
	_, err := rules.Running().Manual.Set(duration, e)
	testenv.Check(s.t, err)
}

func keyOf(rule, value string) manual.Target {
	group := rules.Running().Groups[rule]
	return manual.Target{ID: group.Backend.IDOf(group.Rules[0].Keys[0].KeyOf([]string{value}).String())}
}

func networkOf(text string) manual.Target { return manual.Target{Network: netip.MustParsePrefix(text)} }

func TestEachBanIsLoggedOnceHoweverItStarts(t *testing.T) {
	onEachBackend(t, func(t *testing.T, global string) {
		s := loadSite(t, global, `
			ratelimit_engine /refusals 1 1s {
				name refusals
				ban 1m 1h
				ban_after 3
			}
			ratelimit_engine /settling 1 1s {
				name settling
				key bearer
				response_cost 1
				ban 1m
			}
			ratelimit_engine /dry 1 1s {
				ban 1m
				dry_run
			}`)
		for _, length := range []int{60, 3600} {
			testenv.Equal(t, "the wait before the third refusal", number(s.expect("200 429 429", "/refusals"), "Retry-After"), 1)
			testenv.Equal(t, "the wait after it", number(s.expect("429 429 429", "/refusals"), "Retry-After"), length)
			s.Advance(time.Duration(length) * time.Second)
		}
		s.expect("200", "/settling", "Authorization: Bearer sk-0123456789abcdef")
		s.expect("200 200 200", "/dry")
		lines := s.logged("ban started")
		testenv.Equal(t, "lines", len(lines), 3)
		for i, want := range []string{
			`"rule":"refusals","client_ip":"192.0.2.1","duration":60,"number":1,"by_hand":false`, `"duration":3600,"number":2`, `"client":"sk***ef"`,
		} {
			testenv.Equal(t, lines[i], strings.Contains(lines[i], want), true)
		}
	})
}

func TestBansByHand(t *testing.T) {
	s := newSite(t, `
		ratelimit_engine /api* {
			name api
			usage /api/usage
			key header Key
			on_missing_key skip
			limit {header.Plan} 100
		}
		ratelimit_engine /login {
			name login
			key {body.user}
		}
		ratelimit_engine /dry {
			dry_run
		}
		ratelimit_engine /exempt {
			exempt 192.0.2.1
		}
		ratelimit_engine {
			match path /never
		}`)
	s.byHand(time.Hour, manual.Entry{Target: keyOf("api", "k")})
	testenv.Equal(t, "the wait", number(s.expect("429", "/api", "Key: k", "Plan: unlimited"), "Retry-After"), 3600)
	testenv.Equal(t, "the usage", strings.Contains(s.expect("200", "/api/usage", "Key: k").Body.String(), `"used":0,"remaining":0,"reset_after":3600,"banned_for":3600`), true)
	s.expect("200", "/api", "Key: other")

	s.byHand(time.Minute, manual.Entry{Target: networkOf("192.0.2.0/24"), Rule: "login"})
	testenv.Equal(t, "reads", s.post("429", "/login", "user=ann"), 0)
	s.expect("200", "/api", "Key: other")

	s.byHand(time.Minute, manual.Entry{Target: networkOf("192.0.0.0/16")})
	for path, status := range map[string]string{"/api": "429", "/dry": "200", "/exempt": "200", "/": "200"} {
		s.expect(status, path)
	}
	s.Advance(time.Minute)
	s.post("200", "/login", "user=ann")

	s.byHand(time.Minute, manual.Entry{Target: networkOf("2001:db8::/32")})
	s.expect("429", "/api", "Key: 2001:db8::7")
}

func TestOverridesWinOverPlans(t *testing.T) {
	s := newSite(t, "ratelimit_engine {\nname api\nkey header Key\nwindow 1d\nlimit {header.Plan} 1\n}")
	for i, test := range []struct {
		limit          int64
		plan, statuses string
	}{{3, "1", "200 200 200 429"}, {1, "unlimited", "200 429"}, {0, "5", "429"}, {manual.Unlimited, "0", "200 200 200"}} {
		s.byHand(time.Hour, manual.Entry{Target: keyOf("api", fmt.Sprint(i)), Rule: "api", Override: true, Limit: test.limit})
		s.expect(test.statuses, "/", fmt.Sprint("Key: ", i), "Plan: "+test.plan)
	}
	s.expect("200 429", "/", "Key: other")
	s.Advance(time.Hour)
	testenv.Equal(t, "what is left of the plan afterwards", number(s.serve(t.Context(), answer(http.StatusOK), "/", "Key: 0", "Plan: 10"), "X-RateLimit-Remaining"), 6)
}
