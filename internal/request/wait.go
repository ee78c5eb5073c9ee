package request

import (
	"bytes"
	"io"
	"net/http"
	"slices"
	"sync/atomic"
)

func (e *evaluation) mayWait() bool {
	for i := range e.charges {
		if e.charges[i].rule.Waits() {
			return true
		}
	}
	return false
}

// watchWaits returns the engine's OnWait for the charges that ask the store.
func (e *evaluation) watchWaits(r *http.Request) func(position int) (ended func()) {
	return func(position int) func() {
		if e.body == nil {
			e.body = readAhead(r)
		}
		asking := slices.DeleteFunc(slices.Clone(e.charges), func(c charge) bool { return !c.asks })
		counts, start := asking[position].rule.Group.Counts, e.handler.Clock.Now()
		counts.Waiting.Add(1)
		return func() {
			waited := e.handler.Clock.Now().Sub(start)
			counts.Waiting.Add(-1)
			counts.Waits.Observe(waited.Seconds())
			e.state.waited += waited
		}
	}
}

// Bodies that are read ahead, each and all together.
const (
	maxEarlyBody   = 1 << 20
	maxEarlyBodies = 64 << 20
)

var earlyBodies atomic.Int64 // in bytes

// earlyBody is a request's body, read while the request waits. On HTTP/1 the
// server notices that a client has left only once its body has been read.
type earlyBody struct {
	io.ReadCloser
	size int64

	done chan struct{}
	read bytes.Reader
	err  error // that follows what was read
}

// readAhead replaces a request's body, if it is worth it and within the bounds. Otherwise it returns nil.
func readAhead(r *http.Request) *earlyBody {
	size := r.ContentLength
	if r.ProtoMajor != 1 || size <= 0 || size > maxEarlyBody {
		return nil
	}
	if earlyBodies.Add(size) > maxEarlyBodies {
		earlyBodies.Add(-size)
		return nil
	}
	b := &earlyBody{ReadCloser: r.Body, size: size, done: make(chan struct{})}
	r.Body = b
	go func() {
		defer close(b.done)
		content, err := io.ReadAll(io.LimitReader(b.ReadCloser, size+1))
		if b.read.Reset(content); err == nil && int64(len(content)) <= size {
			err = io.EOF
		}
		b.err = err
	}()
	return b
}

func (b *earlyBody) Read(into []byte) (int, error) {
	switch <-b.done; {
	case b.read.Len() > 0:
		return b.read.Read(into)
	case b.err != nil:
		return 0, b.err
	}
	return b.ReadCloser.Read(into) // an earlier handler has made the body longer
}

// release waits for the reading, which must not outlast the handler.
func (b *earlyBody) release() {
	<-b.done
	earlyBodies.Add(-b.size)
}
