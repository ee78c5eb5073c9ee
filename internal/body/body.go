// Package body reads a request's body within bounds, finds fields in it, and
// passes it on. It refuses a field that the upstream could read in another way.
package body

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// StatusClientClosed is what Caddy logs for a client that hung up.
const StatusClientClosed = 499

// ErrFull is for a body that the memory for all bodies has no room for.
var ErrFull = failure(http.StatusServiceUnavailable, "too many large bodies are being read")

// firstBuffer is all that a client gets before it has sent anything.
const firstBuffer = 16 << 10

// Body stands in for the body of a request, and gives later handlers what was read.
type Body struct {
	source io.ReadCloser
	client string
	size   int64
	format format
	fields map[string]result

	mu     sync.Mutex // a proxy reads on a goroutine of its own
	data   []byte     // nil once it is released
	held   int64      // of the budget
	unread net.Buffers
	whole  bool // source has been read to its end
}

// Read replaces a request's body with one in memory, which must be released. It
// does so even if it fails, so that the request can still go on. Its errors
// are handler errors.
func Read(r *http.Request, client string, most int64) (*Body, error) {
	b := &Body{source: r.Body, client: client, fields: map[string]result{}}
	if r.Body = b; b.source == nil {
		b.source = http.NoBody
	}
	var err error
	if b.format, err = formatOf(r.Header); err != nil {
		return b, err
	}
	if r.ContentLength > most {
		return b, tooLarge(most)
	}
	err = b.fill(r.ContentLength, most)
	b.size, b.unread = int64(len(b.data)), net.Buffers{b.data}
	switch _, hasStatus := errors.AsType[caddyhttp.HandlerError](err); {
	case err == nil || hasStatus:
		return b, err
	case errors.Is(err, os.ErrDeadlineExceeded):
		return b, failure(http.StatusRequestTimeout, "the body took too long to arrive")
	case r.Context().Err() != nil:
		return b, failure(StatusClientClosed, "the client left")
	}
	return b, failure(http.StatusBadRequest, "the body is incomplete")
}

// fill lets the buffer grow with what has arrived, whatever length was declared.
func (b *Body) fill(declared, most int64) error {
	room := most + 1 // the last byte is for finding the end
	for {
		if len(b.data) == cap(b.data) {
			size := min(max(4*b.held, firstBuffer), room)
			if declared >= b.held {
				size = min(size, declared+1)
			}
			if !memory.take(b.client, size-b.held) {
				return ErrFull
			}
			b.data, b.held = append(make([]byte, 0, size), b.data...), size
		}
		n, err := b.source.Read(b.data[len(b.data):cap(b.data)])
		switch b.data = b.data[:len(b.data)+n]; {
		case int64(len(b.data)) > most:
			return tooLarge(most)
		case err == io.EOF:
			b.whole = true
			return nil
		case err != nil:
			return err
		}
	}
}

// CheckSize returns the error that [Read] would have, under another bound.
func (b *Body) CheckSize(most int64) error {
	if b.size > most {
		return tooLarge(most)
	}
	return nil
}

func tooLarge(most int64) error {
	return failure(http.StatusRequestEntityTooLarge, "the body is over %d bytes", most)
}

func failure(status int, format string, args ...any) error {
	return caddyhttp.HandlerError{StatusCode: status, Err: fmt.Errorf(format, args...)}
}

// Read gives the memory back with the last byte, so that a long response holds none.
func (b *Body) Read(into []byte) (int, error) {
	b.mu.Lock()
	n, _ := b.unread.Read(into) // its end need not be the body's
	drained := len(b.unread) == 0
	b.mu.Unlock()
	switch {
	case !drained:
		return n, nil
	case b.whole:
		b.Release()
		return n, io.EOF
	case n > 0:
		b.Release()
		return n, nil
	}
	return b.source.Read(into)
}

// Close closes the request's own body.
func (b *Body) Close() error { return b.source.Close() }

// Release gives the memory back to the budget. Fields that have been found stay known.
func (b *Body) Release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.held > 0 {
		memory.giveBack(b.client, b.held)
	}
	b.data, b.held = nil, 0
}

// Bytes returns the body as it came, or nil once it has been released.
func (b *Body) Bytes() []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data
}

// Span is a part of a body. Unlike a slice, it does not keep the body in memory.
type Span struct{ start, end int }

// SpanOf returns where a slice of [Body.Bytes] lies. It may be empty.
func (b *Body) SpanOf(part []byte) Span {
	start := cap(b.Bytes()) - cap(part)
	return Span{start, start + len(part)}
}

// Replace changes what later handlers read, unless the body has been released. It reports whether it has.
func (b *Body) Replace(r *http.Request, old Span, replacement []byte) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.data == nil {
		return false
	}
	b.unread = net.Buffers{b.data[:old.start], replacement, b.data[old.end:]}
	if r.ContentLength >= 0 {
		r.ContentLength = int64(len(b.data) - (old.end - old.start) + len(replacement))
		r.Header.Set("Content-Length", strconv.FormatInt(r.ContentLength, 10))
	}
	return true
}

// isEncoded reports whether a header names any content coding.
func isEncoded(header http.Header) bool {
	codings := strings.ToLower(strings.Join(header["Content-Encoding"], ""))
	return codings != "" && codings != "identity"
}
