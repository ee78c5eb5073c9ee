package accesslog

import (
	"bytes"
	"cmp"
	"errors"
	"net/netip"
	"strings"
	"time"
	"unsafe"

	"github.com/go-faster/jx"
)

// Options say what the config tells of its own log, and what is needed of a line.
type Options struct {
	Headers map[string]bool // to keep, by their canonical names; nil for all

	TimeLayouts  []string       // beside Caddy's own
	TimeField    string         // beside ts
	Zone         *time.Location // of a time that has none; nil for UTC
	DurationUnit time.Duration  // of a duration that is a whole number; 0 if it is not known
	WaitedField  string         // that log_append gives {http.ratelimit.waited}
}

// parser reads lines. An entry's texts are valid until the next line.
type parser struct {
	*Options
	entry   Entry
	decoder jx.Decoder

	// Lines in a row often have the same time.
	lastText       string
	lastTime       time.Time
	lastResolution time.Duration
}

// Why a line is skipped.
var (
	errUnknownLine = errors.New("it is neither Caddy's JSON nor in the common or combined format")
	errTornJSON    = errors.New("its JSON is cut short or damaged")
	errNoRequest   = errors.New("it is not a line of an access log")
	errNoTime      = errors.New("its time is missing or not understood, as under format console")
	errBadRequest  = errors.New("its request has no method and path")
	errNoAddress   = errors.New("its client is not an IP address")
	errTooLong     = errors.New("it is over 1 MiB")
)

// The times that the limiter can run at.
var earliest, latest = time.Date(1971, 1, 1, 0, 0, 0, 0, time.UTC), time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC)

const longestDuration = 366 * 24 * time.Hour

func view(text []byte) string { return unsafe.String(unsafe.SliceData(text), len(text)) }

func (p *parser) parse(line []byte) (err error) {
	p.entry = Entry{Headers: p.entry.Headers[:0], ResponseHeaders: p.entry.ResponseHeaders[:0]}
	if line[0] == '{' {
		err = p.parseJSON(line)
	} else if err = p.parseCommon(view(line)); errors.Is(err, errUnknownLine) {
		if start := bytes.Index(line, []byte(`{"`)); start > 0 { // after the prefix of syslog or Docker Compose
			err = p.parseJSON(line[start:])
		}
	}
	if e := &p.entry; err == nil && (e.Method == "" || e.URI == "") {
		return errBadRequest
	}
	return err
}

// setTimes takes the end of a request, as far as the log's clock tells it.
func (e *Entry) setTimes(end time.Time, resolution, duration, waited time.Duration) error {
	if end.Before(earliest) || end.After(latest) || duration < 0 || duration > longestDuration {
		return errNoTime
	}
	// A coarse clock has cut the end short. Requests that it cannot tell apart keep the log's order, and do not overlap.
	duration = duration.Round(resolution)
	e.Start, e.Resolution, e.Duration = end.Add(resolution/2-duration).UnixMicro(), resolution, max(0, duration-max(waited, 0))
	return nil
}

// layouts are those of Caddy's time formats. Each also takes fractions of a second.
var layouts = []string{"02/Jan/2006:15:04:05 -0700", time.RFC3339, "2006-01-02T15:04:05Z0700", "2006/01/02 15:04:05"}

// parseTime returns the zero time for a text that is none.
func (p *parser) parseTime(text string) (_ time.Time, resolution time.Duration) {
	if text == p.lastText {
		return p.lastTime, p.lastResolution
	}
	p.lastText, p.lastTime, p.lastResolution = strings.Clone(text), time.Time{}, time.Second
	for _, list := range [...][]string{p.TimeLayouts, layouts} {
		for i := 0; i < len(list) && p.lastTime.IsZero(); i++ {
			p.lastTime, _ = time.ParseInLocation(list[i], p.lastText, cmp.Or(p.Zone, time.UTC)) // the next layout may fit
		}
	}
	if fraction := p.lastTime.Nanosecond(); fraction%1e6 != 0 {
		p.lastResolution = time.Microsecond
	} else if fraction != 0 || strings.Contains(text, ".000") {
		p.lastResolution = time.Millisecond
	}
	return p.lastTime, p.lastResolution
}

func isAddress(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil
}
