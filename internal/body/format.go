package body

import (
	"bytes"
	"mime"
	"net/http"
	"slices"
	"strings"
)

// format is what a request's headers say of its body.
type format struct {
	isJSON   bool
	boundary string // of a multipart body
}

func formatOf(header http.Header) (f format, _ error) {
	if isEncoded(header) {
		return f, failure(http.StatusUnsupportedMediaType, "the body must not have a Content-Encoding")
	}
	types := header["Content-Type"]
	if len(types) == 0 || types[0] == "" && len(types) == 1 {
		return f, nil
	}
	kind, parameters, err := mime.ParseMediaType(types[0])
	lower := strings.ToLower(types[0])
	switch {
	case slices.ContainsFunc(types, func(other string) bool { return other != types[0] }):
		return f, failure(http.StatusBadRequest, "the header Content-Type was sent twice with different values")
	case err != nil || strings.Contains(lower, "*=") || strings.Count(lower, "boundary=") > 1:
		return f, failure(http.StatusBadRequest, "the header Content-Type is malformed")
	case !isReadable(parameters["charset"]):
		return f, failure(http.StatusUnsupportedMediaType, "the body's charset must be UTF-8")
	case strings.HasPrefix(kind, "multipart/") && parameters["boundary"] == "":
		return f, failure(http.StatusBadRequest, "the header Content-Type lacks its boundary")
	case strings.HasPrefix(kind, "multipart/"):
		f.boundary = parameters["boundary"]
	}
	f.isJSON = kind == "application/json" || strings.HasSuffix(kind, "+json")
	return f, nil
}

// isReadable reports whether a charset writes ASCII as UTF-8 does. Values must be valid UTF-8 all the same.
func isReadable(charset string) bool {
	return slices.Contains([]string{"", "utf-8", "utf8", "us-ascii", "iso-8859-1", "windows-1252"}, strings.ToLower(charset))
}

// JSON returns the body if its type says that it is JSON, or if it looks so: many
// applications ignore the type, and curl sends that of a form. Otherwise it returns nil.
func (b *Body) JSON() []byte {
	data := b.Bytes()
	text := bytes.TrimLeft(bytes.TrimPrefix(data, []byte("\uFEFF")), " \t\r\n")
	// In UTF-16 or UTF-32, which Python detects, this gives a text that is not valid, and so is refused.
	start := bytes.TrimLeft(text, "\x00\xfe\xff \t\r\n")
	if len(text) > 0 && (b.format.isJSON || bytes.HasPrefix(start, []byte("{")) || isListOfObjects(start)) {
		return text
	}
	return nil
}

func isListOfObjects(text []byte) bool {
	rest, isList := bytes.CutPrefix(text, []byte("["))
	return isList && bytes.HasPrefix(bytes.TrimLeft(rest, "\x00 \t\r\n"), []byte("{"))
}

// ErrNotJSON is for a body that [Body.JSON] returns and that does not parse. A
// more lenient parser might still find fields in it.
var ErrNotJSON = failure(http.StatusBadRequest, "the body is not valid JSON in UTF-8")

// Ambiguous returns the error for a field that the upstream could read in another way.
func Ambiguous(path, how string) error {
	return failure(http.StatusBadRequest, "the body's field %s %s", path, how)
}
