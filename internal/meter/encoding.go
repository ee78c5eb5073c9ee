package meter

import (
	"cmp"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"
)

// maxWindow bounds the memory of a zstd stream. HTTP allows no more.
const maxWindow = 8 << 20

// decoders are the content codings that can be metered.
var decoders = map[string]func(io.Reader) (io.ReadCloser, error){
	"gzip":    func(r io.Reader) (io.ReadCloser, error) { return gzip.NewReader(r) },
	"deflate": zlib.NewReader,
	"br":      func(r io.Reader) (io.ReadCloser, error) { return io.NopCloser(brotli.NewReader(r)), nil },
	"zstd": func(r io.Reader) (io.ReadCloser, error) {
		decoder, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	},
}

// items returns the items of a header that is a list, in lower case.
func items(header http.Header, name string) []string {
	return strings.FieldsFunc(strings.ToLower(strings.ReplaceAll(strings.Join(header[name], ","), " ", "")), func(r rune) bool { return r == ',' })
}

// codings returns a response's content codings, in the order in which they were applied.
func codings(header http.Header) []string {
	return slices.DeleteFunc(items(header, "Content-Encoding"), func(coding string) bool { return coding == "identity" })
}

// restrictCodings keeps a request from asking for a coding that cannot be metered.
func restrictCodings(header http.Header) {
	accepted := items(header, "Accept-Encoding")
	readable := slices.DeleteFunc(slices.Clone(accepted), func(item string) bool {
		coding, _, _ := strings.Cut(item, ";")
		return decoders[coding] == nil && coding != "identity"
	})
	if len(readable) < len(accepted) {
		header.Set("Accept-Encoding", cmp.Or(strings.Join(readable, ", "), "identity"))
	}
}

// decoding returns a writer that undoes a coding, and closes plain when it is closed.
func decoding(coding string, plain io.WriteCloser) io.WriteCloser {
	return newPipe(func(encoded io.Reader) {
		defer plain.Close() //nolint:errcheck // scanners do not fail
		if open := decoders[strings.TrimPrefix(coding, "x-")]; open != nil {
			if decoder, err := open(encoded); err == nil {
				_, _ = io.Copy(plain, decoder) // what came before a fault still counts
				_ = decoder.Close()
			}
		}
	})
}
