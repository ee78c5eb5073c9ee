package ratelimit

import (
	"net/http"
	"strings"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/token"
)

// bearer is a request's token, which is verified when a claim is first read.
type bearer struct {
	config   *JWT
	request  *http.Request
	verified bool
	claims   token.Claims
	conflict error // the token was sent twice
	wasRead  bool  // since takeConflict
}

func (b *bearer) claim(name string) any {
	if !b.verified {
		text, err := b.config.field.Read(b.request)
		if scheme, rest, ok := strings.Cut(text, " "); ok && strings.EqualFold(scheme, "Bearer") {
			text = strings.TrimSpace(rest)
		}
		b.verified, b.conflict, b.claims = true, err, b.config.verifier.Verify(text)
	}
	b.wasRead = true
	return b.claims.Get(name)
}

// takeConflict returns an error if a claim of an ambiguous token was read since the last call.
func (b *bearer) takeConflict() error {
	if b == nil || !b.wasRead {
		return nil
	}
	b.wasRead = false
	return b.conflict
}
