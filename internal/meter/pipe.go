package meter

import (
	"io"
	"iter"
)

// pipe feeds a function that reads, as parsers and decompressors do, from one that
// writes. The two take turns, so nothing is buffered or runs behind the response.
type pipe struct {
	chunk  []byte
	pause  func(struct{}) bool
	resume func() (struct{}, bool)
	stop   func()
}

// newPipe returns a pipe to a function, which must be closed.
func newPipe(read func(io.Reader)) *pipe {
	p := new(pipe)
	p.resume, p.stop = iter.Pull(func(pause func(struct{}) bool) {
		p.pause = pause
		read(p)
	})
	return p
}

// Write returns when the function has read the chunk, or has returned.
func (p *pipe) Write(chunk []byte) (int, error) {
	p.chunk = chunk
	p.resume()
	p.chunk = nil
	return len(chunk), nil
}

func (p *pipe) Read(into []byte) (int, error) {
	for len(p.chunk) == 0 {
		if !p.pause(struct{}{}) {
			return 0, io.EOF
		}
	}
	n := copy(into, p.chunk)
	p.chunk = p.chunk[n:]
	return n, nil
}

// Close lets the function read to the end, and waits for it.
func (p *pipe) Close() error {
	p.stop()
	return nil
}
