package admin

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"testing"

	"github.com/caddyserver/caddy/v2"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

// A body is either turned down as the client's mistake, or means what it would
// if the command line had sent it, a Windows editor had saved it, and nothing followed it.
func FuzzAdminBody(f *testing.F) {
	for _, seed := range []string{`{"rule": "api", "key": "k"}`, `{"rule": "api", "key": ["a", "b"], "limit": 5}`, `{"key": null}`, `{"key": "k", "limit": "unlimited", "duration": "1d"}`, "\xff\xfe{\x00}\x00"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		query, err := readQuery(bytes.NewReader(body))
		if err != nil {
			refusal, _ := errors.AsType[caddy.APIError](withStatus(err, "{}"))
			testenv.Equal(t, "it is the client's mistake", refusal.HTTPStatus/100, http.StatusBadRequest/100)
			return
		}
		sent, err := json.Marshal(query)
		testenv.Check(t, err)
		if len(sent) > MaxBody/2 {
			return
		}
		again, err := readQuery(bytes.NewReader(fmt.Appendf(nil, "\ufeff%s\r\n", sent)))
		testenv.Check(t, err)
		testenv.Equal(t, "the query is the same", reflect.DeepEqual(again, query), true)
		_, err = readQuery(bytes.NewReader(append(sent, body...)))
		testenv.Equal(t, "two bodies are turned down", err != nil, true)
	})
}
