package rules

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/hint"
)

// Value is a number of units: a fixed one, or a placeholder's for each request.
type Value struct {
	Units       int64  // for a limit or a burst with a placeholder, the fallback
	Placeholder string // its full name, without braces
	Written     string // the placeholder as the config has it
}

// Varies reports whether the value has a placeholder.
func (v *Value) Varies() bool { return v.Placeholder != "" }

func (v *Value) String() string {
	if v.Varies() {
		return fmt.Sprintf("{%s} %d", v.Placeholder, v.Units)
	}
	return fmt.Sprint(v.Units)
}

// lookUp returns the text of a value's placeholder.
func (r *Rule) lookUp(v *Value, replacer *caddy.Replacer) string {
	text, known := replacer.GetString(v.Placeholder)
	// reverse_proxy sets its placeholders only once it has a response.
	if !known && !strings.HasPrefix(v.Placeholder, "http.reverse_proxy.") {
		hint.Once(r.Logger, "nothing had set this placeholder of a cost, a limit or a calendar, so its default applies", v.Placeholder,
			"check its spelling; a response header is {http.response.header.Name}")
	}
	return text
}

// parse reads the text of a limit, a burst or a final cost, which the operator's own side sets.
func (r *Rule) parse(v *Value, text string) (int64, bool) {
	units, ok := parseUnits(text)
	if !ok && text != "" {
		hint.Once(r.Logger, "this placeholder's value is not a whole number, so the fallback or the reserved cost applies",
			r.Name+" {"+v.Placeholder+"}", "give it digits only", zap.String("value", text[:min(len(text), 32)]))
	}
	return units, ok
}

// parseUnits reads a whole number from a request or a response. One that is too
// large for an int64 comes back as the largest.
func parseUnits(text string) (int64, bool) {
	text = strings.TrimSpace(text)
	if text == "" || strings.Trim(text, "0123456789") != "" {
		return 0, false
	}
	units, _ := strconv.ParseInt(text, 10, 64)
	return units, true
}
