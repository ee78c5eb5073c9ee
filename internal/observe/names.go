package observe

import (
	"cmp"
	"encoding/base64"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

const (
	idPrefix = "id:"
	shortID  = 9 // the bytes of the memory store's IDs

	longestName = 64 // in bytes, before escapes
)

// FormatID returns the text by which commands know a key, or "" for the zero ID.
func FormatID(id engine.KeyID) string {
	bytes := id[:]
	if strings.Trim(string(id[shortID:]), "\x00") == "" {
		bytes = id[:shortID]
	}
	if id == (engine.KeyID{}) {
		return ""
	}
	return idPrefix + base64.RawURLEncoding.EncodeToString(bytes)
}

// ParseID is the inverse of [FormatID].
func ParseID(text string) (id engine.KeyID, ok bool) {
	encoded, isID := strings.CutPrefix(text, idPrefix)
	bytes, _ := base64.RawURLEncoding.DecodeString(encoded) // the comparison finds any fault
	copy(id[:], bytes)
	return id, isID && FormatID(id) == text
}

// BanName returns the name to keep beside a ban. In the store that stands in during an outage
// the key has another ID, which operators should not meet, so there the name carries its own.
func BanName(c Client, local bool) string {
	if local {
		return c.Name + "\n" + FormatID(c.ID)
	}
	return c.Name
}

// ReadBanName returns a ban's client, and the ID that its key has in its rule's own backend.
func ReadBanName(ban engine.RunningBan) (name, id string) {
	name, id, _ = strings.Cut(ban.Name, "\n")
	return name, cmp.Or(id, FormatID(ban.ID))
}

// Shown returns the start of a client's text, which a terminal will print and not obey.
func Shown(text string) string {
	if len(text) > longestName {
		return Printable(strings.ToValidUTF8(text[:longestName], "")) + "..."
	}
	return Printable(strings.Clone(text)) // so that it keeps no request in memory
}

// Printable escapes control characters, and all else that is not plainly visible.
func Printable(text string) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return text
	}
	return strconv.Quote(text)
}

// Masked shows a quarter of a secret at most, and never over four bytes at each end.
func Masked(secret string) string {
	each := min(len(secret)/8, 4)
	return Printable(strings.ToValidUTF8(secret[:each]+"***"+secret[len(secret)-each:], ""))
}
