package rules

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
	_ "time/tzdata" // for images without zone files

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/hint"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

var (
	// zoneName keeps a client's text from naming any other file.
	zoneName = regexp.MustCompile(`^[a-z][a-z0-9_+-]{0,19}(/[a-z][a-z0-9_+-]{0,19}){0,2}$`)

	zoneWord = regexp.MustCompile(`[a-z]+`)

	// irregularWords are those of zone names that have not just a capital at the start.
	irregularWords = strings.Fields(`au es of ACT BajaNorte BajaSur CDT CET CHAT ComodRivadavia CST DeNoronha DumontDUrville EasterIsland
		EDT EET EST GB GMT HST IN LHI McMurdo MDT MET MST NSW NZ PDT PRC PST ROC ROK SU UCT US UTC WET`)

	zones sync.Map // *time.Location by name in lower case. Only real ones, so it is bounded.
)

// ParseZone reads an IANA name in any letter case.
func ParseZone(name string) (*time.Location, error) {
	folded := strings.ToLower(strings.TrimSpace(name))
	if zone, known := zones.Load(folded); known {
		return zone.(*time.Location), nil
	}
	if zoneName.MatchString(folded) && !strings.HasPrefix(folded, "local") { // nodes differ in their own zone
		for _, spelling := range []string{name, zoneWord.ReplaceAllStringFunc(folded, capitalize)} {
			if zone, err := time.LoadLocation(spelling); err == nil {
				zones.Store(folded, zone)
				return zone, nil
			}
		}
	}
	return nil, fmt.Errorf("%s is unknown: write an IANA name such as Europe/Berlin, America/New_York or UTC", syntax.Quote(name))
}

func capitalize(word string) string {
	if at := slices.IndexFunc(irregularWords, func(irregular string) bool { return strings.EqualFold(irregular, word) }); at >= 0 {
		return irregularWords[at]
	}
	return strings.ToUpper(word[:1]) + word[1:]
}

// ParseResetDay reads a weekday for a week, and otherwise a day of the month.
func ParseResetDay(period engine.Period, text string) (int, error) {
	if text = strings.TrimSpace(text); period != engine.Week {
		if day, _ := parseUnits(text); day >= 1 && day <= 31 {
			return int(day), nil
		}
		return 0, fmt.Errorf("%s is no day of a month: write a number from 1 to 31", syntax.Quote(text))
	}
	for day := 1; day <= 7; day++ {
		if name := time.Weekday(day % 7).String(); strings.EqualFold(text, name) || strings.EqualFold(text, name[:3]) {
			return day, nil
		}
	}
	return 0, fmt.Errorf("%s is no day of a week: write one such as monday or sunday", syntax.Quote(text))
}

// setCalendar gives claims the request's own zone and reset day.
func (r *Rule) setCalendar(claims []engine.Claim, replacer *caddy.Replacer) {
	calendar := r.Policy.Config().Calendar
	zone := setting(r, &r.Zone, replacer, calendar.Zone, ParseZone)
	day := setting(r, &r.ResetDay, replacer, calendar.ResetDay, func(text string) (int, error) { return ParseResetDay(calendar.Period, text) })
	for i := range claims {
		_ = claims[i].SetCalendar(zone, day) // both have been checked
	}
}

func setting[T *time.Location | int](r *Rule, v *Value, replacer *caddy.Replacer, fallback T, parse func(string) (T, error)) T {
	if !v.Varies() {
		return fallback
	}
	text := r.lookUp(v, replacer)
	if text == "" {
		return fallback
	}
	value, err := parse(text[:min(len(text), 64)])
	if err != nil {
		hint.Once(r.Logger, "this placeholder's value is no zone or reset day, so the fallback applies", r.Name+" {"+v.Placeholder+"}", "see the error", zap.Error(err))
		return fallback
	}
	return value
}

// WindowText returns the window as a config has it, or "" if the rule has none.
func (r *Rule) WindowText() string {
	switch config := r.Policy.Config(); {
	case config.Calendar.Period != 0:
		return config.Calendar.Period.String()
	case config.Window != 0:
		return syntax.FormatDuration(config.Window)
	}
	return ""
}
