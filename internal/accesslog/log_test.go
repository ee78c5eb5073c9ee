package accesslog

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/text/encoding/unicode"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

const (
	caddyLine = `{"level":"info","ts":1798875722.75,"logger":"http.log.access.log0","msg":"handled request","request":{"remote_ip":"192.0.2.1","remote_port":"1",` +
		`"client_ip":"203.0.113.7","proto":"HTTP/2.0","method":"GET","host":"example.com","uri":"/a?b=\u0026","headers":{"Cookie":["REDACTED"],"x-key":["1","2"]},` +
		`"tls":{"resumed":false}},"bytes_read":0,"user_id":"ann","duration":2.5,"size":10,"status":404,"resp_headers":{"Cost":["7"]}}`
	commonLine   = `203.0.113.7 - ann lee [02/Jan/2027:08:42:02 +0100] "POST /a b HTTP/1.1" 401 -`
	combinedLine = `example.com:443 2001:db8::7 - - [02/Jan/2027:07:42:02 +0000] "GET /\x22\xc3\xa9 HTTP/1.0" 200 5 "-" "A \"b\" \\" "198.51.100.1, 10.0.0.1"`
)

func read(t testing.TB, options Options, files ...string) (entries []*Entry, _ *Log) {
	l := &Log{Options: options}
	defer l.Close()
	for _, file := range files {
		testenv.Check(t, l.Read("log", strings.NewReader(file)))
	}
	testenv.Check(t, l.Each(func(e *Entry) { entries = append(entries, e) }))
	return entries, l
}

func TestFormats(t *testing.T) {
	for line, want := range map[string]string{
		caddyLine:    `{0 true 1798875720250000 1µs 2.5s 192.0.2.1 203.0.113.7 HTTP/2.0 GET example.com /a?b=& ann 404 10 [{Cookie REDACTED} {X-Key 1} {X-Key 2}] [{Cost 7}]}`,
		commonLine:   `{1 false 1798875722500000 1s 0s 203.0.113.7  HTTP/1.1 POST  /a b ann lee 401 0 [] []}`,
		combinedLine: `{2 false 1798875722500000 1s 0s 2001:db8::7  HTTP/1.0 GET example.com:443 /"é  200 5 [{User-Agent A "b" \} {X-Forwarded-For 198.51.100.1, 10.0.0.1}] []}`,
	} {
		entries, l := read(t, Options{}, line)
		testenv.Equal(t, "the reason", l.FirstSkipped, "")
		testenv.Equal(t, line, fmt.Sprint(*entries[0]), want)
	}
}

func TestEveryTimeAndDurationFormatOfCaddys(t *testing.T) {
	const exact = 1798875720250000
	for text, want := range map[string]int64{
		`1798875722750.0`: exact, `"1798875722.75"`: exact, `1798875722750000000`: exact, `"2027-01-02T07:42:02.750Z"`: exact + 500, `"2027-01-02T08:42:02.750+0100"`: exact + 500,
		`"2027-01-02T08:42:02.750000001+01:00"`: exact, `"2027/01/02 07:42:02.750"`: exact + 500, `"2027/01/02 07:42:02.750000001"`: exact,
		`"2027-01-02T07:42:02Z"`: exact - 750_000, `"2027/01/02 07:42:02"`: exact - 750_000, `"02/Jan/2027:07:42:02 +0000"`: exact - 750_000, `"02.01.2027 07:42:02"`: exact - 750_000,
	} {
		entries, _ := read(t, Options{TimeLayouts: []string{"02.01.2006 15:04:05"}}, strings.Replace(caddyLine, "1798875722.75", text, 1))
		testenv.Equal(t, text, entries[0].Start, want)
	}
	entries, _ := read(t, Options{TimeField: "time", Zone: time.FixedZone("", 9*3600)}, strings.Replace(caddyLine, `"ts":1798875722.75`, `"time":"2027/01/02 16:42:02.750"`, 1))
	testenv.Equal(t, "time_key and time_local", entries[0].Start, exact+500)
	for text, unit := range map[string]time.Duration{`"2.5s"`: 0, `2500000000`: 0, `2500`: time.Millisecond} {
		entries, _ := read(t, Options{DurationUnit: unit}, strings.Replace(caddyLine, "2.5", text, 1))
		testenv.Equal(t, text, entries[0].Start, exact)
	}
}

