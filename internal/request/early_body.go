package request

import (
	"bytes"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

// The most bytes that are read ahead, of one body and of all together.
const (
	maxEarlyBody   = 8 << 20
	maxEarlyBodies = 64 << 20
)

var earlyBodies atomic.Int64 // in bytes

// earlyBody is a request's body, read while the request waits. On HTTP/1 the
// server notices that a client has left only once its body has been read.
type earlyBody struct {
	io.ReadCloser
	stop atomic.Bool
	done chan struct{}

	// They are final once done is closed.
	size int64
	err  error // that follows what was read

	mu   sync.Mutex
	read bytes.Buffer
}

// readAhead replaces a request's body, or returns nil if that would not help.
func readAhead(r *http.Request) *earlyBody {
	if r.ProtoMajor != 1 || r.ContentLength == 0 || r.ContentLength > maxEarlyBody {
		return nil
	}
	b := &earlyBody{ReadCloser: r.Body, done: make(chan struct{})}
	r.Body = b
	go func() {
		defer close(b.done)
		piece := make([]byte, 4<<10)
		for b.err == nil && !b.stop.Load() && b.size <= maxEarlyBody && earlyBodies.Load() < maxEarlyBodies {
			var n int
			n, b.err = b.ReadCloser.Read(piece)
			b.size += int64(n)
			earlyBodies.Add(int64(n))
			b.mu.Lock()
			b.read.Write(piece[:n])
			b.mu.Unlock()
		}
	}()
	return b
}

// Read passes on what has come without waiting for the rest, since a client may
// send that only after an answer.
func (b *earlyBody) Read(into []byte) (int, error) {
	if b.stop.Store(true); len(into) == 0 {
		return 0, nil
	}
	if n := b.takeRead(into); n > 0 {
		return n, nil
	}
	<-b.done
	if n := b.takeRead(into); n > 0 {
		return n, nil
	}
	if b.err != nil {
		return 0, b.err
	}
	return b.ReadCloser.Read(into)
}

func (b *earlyBody) takeRead(into []byte) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	n, _ := b.read.Read(into) // an empty buffer is not the end
	return n
}

// abandon is for a refusal, which must not wait for the rest of an upload.
func (b *earlyBody) abandon(w http.ResponseWriter) {
	select {
	case <-b.done:
	default:
		b.stop.Store(true)
		w.Header().Set("Connection", "close")
		_ = http.NewResponseController(w).SetReadDeadline(time.Now()) // if that fails, the read's own timeout ends it
	}
}

// release waits for the reading, which must not outlast the handler.
func (b *earlyBody) release() {
	b.stop.Store(true)
	<-b.done
	earlyBodies.Add(-b.size)
}
