package accesslog

import (
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/go-faster/jx"
)

// parseJSON reads a line of Caddy's.
func (p *parser) parseJSON(line []byte) error {
	var (
		end                          time.Time
		resolution, duration, waited time.Duration
		logger                       string
		hasRequest, hasStatus        bool
	)
	e := &p.entry
	p.decoder.ResetBytes(line)
	err := p.decoder.ObjBytes(func(d *jx.Decoder, name []byte) (err error) {
		switch view(name) {
		case "ts", p.TimeField:
			end, resolution, err = p.readTime(d)
		case "logger":
			logger, err = readText(d)
		case "request":
			if hasRequest = d.Next() == jx.Object; !hasRequest {
				return d.Skip()
			}
			return d.ObjBytes(p.readRequestField)
		case "user_id":
			e.User, err = readText(d)
		case "duration":
			duration, err = p.readDuration(d)
		case "size":
			e.Size, err = readCount(d)
		case "status":
			e.Status, err = readCount(d)
			hasStatus = e.Status < 1000
		case "resp_headers":
			e.ResponseHeaders, err = p.readHeaders(d, e.ResponseHeaders)
		case p.WaitedField:
			var seconds float64
			seconds, _, err = readNumber(d)
			waited = time.Duration(min(seconds, 1e6) * float64(time.Second))
		default:
			err = d.Skip()
		}
		return err
	})
	switch {
	case err != nil || p.decoder.Next() != jx.Invalid:
		return errTornJSON
	case !hasRequest || !hasStatus || logger != "" && !strings.HasPrefix(logger, "http.log.access"):
		return errNoRequest // error logs tell of requests too
	case e.Peer == "" && e.Client == "":
		return errNoAddress
	}
	return e.setTimes(end, resolution, duration, waited)
}

func (p *parser) readRequestField(d *jx.Decoder, name []byte) (err error) {
	switch e := &p.entry; view(name) {
	case "remote_ip":
		e.Peer, err = readText(d)
	case "client_ip":
		e.Client, err = readText(d)
	case "proto":
		e.Proto, err = readText(d)
	case "method":
		e.Method, err = readText(d)
	case "host":
		e.Host, err = readText(d)
	case "uri":
		e.URI, err = readText(d)
	case "headers":
		e.Headers, err = p.readHeaders(d, e.Headers)
	case "tls":
		e.IsTLS, err = true, d.Skip()
	default:
		err = d.Skip()
	}
	return err
}

func (p *parser) readHeaders(d *jx.Decoder, fields []Field) ([]Field, error) {
	if d.Next() != jx.Object {
		return fields, d.Skip()
	}
	err := d.ObjBytes(func(d *jx.Decoder, key []byte) error {
		name, before := http.CanonicalHeaderKey(view(key)), len(fields)
		if p.Headers != nil && !p.Headers[name] {
			return d.Skip()
		}
		readValue := func(d *jx.Decoder) error {
			value, err := readText(d)
			fields = append(fields, Field{name, value})
			return err
		}
		if d.Next() != jx.Array {
			return readValue(d)
		}
		err := d.Arr(readValue)
		if len(fields) == before { // as Caddy wrote a credential before 2.8
			fields = append(fields, Field{name, Redacted})
		}
		return err
	})
	return fields, err
}

// readText returns "" for any other value than a string.
func readText(d *jx.Decoder) (string, error) {
	if d.Next() != jx.String {
		return "", d.Skip()
	}
	text, err := d.StrBytes()
	return view(text), err
}

// readNumber also takes one in quotes, and returns 0 for any other value.
func readNumber(d *jx.Decoder) (_ float64, isWhole bool, _ error) {
	raw, err := d.Raw()
	text := strings.Trim(view(raw), `" `)
	number, notOne := strconv.ParseFloat(text, 64)
	if notOne != nil || !(number >= 0) {
		return 0, false, err
	}
	return number, !strings.ContainsAny(text, ".eE"), err
}

func readCount(d *jx.Decoder) (int64, error) {
	number, _, err := readNumber(d)
	return int64(min(number, 1<<53)), err
}

func (p *parser) readTime(d *jx.Decoder) (end time.Time, resolution time.Duration, _ error) {
	raw, err := d.Raw()
	text := strings.Trim(view(raw), `"`)
	number, notOne := strconv.ParseFloat(text, 64)
	if notOne != nil {
		end, resolution = p.parseTime(strings.ReplaceAll(text, `\/`, "/"))
		return end, resolution, err
	}
	// Seconds, milliseconds and nanoseconds since 1970 are far apart.
	for _, unit := range [...]float64{1e6, 1e3, 1e-3} {
		if microseconds := number * unit; microseconds > 0 && microseconds < float64(latest.UnixMicro()) {
			return time.UnixMicro(int64(math.Round(microseconds))), time.Microsecond, err
		}
	}
	return end, 0, err
}

// leastNanoseconds is less than any request takes. Seconds are hardly ever whole, and so many never.
const leastNanoseconds = 2000

func (p *parser) readDuration(d *jx.Decoder) (time.Duration, error) {
	if d.Next() == jx.String {
		text, err := readText(d)
		duration, _ := time.ParseDuration(text) // any other text is no duration
		return duration, err
	}
	number, isWhole, err := readNumber(d)
	unit := time.Second
	switch {
	case isWhole && p.DurationUnit != 0:
		unit = p.DurationUnit
	case isWhole && number >= leastNanoseconds:
		unit = time.Nanosecond
	}
	return time.Duration(min(number*float64(unit), 2*float64(longestDuration))), err
}
