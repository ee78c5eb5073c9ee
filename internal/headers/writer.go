package headers

import (
	"io"
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// Observer is told of the final response, just before its header goes out.
type Observer interface {
	Responding(http.Header)
}

// Writer lets an [Observer] see the header last: after the upstream's fields
// have been copied in, and after any 1xx response, which clears them.
type Writer struct {
	caddyhttp.ResponseWriterWrapper
	Observer Observer

	Status int  // of the final response, or 0 if it has not begun
	Broken bool // a write has failed
}

func (w *Writer) begin(status int) {
	if w.Status == 0 {
		w.Status = status
		w.Observer.Responding(w.Header())
	}
}

// WriteHeader implements [http.ResponseWriter].
func (w *Writer) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		w.begin(status)
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *Writer) Write(body []byte) (int, error) {
	w.begin(http.StatusOK)
	n, err := w.ResponseWriter.Write(body)
	w.Broken = w.Broken || err != nil && err != http.ErrBodyNotAllowed //nolint:errorlint // net/http returns it bare
	return n, err
}

// ReadFrom keeps sendfile working.
func (w *Writer) ReadFrom(body io.Reader) (int64, error) {
	w.begin(http.StatusOK)
	n, err := w.ResponseWriterWrapper.ReadFrom(body)
	w.Broken = w.Broken || err != nil
	return n, err
}

// FlushError is what [http.ResponseController] calls to flush.
func (w *Writer) FlushError() error {
	w.begin(http.StatusOK)
	return http.NewResponseController(w.ResponseWriter).Flush()
}
