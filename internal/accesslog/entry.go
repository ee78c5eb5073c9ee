// Package accesslog reads the access logs of Caddy, nginx and Apache, and
// returns their requests in the order in which they started.
package accesslog

import (
	"encoding/binary"
	"time"
)

// Redacted is what Caddy logs in place of a credential.
const Redacted = "REDACTED"

// Format is the kind of line that an entry came from.
type Format uint8

// The formats.
const (
	Caddy    Format = iota
	Common          // has no headers and no duration
	Combined        // adds Referer and User-Agent
)

// Entry is one logged request.
type Entry struct {
	Format Format
	IsTLS  bool

	Start      int64         // in Unix microseconds
	Resolution time.Duration // of the log's clock
	Duration   time.Duration // without any logged wait in a queue

	Peer, Client             string // addresses; Client may be ""
	Proto, Method, Host, URI string
	User                     string
	Status, Size             int64

	Headers, ResponseHeaders []Field
}

// Field is one value of a header.
type Field struct{ Name, Value string }

func (e *Entry) texts() [7]*string {
	return [...]*string{&e.Peer, &e.Client, &e.Proto, &e.Method, &e.Host, &e.URI, &e.User}
}

func appendText(to []byte, text string) []byte {
	return append(binary.AppendUvarint(to, uint64(len(text))), text...)
}

// appendTo appends the entry for [decode], all but its start.
func (e *Entry) appendTo(to []byte) []byte {
	var isTLS int64
	if e.IsTLS {
		isTLS = 1
	}
	for _, number := range [...]int64{int64(e.Format), isTLS, int64(e.Resolution), int64(e.Duration), e.Status, e.Size} {
		to = binary.AppendUvarint(to, uint64(number))
	}
	for _, text := range e.texts() {
		to = appendText(to, *text)
	}
	for _, fields := range [...][]Field{e.Headers, e.ResponseHeaders} {
		to = binary.AppendUvarint(to, uint64(len(fields)))
		for _, field := range fields {
			to = appendText(appendText(to, field.Name), field.Value)
		}
	}
	return to
}

// decode trusts its input, which this process has written.
func (e *Entry) decode(start int64, record []byte) {
	whole, at := string(record), 0 // all texts share it
	number := func() int64 {
		value, size := binary.Uvarint(record[at:])
		at += size
		return int64(value)
	}
	text := func() string {
		size := int(number())
		at += size
		return whole[at-size : at]
	}
	e.Start, e.Format, e.IsTLS = start, Format(number()), number() == 1
	e.Resolution, e.Duration, e.Status, e.Size = time.Duration(number()), time.Duration(number()), number(), number()
	for _, target := range e.texts() {
		*target = text()
	}
	for _, fields := range [...]*[]Field{&e.Headers, &e.ResponseHeaders} {
		*fields = make([]Field, number())
		for i := range *fields {
			(*fields)[i] = Field{text(), text()}
		}
	}
}
