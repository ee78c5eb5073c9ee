package placeholder

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"strings"

	"github.com/caddyserver/caddy/v2"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

// Settings reads addresses, secrets and files when a config is loaded. It keeps
// the first error, which never quotes a value. The zero value is ready for use.
type Settings struct {
	read []byte
	err  error
}

// Text returns a setting with {env.*} and {file.*} replaced.
func (s *Settings) Text(option, text string) string {
	value, err := replace(option, text)
	s.note(option, value, err)
	return value
}

// File returns the text file that a setting names, or nil if it names none.
func (s *Settings) File(option, path string) []byte {
	if path = s.Text(option, path); path == "" {
		return nil
	}
	content, err := os.ReadFile(path)
	if err != nil {
		err = fmt.Errorf("%s: %w", option, err)
	}
	s.note(option, string(content), err)
	return []byte(syntax.Decode(string(content)))
}

func (s *Settings) note(option, value string, err error) {
	s.read, s.err = fmt.Appendf(s.read, "%s %q\n", option, value), cmp.Or(s.err, err)
}

// Err returns the first error.
func (s *Settings) Err() error { return s.err }

// Digest is equal for two configs only if all that was read is.
func (s *Settings) Digest() [sha256.Size]byte { return sha256.Sum256(s.read) }

// CheckSetting finds the mistakes in a setting that show without reading it.
func CheckSetting(option, text string) error {
	for _, braced := range pattern.FindAllString(text, -1) {
		if strings.HasPrefix(braced, "{http.request.uri.path.file.") {
			return syntax.Mistakef(option, "holds {file.name}, which in a site block is a part of the request's path: write {file./absolute/path}")
		}
		if !strings.HasPrefix(braced, "{file.") && strings.HasPrefix(expand(braced), "{http.") || strings.HasPrefix(braced, "{"+JWT) || strings.HasPrefix(braced, "{"+Body) {
			return syntax.Mistakef(option, "holds a request placeholder, but is read once at load: write {env.NAME} or {file./path}")
		}
	}
	return nil
}

func replace(option, text string) (string, error) {
	problem := CheckSetting(option, text)
	replacer := caddy.NewReplacer()
	value := pattern.ReplaceAllStringFunc(text, func(braced string) string {
		part, known := replacer.GetString(braced[1 : len(braced)-1])
		if !known {
			return braced // braces in a password
		}
		if part = strings.TrimRight(syntax.Decode(part), "\r\n"); part == "" {
			problem = cmp.Or(problem, syntax.Mistakef(option, "holds %s, which is empty or cannot be read: set it, or write the value", braced))
		}
		return part
	})
	return value, problem
}
