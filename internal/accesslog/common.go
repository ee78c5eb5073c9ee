package accesslog

import (
	"strconv"
	"strings"
)

// parseCommon reads a line of the common or the combined format:
//
//	[<host>] <address> <ident> <user> [<time>] "<request>" <status> <size> ["<referer>" "<user agent>" ["<forwarded for>"]]
func (p *parser) parseCommon(line string) error {
	e := &p.entry
	// A user's name can hold spaces and brackets, but no bare quote.
	head, rest, _ := strings.Cut(line, `"`)
	head, hasTime := strings.CutSuffix(strings.TrimRight(head, " \t"), "]")
	timeStart := strings.LastIndexByte(head, '[')
	request, rest, isWhole := cutQuoted(rest)
	status, rest := cutWord(rest)
	size, rest := cutWord(rest)
	code, err := strconv.ParseUint(status, 10, 10)
	if !hasTime || timeStart < 0 || !isWhole || err != nil || code > 999 || size == "" {
		return errUnknownLine
	}
	bytes, _ := strconv.ParseUint(size, 10, 53) // Apache writes a dash for 0
	e.Format, e.Status, e.Size = Common, int64(code), int64(bytes)
	if err := e.readClient(head[:timeStart]); err != nil {
		return err
	}
	if e.Method, request = cutWord(request); strings.Contains(request, " HTTP/") {
		end := strings.LastIndex(request, " HTTP/")
		e.URI, e.Proto = strings.TrimSpace(request[:end]), request[end+1:]
	}
	for _, name := range [...]string{"Referer", "User-Agent", "X-Forwarded-For"} {
		quoted, isQuoted := strings.CutPrefix(strings.TrimLeft(rest, " \t"), `"`)
		if !isQuoted {
			break
		}
		var value string
		if value, rest, isWhole = cutQuoted(quoted); !isWhole {
			return errUnknownLine
		}
		if name == "User-Agent" {
			e.Format = Combined
		}
		// The third is in the log that nginx's packages set up, but other formats have something else there.
		if first, _, _ := strings.Cut(value, ","); value != "-" && (name != "X-Forwarded-For" || isAddress(first)) {
			e.Headers = append(e.Headers, Field{name, value})
		}
	}
	end, resolution := p.parseTime(head[timeStart+1:])
	return e.setTimes(end, resolution, 0, 0)
}

// readClient reads what stands before the time.
func (e *Entry) readClient(text string) error {
	first, rest := cutWord(text)
	if second, after := cutWord(rest); isAddress(second) {
		e.Host, first, rest = first, second, after // as in Apache's vhost_combined
	}
	if e.Peer = first; !isAddress(first) {
		return errNoAddress
	}
	if _, user := cutWord(rest); strings.TrimSpace(user) != "-" {
		e.User = strings.TrimSpace(user)
	}
	return nil
}

func cutWord(text string) (word, rest string) {
	text = strings.TrimLeft(text, " \t")
	if end := strings.IndexAny(text, " \t"); end >= 0 {
		return text[:end], text[end:]
	}
	return text, ""
}

// cutQuoted returns the text up to a closing quote, without the escapes of nginx and Apache.
func cutQuoted(text string) (value, rest string, isWhole bool) {
	value, rest, isWhole = strings.Cut(text, `"`)
	if !strings.Contains(value, `\`) {
		return value, rest, isWhole
	}
	var unescaped []byte
	for rest = text; rest != "" && rest[0] != '"'; {
		letter, isRune, tail, err := strconv.UnquoteChar(rest, '"')
		if err != nil || isRune { // which is copied byte by byte
			letter, tail = rune(rest[0]), rest[1:]
		}
		unescaped, rest = append(unescaped, byte(letter)), tail
	}
	rest, isWhole = strings.CutPrefix(rest, `"`)
	return string(unescaped), rest, isWhole
}
