package request_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func echo(w http.ResponseWriter, r *http.Request) error {
	body, err := io.ReadAll(r.Body)
	if err == nil {
		_, err = w.Write(body)
	}
	return err
}

// post sends a body once for each of the statuses that it must get, and returns how often it was read.
func (s *site) post(statuses, path, body string) (reads int) {
	s.t.Helper()
	for _, want := range strings.Fields(statuses) {
		reader := strings.NewReader(body)
		w := s.send(s.t.Context(), answer(http.StatusOK), "POST "+path, reader)
		testenv.Equal(s.t, fmt.Sprintf("%s %.60s", path, body), fmt.Sprint(w.Code), want)
		if reader.Len() < len(body) {
			reads++
		}
	}
	return reads
}

func TestBodyFieldsInKeysCostsMatchersAndMaps(t *testing.T) {
	s := newSite(t, `
		map {body.model} {quota} {
			large 1
		}
		ratelimit_engine /key 2 1m {
			key {body.user}
		}
		ratelimit_engine /cost 10 1m {
			cost {body.n}
		}
		ratelimit_engine /final 10 1m {
			response_cost {body.n}
		}
		ratelimit_engine /match 1 1m {
			match expression {body.model} == "large"
		}
		ratelimit_engine /map {
			key {body.model}
			limit {quota} 3
		}`)
	s.post("200", "/key", `{"user":"ann"}`)
	s.post("200 429", "/key", "user=+ann")
	s.post("200", "/key", "user=bob")
	s.post("200 200 429", "/cost", `{"n":4}`)
	s.post("200 200 429", "/final", `{"n":5}`)
	s.post("200 429", "/match", `{"model":"large"}`)
	s.post("200 200", "/match", `{"model":"small"}`)
	s.post("400", "/match", `{"model":"small","Model":"large"}`)
	s.post("200 429", "/map", `{"model":"large"}`)
	s.post("200 200 200 429", "/map", `{"model":"{env.HOME}"}`)
	const sent = "\uFEFF{ \"user\" : \"eve\" }\r\n"
	testenv.Equal(t, "the upstream's body", s.send(t.Context(), echo, "POST /key", strings.NewReader(sent)).Body.String(), sent)
}

func TestOnlyARequestThatMeetsTheRuleIsRead(t *testing.T) {
	for range 8 { // Caddy loads matchers in any order
		s := newSite(t, `
			header >Model {body.model}
			ratelimit_engine 9 1m {
				match {
					expression {body.user} != ""
					path /login
					method POST
				}
			}`)
		testenv.Equal(t, "reads", s.post("200", "/upload", "user=ann"), 0)
		testenv.Equal(t, "a later handler's field", s.send(t.Context(), echo, "POST /login", strings.NewReader("user=ann&model=m")).Header().Get("Model"), "m")
	}
}

func TestARefusedClientIsNotReadAgain(t *testing.T) {
	onEachBackend(t, func(t *testing.T, global string) {
		const rules = "ratelimit_engine %s {\nrule %s {\nlimit 1\n%s\n}\nrule account {\nkey {body.user}\n}\n}\n"
		s := loadSite(t, global, fmt.Sprintf(rules, "/small", "a", "")+fmt.Sprintf(rules, "/large", "b", "")+
			fmt.Sprintf(rules, "/ban", "c", "ban 1h")+fmt.Sprintf(rules, "/tokens", "d", "ban 1h\ncost tokens"))
		large := "user=ann&x=" + strings.Repeat("x", 100_000)
		testenv.Equal(t, "small reads", s.post("200 429 429 429", "/small", "user=ann"), 2)
		testenv.Equal(t, "large reads", s.post("200 429 429 429", "/large", large), 1)
		testenv.Equal(t, "reads until the ban", s.post("200 429 429 429", "/ban", large), 2)
		testenv.Equal(t, "reads until the ban, for an estimate", s.post("200 429 429 429", "/tokens", large), 2)
		s.Advance(time.Minute)
		s.post("200", "/small", "user=ann")
		s.post("429", "/ban", large)
	})
}

func TestBodiesPastTheBound(t *testing.T) {
	s := newSite(t, `
		ratelimit_engine /enforced {
			max_body 1KB
			key {body.user}
		}
		ratelimit_engine /dry {
			max_body 1KB
			key {body.user}
			dry_run
		}
		request_body /caddys {
			max_size 10
		}
		ratelimit_engine /caddys {
			key {body.user}
		}`)
	large := strings.Repeat("x", 1001)
	s.post("200", "/enforced", large[1:])
	testenv.Equal(t, "reads", s.post("413", "/enforced", large), 0)
	for path, want := range map[string]string{"/enforced": "413 0", "/caddys": "413 0", "/dry": "200 3003"} {
		w := s.send(t.Context(), echo, "POST "+path, io.MultiReader(strings.NewReader(large+large+large)))
		testenv.Equal(t, path+" with no length", fmt.Sprint(w.Code, w.Body.Len()), want)
	}
}
