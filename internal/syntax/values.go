package syntax

import (
	"errors"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/dustin/go-humanize"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Whole parses a whole number that is not negative.
func Whole(option, text string) (int64, error) {
	number, err := strconv.ParseUint(text, 10, 63)
	switch {
	case err == nil:
		return int64(number), nil
	case errors.Is(err, strconv.ErrRange):
		return 0, Mistakef(option, "%s is too large", text)
	case option == "limit" && Fold(text) == "unlimited":
		return 0, Mistakef(option, "can be unlimited only as the value of a placeholder: write a number here, as in limit {quota} 100")
	case option == "limit" && strings.Contains(text, "/"):
		return 0, Mistakef(option, "%s is not a whole number: write the window apart, as in limit 100 and window 1m", Quote(text))
	}
	return 0, Mistakef(option, "%s is not a whole number: write digits only", Quote(text))
}

// Size parses a number of bytes such as 10GB or 1.5 MiB. It needs the B, since 1m is more likely a minute.
func Size(text string) (int64, bool) {
	text = strings.TrimSpace(text)
	if !strings.HasSuffix(text, "B") && !strings.HasSuffix(text, "b") || strings.Contains(text, ",") {
		return 0, false
	}
	size, err := humanize.ParseBytes(text)
	return int64(min(size, math.MaxInt64)), err == nil
}

// Units parses a whole number, or a [Size].
func Units(option, text string) (int64, error) {
	if size, ok := Size(text); ok {
		return size, nil
	}
	if _, err := humanize.ParseBytes(text); err == nil && strings.ContainsAny(text, "KMGTBb") {
		return 0, Mistakef(option, "%s is not a whole number: write digits only, or a size such as 10GB or 1.5MiB", Quote(text))
	}
	return Whole(option, text)
}

// ParseDuration parses a positive duration in any letter case.
func ParseDuration(option, text string) (Duration, error) {
	duration, err := caddy.ParseDuration(strings.ToLower(text))
	_, notBare := strconv.ParseUint(text, 10, 64)
	switch {
	case strings.HasSuffix(text, "M"):
		return 0, Mistakef(option, "%q could be minutes or months: write m for minutes, d for days, or month for a calendar window", text)
	case err == nil && duration > 0:
		return Duration(duration), nil
	case err == nil:
		return 0, Mistakef(option, "%q is not positive: write a duration such as 1m", text)
	case notBare == nil:
		return 0, Mistakef(option, "%s has no unit: add ms, s, m, h or d", text)
	}
	return 0, Mistakef(option, "%s is not a duration: write a number and ms, s, m, h or d, as in 1m or 7d", Quote(text))
}

// FormatDuration writes a duration in the largest unit that keeps it whole.
func FormatDuration(d time.Duration) string {
	for _, unit := range []struct {
		size time.Duration
		name string
	}{{24 * time.Hour, "d"}, {time.Hour, "h"}, {time.Minute, "m"}, {time.Second, "s"}, {time.Millisecond, "ms"}} {
		if d%unit.size == 0 && d != 0 {
			return strconv.FormatInt(int64(d/unit.size), 10) + unit.name
		}
	}
	return d.String()
}

// Decode honours a byte order mark, and leaves text without one as it is.
func Decode(text string) string {
	decoded, _, _ := transform.String(unicode.BOMOverride(transform.Nop), text)
	return decoded
}
