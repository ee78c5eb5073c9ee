package body

import (
	"bytes"
	"encoding/hex"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"regexp"
	"strings"
)

// Bounds on the work that a form causes, as in net/http.
const (
	maxParts = 1000
	maxNames = 10_000 // that begin as a wanted field's does
)

var (
	// asPath turns user[email] into user.email, as Rails and PHP read it.
	asPath = strings.NewReplacer("][", ".", "[", ".", "]", "")

	// asLoosePath also drops the differences that PHP ignores.
	asLoosePath = strings.NewReplacer("][", "_", "[", "_", "]", "", ".", "_", " ", "_")
)

// pathOf returns the path that a form's name stands for, or -1. It refuses the
// paths that some framework would take the name for, and others would not.
func (s *search) pathOf(name string) int {
	match := -1
	exact := asPath.Replace(name)
	cut, _, _ := strings.Cut(name, "\x00")
	loose := asLoosePath.Replace(strings.TrimLeft(cut, " []"))
	for i, path := range s.paths {
		switch {
		case exact == path && strings.Count(name, "[") == strings.Count(name, "]"):
			match = i
		case len(exact) > len(path) && exact[len(path)] == '.' && strings.EqualFold(exact[:len(path)], path):
			s.refuse(i, notOneValue)
		case strings.EqualFold(loose, s.loose[i]):
			s.refuse(i, "is written in another spelling")
		}
	}
	return match
}

var errTooManyNames = failure(http.StatusBadRequest, "the form has over %d fields", maxNames)

func (s *search) readForm(data []byte) {
	names := 0
	for pair := range bytes.SplitSeq(data, []byte("&")) {
		// Some parsers also split at semicolons.
		for piece := range bytes.SplitSeq(pair, []byte(";")) {
			name, value, _ := bytes.Cut(piece, []byte("="))
			if len(name) == 0 || !s.mayBegin[name[0]] {
				continue
			}
			if names++; names > maxNames {
				s.refuseAll(errTooManyNames)
				return
			}
			if path := s.pathOf(unescapeName(name)); path >= 0 {
				text, err := url.QueryUnescape(string(value))
				if s.add(path, text); err != nil || len(piece) < len(pair) {
					s.refuse(path, "is not properly URL-encoded")
				}
			}
		}
	}
}

// unescapeName is as lenient as any server: PHP keeps an escape that is not valid, and IIS reads %u0061 as %61.
func unescapeName(name []byte) string {
	var text strings.Builder
	for {
		plain, rest, found := bytes.Cut(name, []byte("%"))
		if text.Write(bytes.ReplaceAll(plain, []byte("+"), []byte(" "))); !found {
			return text.String()
		}
		digits, decoded := bytes.TrimPrefix(rest, []byte("u00")), [1]byte{'%'}
		if name = rest; len(digits) >= 2 {
			if n, _ := hex.Decode(decoded[:], digits[:2]); n == 1 {
				name = digits[2:]
			}
		}
		text.WriteByte(decoded[0])
	}
}

// nameParameter also finds one within quotes, as some parsers do.
var nameParameter = regexp.MustCompile(`(?i);\s*name\s*[*=]`)

var errNotMultipart = failure(http.StatusBadRequest, "the multipart body is malformed, or has over %d parts", maxParts)

func (s *search) readMultipart(data []byte, boundary string) {
	// A boundary that Go does not take for one can start a part in another parser.
	parts, reader := bytes.Count(data, []byte("--"+boundary))-1, multipart.NewReader(bytes.NewReader(data), boundary)
	for ; parts <= maxParts && len(data) > 0; parts-- {
		part, err := reader.NextRawPart()
		if err == io.EOF && parts == 0 { // a wrapped one is an end too early
			return
		}
		if err != nil || !s.readPart(part) {
			break
		}
	}
	if len(data) > 0 {
		s.refuseAll(errNotMultipart)
	}
}

func (s *search) readPart(part *multipart.Part) (wellFormed bool) {
	dispositions := part.Header["Content-Disposition"]
	if len(dispositions) != 1 {
		return false
	}
	_, parameters, err := mime.ParseMediaType(dispositions[0])
	// Parsers differ on name* and on escapes in a name.
	names := nameParameter.FindAllString(dispositions[0], 2)
	if err != nil || len(names) != 1 || strings.HasSuffix(names[0], "*") || strings.Contains(parameters["name"], `\`) {
		return false
	}
	path := s.pathOf(parameters["name"])
	if path < 0 {
		return true
	}
	_, contentType, _ := mime.ParseMediaType(part.Header.Get("Content-Type")) // most parts have none
	value, err := io.ReadAll(io.LimitReader(part, maxValue+1))
	switch _, isFile := parameters["filename"]; {
	case isFile:
		s.refuse(path, notOneValue)
	case !isReadable(contentType["charset"]) || isTransferEncoded(part.Header.Get("Content-Transfer-Encoding")):
		s.refuse(path, "is not text in UTF-8")
	default:
		s.add(path, string(value))
	}
	return err == nil
}

func isTransferEncoded(encoding string) bool {
	encoding = strings.ToLower(encoding)
	return encoding != "" && encoding != "7bit" && encoding != "8bit" && encoding != "binary"
}
