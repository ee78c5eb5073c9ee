package body

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

const (
	asJSON      = "application/json"
	asForm      = "application/x-www-form-urlencoded"
	asMultipart = "multipart/form-data; boundary=B"
)

// parts makes a multipart body of texts such as `name="user"\n\nvalue`.
func parts(texts ...string) (body string) {
	for _, text := range texts {
		body += "--B\nContent-Disposition: form-data; " + text + "\n"
	}
	return strings.ReplaceAll(body+"--B--\n", "\n", "\r\n")
}

func statusOf(err error) int {
	failure, _ := errors.AsType[caddyhttp.HandlerError](err)
	return failure.StatusCode
}

// field returns a field's text, or the status of its error. It checks that the body goes on unchanged.
func field(t *testing.T, r *http.Request, sent, path string) string {
	b, err := Read(r, "client", DefaultMax)
	var text string
	if err == nil {
		text, err = b.Field(path, r)
	}
	passed, _ := io.ReadAll(r.Body)
	testenv.Equal(t, "the body is passed on", string(passed) == sent, true)
	testenv.Equal(t, "free memory", memory.free, Total)
	if err != nil {
		return fmt.Sprint(statusOf(err))
	}
	return text
}

func TestFields(t *testing.T) {
	for _, test := range []struct{ kind, body, path, want string }{
		{asJSON, `{"x":{"user":"no"},"user":"ann"}`, "user", "ann"},
		{asJSON, "\uFEFF\r\n" + `{"\u0075ser":"\u0061nn"}`, "user", "ann"},
		{asJSON, `{"a":{"b":[1,{"c":true}]}}`, "a.b.1.c", "true"},
		{asJSON, `{"user":1.0e2}`, "user", "100"},
		{asJSON, `{"user":12345678901234567891}`, "user", "12345678901234567891"},
		{asJSON, `{"user":null,"next":"/?a&user=b"}`, "user", ""},
		{asJSON, `[{"user":"ann"},{"user":"ann"}]`, "user", "ann"},
		{asJSON, `{"other":1,"other":2,"user":"ann"}`, "user", "ann"},
		{asJSON, ``, "user", ""},
		{"text/plain", `{"user":"ann"}`, "user", "ann"},
		{"", `user=ann`, "user", "ann"},
		{asForm, `{"user":"ann","note":"100%"}`, "user", "ann"},
		{asForm, `password=a;b%&%75ser=a+n%6E&user=a%20nn`, "user", "a nn"},
		{asForm, `user%5Bemail%5D=ann&user[name]=Ann`, "user.email", "ann"},
		{asMultipart, parts("name=\"file\"; filename=\"user\"\n\nuser=no", "name=\"user\"\n\nann"), "user", "ann"},
		{asMultipart, parts("name=\"file\"; filename=\"hostname=a.log\"\n\n1", "name=\"user\"\n\nann"), "user", "ann"},
		{"image/png", "\x89PNG\x00", "user", ""},

		{asJSON, `{"user":"new","user":"ann"}`, "user", "400"},
		{asJSON, `{"user":"new","USER":"ann"}`, "user", "400"},
		{asJSON, `{"uſer":"ann"}`, "user", "400"},
		{asJSON, `{"user":{"email":"new"},"user":{}}`, "user.email", "400"},
		{asJSON, `{"user":"new"}{"user":"ann"}`, "user", "400"},
		{asJSON, `[{"user":"new"},{"user":"ann"}]`, "user", "400"},
		{asJSON, `{"user":["ann"]}`, "user", "400"},
		{asJSON, `{"user":"ann\u0000x"}`, "user", "400"},
		{asJSON, "{\"user\":\"ann\xff\"}", "user", "400"},
		{asJSON, `{"x":NaN,"user":"ann"}`, "user", "400"},
		{asJSON, `user=ann`, "user", "400"},
		{asJSON, `{"user":"` + strings.Repeat("a", maxValue+1) + `"}`, "user", "400"},
		{asJSON, `{"x":` + strings.Repeat("[", 100_000), "user", "400"},
		{"text/plain", "\xff\xfe{\x00\"\x00", "user", "400"},
		{"text/plain", "\x00{\x00\"", "user", "400"},
		{asJSON + "; charset=utf-7", `{"+AHU-ser":"ann"}`, "user", "415"},
		{asJSON + ";;;=", `{"user":"ann"}`, "user", "400"},
		{asForm, `{"user":"new","x":"&user=ann&"}`, "user", "400"},
		{asForm, `user=new&user=ann`, "user", "400"},
		{asForm, `User=ann`, "user", "400"},
		{asForm, `user[]=ann`, "user", "400"},
		{asForm, `[user]=ann`, "user", "400"},
		{asForm, `+user%00x=ann`, "user", "400"},
		{asForm, `user.name=ann`, "user_name", "400"},
		{asForm, `user=new&%u0075ser=ann`, "user", "400"},
		{asForm, `user=new&user%00%=ann`, "user", "400"},
		{asForm, `user=new&user[%]=ann`, "user", "400"},
		{asForm, `x=1;user=ann`, "user", "400"},
		{asForm, `user=ann%`, "user", "400"},
		{asForm, strings.Repeat("u=1&", maxNames+1), "user", "400"},
		{asMultipart, parts("name=user\n\nnew", "name=user\n\nann"), "user", "400"},
		{asMultipart, parts("name=user\nContent-Transfer-Encoding: base64\n\nYW5u"), "user", "400"},
		{asMultipart, parts("name=user; filename=a\n\nann"), "user", "400"},
		{asMultipart, parts("name=user; name*=utf-8''x\n\nann"), "user", "400"},
		{asMultipart, parts("name=x\nContent-Disposition: form-data; name=user\n\nann"), "user", "400"},
		{asMultipart, parts("name=user\n\nnew") + parts("name=user\n\nann"), "user", "400"},
		{asMultipart, `{"user":"ann"}` + "\r\n" + parts("name=user\n\nnew"), "user", "400"},
		{asMultipart, `user=ann`, "user", "400"},
		{asMultipart + "; xboundary=C", parts("name=user\n\nann"), "user", "400"},
	} {
		r := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(test.body))
		r.Header.Set("Content-Type", test.kind)
		testenv.Equal(t, fmt.Sprintf("%s %.80q", test.kind, test.body), field(t, r, test.body, test.path), test.want)
	}
}

