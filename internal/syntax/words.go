// Package syntax reads configuration as people type it, and says what to write
// when it cannot.
package syntax

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var separators = strings.NewReplacer("-", "", "_", "")

// Fold makes words equal that differ only in letter case, - and _.
func Fold(word string) string {
	return separators.Replace(strings.ToLower(word))
}

// Choose returns the word of a fixed set that was meant.
func Choose(option, word string, choices ...string) (string, error) {
	for _, choice := range choices {
		if Fold(choice) == Fold(word) {
			return choice, nil
		}
	}
	return "", Mistakef(option, "%s is unknown: write %s", Quote(word), OneOf(choices))
}

// IsName reports whether a word can stand as it is in headers, labels and Redis keys.
var IsName = regexp.MustCompile(`^[A-Za-z0-9_.:/-]{1,64}$`).MatchString

// Quote quotes a word for an error, unless it may be a misplaced URL or password.
func Quote(word string) string {
	if strings.Contains(word, "://") || strings.ContainsAny(word, "@=") {
		return "(a word that may hold a secret)"
	}
	return strconv.Quote(word)
}

// OneOf lists words as "a, b or c".
func OneOf(words []string) string {
	if last := len(words) - 1; last > 0 {
		return strings.Join(words[:last], ", ") + " or " + words[last]
	}
	return strings.Join(words, "")
}

// Mistake is an error in one option. It lets the Caddyfile adapter name the line.
type Mistake struct {
	Option, Problem string
}

func (m *Mistake) Error() string { return m.Option + " " + m.Problem }

// Mistakef returns a [Mistake] that reads as the option followed by the problem.
func Mistakef(option, format string, args ...any) error {
	return &Mistake{option, fmt.Sprintf(format, args...)}
}

// foreignWords are those of mholt/caddy-ratelimit, folded, with what to write instead.
var foreignWords = map[string]string{
	"zone":           "write rule <name> { ... }",
	"ratelimits":     `write "rules", a list of objects with a "name"`,
	"events":         "write limit <n>",
	"maxevents":      `write "limit"`,
	"distributed":    "declare a redis backend in the global options",
	"storage":        "declare a redis backend in the global options",
	"readinterval":   "remove it: Redis decides each request",
	"writeinterval":  "remove it: Redis decides each request",
	"purgeage":       "remove it: keys expire by themselves",
	"sweepinterval":  "remove it: keys expire by themselves",
	"jitter":         "remove it: Retry-After is exact",
	"disablemetrics": "remove it: no metric has a label for each key",
	"ipv4prefix":     "write it in a block after the key, as in key ip { ... }",
	"ipv6prefix":     "write it in a block after the key, as in key ip { ... }",
}

// homes tell where options belong that people write in another block, folded.
var homes = map[string]string{
	"backend": handlerHome, "onfailure": handlerHome, "headers": handlerHome, "exempt": handlerHome,
	"rejectbody": handlerHome, "logkey": handlerHome, "jwt": handlerHome, "clientip": handlerHome, "usage": handlerHome,
	"maxbody": handlerHome,
	"limit":   ruleHome, "window": ruleHome, "algorithm": ruleHome, "key": ruleHome, "wait": ruleHome, "timezone": ruleHome,
	"url": backendHome, "timeout": backendHome, "maxkeys": backendHome, "persist": backendHome,
}

const (
	handlerHome = "a site's ratelimit_engine, beside its rules"
	ruleHome    = "a rule of a site's ratelimit_engine"
	backendHome = "a backend of the global ratelimit_engine options"
)

// foreign returns an answer to a word of another block, of nginx or of mholt/caddy-ratelimit, or nil.
func foreign(word string) error {
	if home, known := homes[Fold(word)]; known {
		return Mistakef(word, "is in the wrong place: it belongs in %s", home)
	}
	if slices.Contains([]string{"rate", "delay", "nodelay"}, Fold(word)) {
		return Mistakef(word, "is a word of nginx: write limit and window with algorithm gcra, burst for the requests that pass at once, and wait to pace further ones")
	}
	remedy, known := foreignWords[Fold(word)]
	if !known {
		return nil
	}
	return Mistakef(word, "is a word of mholt/caddy-ratelimit: %s. Two defaults differ too: "+
		"write algorithm sliding_window for its sliding log, and key global for its one bucket when there is no key", remedy)
}
