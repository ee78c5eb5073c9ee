package ratelimit

import (
	"cmp"
	"encoding/json"
	"regexp"
	"strings"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

// Window is a duration, or one of the words `day`, `week`, `month` and `year`.
type Window struct {
	Duration Duration
	Period   engine.Period
}

// periodLike is what people write when they mean a period, such as 1w, 1mo or monthly.
var periodLike = map[engine.Period]*regexp.Regexp{
	engine.Day:   regexp.MustCompile(`(?i)^(\d*days?|daily)$`),
	engine.Week:  regexp.MustCompile(`(?i)^(\d*(w|wk|weeks?)|weekly)$`),
	engine.Month: regexp.MustCompile(`(?i)^(\d*(mo|mon|months?)|monthly)$`),
	engine.Year:  regexp.MustCompile(`(?i)^(\d*(y|yr|years?)|yearly|annual(ly)?)$`),
}

func parseWindow(option, text string) (w Window, err error) {
	for period, like := range periodLike {
		if strings.EqualFold(text, period.String()) {
			return Window{Period: period}, nil
		}
		if like.MatchString(text) {
			return w, syntax.Mistakef(option, "%q is unknown: write %s for one calendar %[2]s, or a number of days such as 7d", text, period)
		}
	}
	w.Duration, err = syntax.ParseDuration(option, text)
	return w, err
}

// MarshalJSON implements json.Marshaler.
func (w Window) MarshalJSON() ([]byte, error) {
	if w.Period != 0 {
		return json.Marshal(w.Period.String())
	}
	return json.Marshal(w.Duration)
}

// UnmarshalJSON implements json.Unmarshaler.
func (w *Window) UnmarshalJSON(data []byte) (err error) {
	if data[0] != '"' {
		return w.Duration.UnmarshalJSON(data)
	}
	*w, err = parseWindow("window", syntax.Text(data))
	return err
}

// Setting is a zone or a reset day. In JSON it is the value itself, or an
// object with a placeholder that gives the value for each request.
type Setting struct {
	// One placeholder, such as `{jwt.zoneinfo}`.
	Placeholder string `json:"placeholder"`

	// The fixed value or, with a placeholder, the value to use when the
	// placeholder's is missing or not valid.
	Value string `json:"fallback"`
}

func parseSetting(option, first, fallback string) (*Setting, error) {
	switch varies := strings.Contains(first, "{"); {
	case varies && fallback == "":
		return nil, syntax.Mistakef(option, "%s needs a fallback for when its value is missing: write it after the placeholder, "+
			`or in JSON {"placeholder": %[1]q, "fallback": ...}`, first)
	case varies:
		return &Setting{first, fallback}, nil
	case fallback != "":
		return nil, syntax.Mistakef(option, "takes one value, or a placeholder and then its fallback")
	}
	return &Setting{Value: first}, nil
}

// MarshalJSON implements json.Marshaler.
func (s Setting) MarshalJSON() ([]byte, error) {
	if s.Placeholder == "" {
		return json.Marshal(s.Value)
	}
	type plain Setting
	return json.Marshal(plain(s))
}

// UnmarshalJSON implements json.Unmarshaler.
func (s *Setting) UnmarshalJSON(data []byte) error {
	first, fallback, err := decodeWithFallback(data)
	if err != nil {
		return err
	}
	parsed, err := parseSetting("timezone or reset_day", first, fallback)
	if err == nil {
		*s = *parsed
	}
	return err
}

// calendar returns the rule's calendar under its fallbacks, and notes its placeholders.
func (c *ruleCompiler) calendar() (calendar engine.Calendar, err error) {
	zone, day := cmp.Or(c.config.Timezone, &Setting{Value: "UTC"}), c.config.ResetDay
	switch calendar.Period = c.config.Window.Period; {
	case calendar.Period == 0 && c.config.Timezone != nil:
		return calendar, syntax.Mistakef("timezone", "needs a window that follows the calendar: write window day, week, month or year")
	case calendar.Period <= engine.Day && day != nil:
		return calendar, syntax.Mistakef("reset_day", "needs window week, month or year")
	case calendar.Period == 0:
		return calendar, nil
	}
	if calendar.Zone, err = rules.ParseZone(zone.Value); err != nil {
		return calendar, syntax.Mistakef("timezone", "%v", err)
	}
	if c.rule.Zone, err = c.value("timezone", &Amount{Placeholder: zone.Placeholder}); err != nil || day == nil {
		return calendar, err
	}
	if calendar.ResetDay, err = rules.ParseResetDay(calendar.Period, day.Value); err != nil {
		return calendar, syntax.Mistakef("reset_day", "%v", err)
	}
	c.rule.ResetDay, err = c.value("reset_day", &Amount{Placeholder: day.Placeholder})
	return calendar, err
}