func TestTheQueryCannotContradictTheBody(t *testing.T) {
	for _, test := range []struct{ method, query, body, want string }{
		{"POST", "user=ann", "user=ann", "ann"},
		{"POST", "user=ann", "", "ann"},
		{"POST", "user=", "user=ann", "ann"},
		{"GET", "user=ann", "", ""},
		{"POST", "user=ann", "user=new", "400"},
		{"POST", "user=ann", "password=guess", "400"},
	} {
		r := httptest.NewRequest(test.method, "/?"+test.query, strings.NewReader(test.body))
		testenv.Equal(t, fmt.Sprint(test), field(t, r, test.body, "user"), test.want)
	}
}

func TestHeadersThatChangeTheReading(t *testing.T) {
	for want, header := range map[string]http.Header{
		"415": {"Content-Encoding": {"gzip"}}, "400": {"Content-Type": {asJSON, asForm}}, "ann": {"Content-Encoding": {"Identity"}},
	} {
		r := httptest.NewRequest(http.MethodPost, "/", strings.NewReader("user=ann"))
		r.Header = header
		testenv.Equal(t, fmt.Sprint(header), field(t, r, "user=ann", "user"), want)
	}
}

func TestTheBoundIsExactAndTheBodySurvivesIt(t *testing.T) {
	for _, size := range []int{0, 99_999, 100_000, 100_001, 500_000} {
		for _, declared := range []int64{int64(size), -1} {
			sent := strings.Repeat("0123456789", size)[:size]
			r := httptest.NewRequest(http.MethodPost, "/", iotest.HalfReader(strings.NewReader(sent)))
			r.ContentLength = declared
			_, err := Read(r, "client", 100_000)
			testenv.Equal(t, fmt.Sprint("413 at ", size), statusOf(err) == http.StatusRequestEntityTooLarge, size > 100_000)
			testenv.Check(t, iotest.TestReader(struct{ io.Reader }{r.Body}, []byte(sent)))
			testenv.Equal(t, "free memory", memory.free, Total)
		}
	}
}

func TestOneClientCannotTakeAllMemory(t *testing.T) {
	b := budget{free: 1000, held: map[string]int64{}}
	for b.take("greedy", 10) {
		testenv.Equal(t, "it holds half at most", b.held["greedy"] <= 500, true)
	}
	testenv.Equal(t, "another client has room", b.take("other", 250), true)
	b.giveBack("greedy", 500)
	b.giveBack("other", 250)
	testenv.Equal(t, "what is left", fmt.Sprint(b.free, b.held), "1000 map[]")

	// A declared length takes nothing until it arrives.
	r := httptest.NewRequest(http.MethodPost, "/", iotest.ErrReader(io.ErrUnexpectedEOF))
	r.ContentLength = DefaultMax
	stalled, err := Read(r, "client", DefaultMax)
	testenv.Equal(t, "the status", statusOf(err), http.StatusBadRequest)
	testenv.Equal(t, "what it holds", Total-memory.free, firstBuffer)
	stalled.Release()
}

// FuzzFields holds a field that we accept to what Go's own parsers read.
func FuzzFields(f *testing.F) {
	kinds := []string{asJSON, asForm, asMultipart}
	for kind, body := range []string{`{"a":[1],"user":"ann"}`, "a=1&user=ann", parts("name=a\n\n1", "name=user\n\nann")} {
		f.Add(body, uint8(kind))
	}
	f.Fuzz(func(t *testing.T, sent string, kind uint8) {
		request := func() *http.Request {
			r := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(sent))
			r.Header.Set("Content-Type", kinds[int(kind)%len(kinds)])
			return r
		}
		ours := field(t, request(), sent, "user")
		var decoded struct{ User string }
		_ = json.NewDecoder(strings.NewReader(sent)).Decode(&decoded) // what it has read counts
		for _, theirs := range []string{decoded.User, request().PostFormValue("user")} {
			if theirs != "" && ours != "400" && ours != "415" {
				testenv.Equal(t, "the field", ours, theirs)
			}
		}
	})
}