func TestFilesAsTheyAreFound(t *testing.T) {
	text := caddyLine + "\n" + commonLine + "\n"
	var gzipped bytes.Buffer
	for range 2 { // as cat joins them
		writer := gzip.NewWriter(&gzipped)
		_, _ = writer.Write([]byte(caddyLine + "\n"))
		_ = writer.Close()
	}
	compressor, _ := zstd.NewWriter(nil)
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	for name, test := range map[string]struct{ file, skipped string }{
		"gzip":                    {gzipped.String(), ""},
		"gzip that is cut short":  {gzipped.String()[:gzipped.Len()-4], "1 log, after line 2: the compressed file is cut short"},
		"zstd":                    {string(compressor.EncodeAll([]byte(text), nil)), ""},
		"UTF-16":                  {utf16, ""},
		"BOMs, CRLF, empty lines": {"\uFEFF" + caddyLine + "\r\n\r\n\uFEFF" + commonLine, ""},
		"CR":                      {commonLine + "\r" + commonLine + "\r", ""},
		"syslog's prefix":         {"Jan 02 07:42:02 web caddy[1]: " + text, ""},
		"a torn line":             {text + caddyLine[:200], "1 log, line 3: " + errTornJSON.Error()},
		"a torn combined line":    {text + combinedLine[:len(combinedLine)-9], "1 log, line 3: " + errUnknownLine.Error()},
		"other lines":             {strings.Replace(caddyLine, "access", "error", 1) + "\n{}\nhello\n" + text, "3 log, line 1: " + errNoRequest.Error()},
		"a long line":             {caddyLine + "\n" + strings.Repeat("x", 3*chunkSize) + "\n" + commonLine, "1 log, line 2: " + errTooLong.Error()},
		"a request that is none":  {text + `192.0.2.1 - - [02/Jan/2027:07:42:02 +0000] "\x16\x03" 400 0`, "1 log, line 3: " + errBadRequest.Error()},
	} {
		entries, l := read(t, Options{}, test.file)
		testenv.Equal(t, name, len(entries), 2)
		testenv.Equal(t, name, strings.TrimPrefix(fmt.Sprint(l.Skipped, " ", l.FirstSkipped), "0 "), test.skipped)
	}
}

func TestFilesAreMergedByStart(t *testing.T) {
	defer func(size int) { runSize = size }(runSize)
	runSize = 1
	random, files := rand.New(rand.NewPCG(1, 2)), make([]strings.Builder, 3)
	for i := range 30_000 {
		fmt.Fprintf(&files[i/10_000], `{"ts":%d,"duration":%d,"status":200,"size":%d,"request":{"remote_ip":"::1","method":"GET","uri":"/%s"}}`+"\n",
			1798875722+i%10_000, random.IntN(1999), i, strings.Repeat("x", 200))
	}
	entries, l := read(t, Options{}, files[0].String(), files[1].String(), files[2].String())
	testenv.Equal(t, "entries and runs", len(entries) == 30_000 && len(l.runEnds) > 6, true)
	for i, e := range entries[1:] {
		testenv.Equal(t, "it is in order", entries[i].Start < e.Start || entries[i].Start == e.Start && entries[i].Size < e.Size, true)
	}
}

func FuzzLine(f *testing.F) {
	for _, line := range []string{caddyLine, commonLine, combinedLine} {
		f.Add([]byte(line))
	}
	f.Fuzz(func(t *testing.T, line []byte) {
		p := parser{Options: new(Options)}
		if len(line) == 0 || p.parse(line) != nil {
			return
		}
		var again Entry
		again.decode(p.entry.Start, p.entry.appendTo(nil))
		testenv.Equal(t, "the entry from the temporary file", fmt.Sprint(again), fmt.Sprint(p.entry))
		testenv.Equal(t, "its time and status are usable", again.Start > 0 && again.Duration >= 0 && (again.Status == 0 || again.Status < 1000), true)
	})
}
