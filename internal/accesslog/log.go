package accesslog

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"runtime"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// chunkSize is how much is parsed in one go, and so the longest line.
const chunkSize = 1 << 20

// Log is the entries of some files. It keeps them in a temporary file, and must be closed.
type Log struct {
	Options

	Entries, Skipped int64
	FirstSkipped     string // its place and its reason
	LackHost         int64  // of the entries in the common or combined format
	First, Last      int64  // of their starts

	// OnProgress, if it is set, is called now and then while a file is read.
	OnProgress func()

	sorter
}

// chunk is some whole lines, and what has been made of them.
type chunk struct {
	text   []byte
	parsed chan struct{}

	batch
	lines, skipped, lackHost int64
	firstSkipped             int64 // within the chunk, from 1
	reason                   error
}

// Read adds the lines of a file, which may be compressed with gzip or zstd.
func (l *Log) Read(name string, file io.Reader) error {
	text, done, err := open(file)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	defer done()
	chunks, spare := make(chan *chunk, runtime.GOMAXPROCS(0)), make(chan *chunk, 2*runtime.GOMAXPROCS(0))
	var readErr error
	go func() {
		defer close(chunks)
		readErr = l.split(text, chunks, spare)
	}()
	var lines int64
	for c := range chunks {
		<-c.parsed
		if c.skipped > 0 && l.Skipped == 0 {
			l.FirstSkipped = fmt.Sprintf("%s, line %d: %v", name, lines+c.firstSkipped, c.reason)
		}
		for _, r := range c.records {
			l.First, l.Last = min(cmp.Or(l.First, r.start), r.start), max(l.Last, r.start)
		}
		lines, l.Entries, l.Skipped, l.LackHost = lines+c.lines, l.Entries+int64(len(c.records)), l.Skipped+c.skipped, l.LackHost+c.lackHost
		if err = cmp.Or(err, l.add(&c.batch)); l.OnProgress != nil {
			l.OnProgress()
		}
		select {
		case spare <- c:
		default:
		}
	}
	if errors.Is(readErr, io.ErrUnexpectedEOF) { // as in a log that is still being compressed
		readErr, l.Skipped = nil, l.Skipped+1
		l.FirstSkipped = cmp.Or(l.FirstSkipped, fmt.Sprintf("%s, after line %d: the compressed file is cut short", name, lines))
	}
	if readErr != nil {
		return fmt.Errorf("%s: %w", name, readErr)
	}
	return err
}

func open(file io.Reader) (text io.Reader, done func(), err error) {
	buffered := bufio.NewReader(file)
	magic, _ := buffered.Peek(4) // reading on reports any error
	text, done = buffered, func() {}
	switch {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b")):
		text, err = gzip.NewReader(buffered)
	case bytes.HasPrefix(magic, []byte("\x28\xb5\x2f\xfd")):
		var decoder *zstd.Decoder
		decoder, err = zstd.NewReader(buffered)
		text, done = decoder, decoder.Close
	}
	return transform.NewReader(text, unicode.BOMOverride(transform.Nop)), done, err
}

// split sends a text's chunks in their order, and has each parsed in the background.
func (l *Log) split(text io.Reader, chunks chan<- *chunk, spare <-chan *chunk) (err error) {
	var rest []byte // the start of a line
	for isTooLong := false; err == nil; {
		c := new(chunk)
		select {
		case used := <-spare:
			c.text, c.data, c.records = used.text, used.data[:0], used.records[:0]
		default:
			c.text = make([]byte, 0, chunkSize)
		}
		c.text, c.parsed = append(c.text[:0], rest...), make(chan struct{})
		for n := 0; err == nil && len(c.text) < chunkSize; c.text = c.text[:len(c.text)+n] {
			n, err = text.Read(c.text[len(c.text):chunkSize])
		}
		endLinesWithLF(c.text)
		start, end := 0, len(c.text)
		if err == nil {
			end = bytes.LastIndexByte(c.text, '\n') + 1
		}
		if rest = append(rest[:0], c.text[end:]...); end == 0 && err == nil {
			isTooLong, rest = true, rest[:0]
			continue
		}
		if isTooLong {
			isTooLong, start, c.lines = false, cmp.Or(bytes.IndexByte(c.text, '\n')+1, end), 1
			c.skip(errTooLong)
		}
		go c.parse(c.text[start:end], &l.Options)
		chunks <- c
	}
	if err == io.EOF {
		return nil
	}
	return err
}

// endLinesWithLF replaces each CR that stands alone. Logs escape any within a line.
func endLinesWithLF(text []byte) {
	for at := bytes.IndexByte(text, '\r'); at >= 0 && at+1 < len(text); at = bytes.IndexByte(text, '\r') {
		if text[at+1] != '\n' {
			text[at] = '\n'
		}
		text = text[at+1:]
	}
}

func (c *chunk) parse(text []byte, options *Options) {
	defer close(c.parsed)
	p := parser{Options: options}
	for line := range bytes.Lines(text) {
		// Files that were joined can each begin with a byte order mark, and a crash can leave zeros.
		if c.lines, line = c.lines+1, bytes.TrimSpace(bytes.TrimLeft(line, "\uFEFF\x00")); len(line) == 0 {
			continue
		}
		if err := p.parse(line); err != nil {
			c.skip(err)
			continue
		}
		start := len(c.data)
		c.data = p.entry.appendTo(c.data)
		if c.records = append(c.records, record{p.entry.Start, uint32(start), uint32(len(c.data))}); p.entry.Host == "" && p.entry.Format != Caddy {
			c.lackHost++
		}
	}
}

func (c *chunk) skip(reason error) {
	if c.skipped++; c.skipped == 1 {
		c.firstSkipped, c.reason = c.lines, reason
	}
}
