package meter

import (
	"bytes"
	"io"

	"github.com/go-faster/jx"
)

// maxLine is the longest line that is held. A longer one is read as it passes.
const maxLine = 64 << 10

var byteOrderMark = []byte("\uFEFF")

// lineScanner reads a stream of server-sent events, or of one document a line.
type lineScanner struct {
	counter  counter
	progress *progress
	isEvents bool
	hider    *hider // nil unless it edits the stream

	start   []byte // of a line whose end has not come
	inLong  bool   // the rest of a long line is still to come
	longIn  *pipe  // that reads the rest, if it is data
	open    *pipe  // that reads a document of several lines, or of a long one
	decoder jx.Decoder
}

func (s *lineScanner) Write(chunk []byte) (int, error) {
	for rest := chunk; len(rest) > 0; {
		end := bytes.IndexByte(rest, '\n') + 1
		ends := end > 0
		if !ends {
			end = len(rest)
		}
		piece := rest[:end]
		switch rest = rest[end:]; {
		case s.inLong:
			s.continueLong(piece, ends)
		case len(s.start)+len(piece) > maxLine:
			room := maxLine - len(s.start)
			s.beginLong(append(s.start, piece[:room]...))
			s.continueLong(piece[room:], ends)
			s.start = nil
		case !ends:
			s.start = append(s.start, piece...)
		case len(s.start) > 0:
			s.start = append(s.start, piece...)
			s.line(s.start)
			s.start = s.start[:0]
		default:
			s.line(piece)
		}
	}
	return len(chunk), nil
}

// data returns the JSON in a line, if it is a line of data.
func (s *lineScanner) data(line []byte) (_ []byte, isData bool) {
	if line[0] == byteOrderMark[0] {
		line = bytes.TrimPrefix(line, byteOrderMark)
	}
	if s.isEvents {
		return bytes.CutPrefix(line, []byte("data:"))
	}
	return line, true
}

func (s *lineScanner) line(line []byte) {
	data, isData := s.data(line)
	data = bytes.TrimSpace(data)
	isBlank, wasRead := len(data) == 0 && (!isData || !s.isEvents), false
	switch {
	case isBlank:
		s.closeDocument()
	case !isData:
		name, isName := bytes.CutPrefix(data, []byte("event:"))
		s.progress.ended = s.progress.ended || isName && string(bytes.TrimSpace(name)) == "message_stop"
	case s.open != nil || s.isEvents && bytes.HasPrefix(data, []byte("{")) && !bytes.HasSuffix(data, []byte("}")):
		_, _ = s.openDocument().Write(data) // a pipe does not fail
	case string(data) == "[DONE]":
		s.progress.ended = true
	default:
		s.progress.events++
		if wasRead = s.counter.mayCount(data); wasRead {
			s.decoder.ResetBytes(data)
			s.counter.read(&s.decoder, nil)
		}
	}
	if s.hider != nil {
		s.hider.line(line, isBlank, wasRead)
	}
}

func (s *lineScanner) beginLong(start []byte) {
	s.hider.pass(start)
	if data, isData := s.data(start); isData {
		s.longIn = s.openDocument()
		_, _ = s.longIn.Write(data)
	}
	s.inLong = true
}

func (s *lineScanner) continueLong(piece []byte, ends bool) {
	s.hider.pass(piece)
	if s.longIn != nil {
		_, _ = s.longIn.Write(piece)
	}
	if ends {
		if s.inLong, s.longIn = false, nil; !s.isEvents {
			s.closeDocument()
		}
	}
}

func (s *lineScanner) openDocument() *pipe {
	if s.open == nil {
		s.progress.events++
		s.open = newPipe(func(r io.Reader) { s.counter.read(jx.Decode(r, readSize), nil) })
	}
	return s.open
}

func (s *lineScanner) closeDocument() {
	if s.open != nil {
		_ = s.open.Close()
		s.open = nil
	}
}

// Close reads a last line that has no end.
func (s *lineScanner) Close() error {
	if len(s.start) > 0 {
		s.line(s.start)
		s.start = nil
	}
	s.closeDocument()
	return nil
}
