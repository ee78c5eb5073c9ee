package meter

import (
	"bytes"

	"github.com/go-faster/jx"
)

// hider takes out of a stream what include_usage has added to it: the event
// that has usage and no choices, and "usage":null in the others.
type hider struct {
	usage   *usage
	out     []byte // for the client
	dropped bool   // the line before
	scratch []byte
	decoder jx.Decoder
}

// pass does nothing on a nil hider.
func (h *hider) pass(text []byte) {
	if h != nil {
		h.out = append(h.out, text...)
	}
}

// line takes each whole line. wasRead says that usage has just read it.
func (h *hider) line(line []byte, isBlank, wasRead bool) {
	endsDropped := h.dropped && isBlank
	if h.dropped = wasRead && h.usage.hasFigures && !h.usage.hasChoice; h.dropped || endsDropped {
		return
	}
	start, end := h.nullUsage(line)
	h.out = append(append(h.out, line[:start]...), line[end:]...)
}

// nullUsage returns where a line has "usage":null at its top level, with one comma. Otherwise the span is empty.
func (h *hider) nullUsage(line []byte) (start, end int) {
	const name = `"usage`
	if start = bytes.LastIndex(line, []byte(name)); start < 0 {
		return 0, 0
	}
	length := nullValue(line[start+len(name):])
	before := bytes.TrimRight(line[:start], " ")
	if end = start + len(name) + length; length == 0 || !h.closesOneObject(line[end:]) {
		return 0, 0
	}
	if bytes.HasSuffix(before, []byte(",")) {
		return len(before) - 1, end
	}
	if bytes.HasSuffix(before, []byte("{")) {
		return start, len(line) - len(bytes.TrimLeft(line[end:], ", "))
	}
	return 0, 0
}

// closesOneObject reports whether the rest of a line, after a member, ends that member's object and nothing else.
func (h *hider) closesOneObject(rest []byte) bool {
	h.scratch = append(append(h.scratch[:0], `{"":0`...), rest...)
	h.decoder.ResetBytes(h.scratch)
	return h.decoder.Validate() == nil
}
