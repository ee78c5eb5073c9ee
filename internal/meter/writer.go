package meter

import (
	"bytes"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/go-faster/jx"
)

// readSize is the buffer of a parser that reads from a pipe.
const readSize = 4 << 10

// Writer meters the body of a response as it passes. It must be closed.
type Writer struct {
	caddyhttp.ResponseWriterWrapper

	isHead bool
	sent   int64
	scans  []*scan

	hidesUsage bool
	hider      *hider // once the response has turned out to be a stream
}

// scan is the reading of a body for the tokens, or for one path.
type scan struct {
	source   Source
	counter  counter
	progress progress
	in       io.WriteCloser // nil unless the body is being read
}

// NewWriter returns a writer for the response to a request.
func NewWriter(w http.ResponseWriter, r *http.Request) *Writer {
	return &Writer{ResponseWriterWrapper: caddyhttp.ResponseWriterWrapper{ResponseWriter: w}, isHead: r.Method == http.MethodHead}
}

// Add makes the writer count a source, and keeps the request from asking for a compression that would hide it.
func (w *Writer) Add(source Source, r *http.Request) {
	if source.Kind != Bytes && w.scanOf(source) == nil {
		w.scans = append(w.scans, &scan{source: source})
		restrictCodings(r.Header)
	}
}

func (w *Writer) scanOf(source Source) *scan {
	for _, s := range w.scans {
		if s.source.Path == source.Path { // all kinds of tokens share one
			return s
		}
	}
	return nil
}

// HideUsage is for a stream whose usage the client has not asked for. It is
// edited on its way, so it must come without compression.
func (w *Writer) HideUsage(r *http.Request) {
	w.hidesUsage = true
	r.Header.Set("Accept-Encoding", "identity")
}

// Begin must be called with the final response's header, before that goes out.
// Only a body whose type is JSON or events is read, since in any other the model chooses the text.
func (w *Writer) Begin(header http.Header) {
	kind, _, _ := strings.Cut(strings.ToLower(header.Get("Content-Type")), ";")
	isEvents := strings.TrimSpace(kind) == "text/event-stream"
	isLines := isEvents || strings.Contains(kind, "ndjson") || strings.Contains(kind, "jsonl")
	if !isLines && !strings.Contains(kind, "json") {
		return
	}
	codings := codings(header)
	for _, s := range w.scans {
		var h *hider
		switch {
		case s.source.Kind == JSON:
			s.counter = newNumber(s.source)
		case !isEvents:
			s.counter = &usage{layout: inDocuments}
		case w.hidesUsage && len(codings) == 0:
			h = &hider{usage: &usage{layout: inEvents}}
			s.counter, w.hider = h.usage, h
			header.Del("Content-Length")
		default:
			s.counter = &usage{layout: inEvents}
		}
		if isLines {
			s.in = &lineScanner{counter: s.counter, progress: &s.progress, isEvents: isEvents, hider: h}
		} else {
			s.in = newPipe(s.readDocuments)
		}
		for _, coding := range codings {
			s.in = decoding(coding, s.in)
		}
	}
}

func (s *scan) readDocuments(r io.Reader) {
	start := make([]byte, len(byteOrderMark))
	n, _ := io.ReadFull(r, start) // a shorter body has no cost in it
	d := jx.Decode(io.MultiReader(bytes.NewReader(bytes.TrimPrefix(start[:n], byteOrderMark)), r), readSize)
	isList := d.Next() == jx.Array
	s.counter.read(d, func() { s.progress.ended = !isList })
}

func (w *Writer) Write(chunk []byte) (int, error) {
	for _, s := range w.scans { // first, so that a chunk counts even if the client has left
		if s.in != nil {
			_, _ = s.in.Write(chunk) // scanners do not fail
		}
	}
	if w.hider != nil {
		return len(chunk), w.sendEdited()
	}
	return w.send(chunk)
}

func (w *Writer) send(chunk []byte) (int, error) {
	n, err := w.ResponseWriter.Write(chunk)
	w.sent += int64(n)
	return n, err
}

func (w *Writer) sendEdited() (err error) {
	if len(w.hider.out) > 0 {
		_, err = w.send(w.hider.out)
		w.hider.out = w.hider.out[:0]
	}
	return err
}

// ReadFrom keeps sendfile working, unless the body must be read.
func (w *Writer) ReadFrom(body io.Reader) (int64, error) {
	if slices.ContainsFunc(w.scans, func(s *scan) bool { return s.in != nil }) {
		return io.Copy(struct{ io.Writer }{w}, body)
	}
	n, err := w.ResponseWriterWrapper.ReadFrom(body)
	w.sent += n
	return n, err
}

// Close ends the reading, and sends what was held back of a last line.
func (w *Writer) Close() {
	for _, s := range w.scans {
		if s.in != nil {
			_ = s.in.Close()
			s.in = nil
		}
	}
	if w.hider != nil {
		_ = w.sendEdited() // it fails only if the client has left
	}
}

// Reading returns what a closed writer has counted of a source that was added.
func (w *Writer) Reading(source Source) Reading {
	switch s := w.scanOf(source); {
	case source.Kind == Bytes && w.isHead:
		return Reading{Found: true, Final: true}
	case source.Kind == Bytes:
		return Reading{Units: w.sent, Found: true, Final: true}
	case s.counter == nil:
		return Reading{}
	default:
		return s.counter.reading(source.Kind, &s.progress)
	}
}
