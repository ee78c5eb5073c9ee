package placeholder

import (
	"cmp"
	"strings"
	"sync"
)

// otherServersNames are what people bring along for the client's address.
var otherServersNames = map[string]bool{"remote_ip": true, "remote_addr": true, "client_addr": true}

var nearMisses sync.Map // a large config repeats its placeholders

// NearMiss returns the shorthand of Caddy's that is one typing mistake from a
// placeholder's name, as in "{remote_host}" for "remote_hots", or else "".
func NearMiss(name string) string {
	if first, _, _ := strings.Cut(name, "."); first == "http" || first == "jwt" || first == "body" || first == "env" || first == "file" || len(name) > 64 {
		return ""
	}
	if otherServersNames[name] {
		return "{client_ip}"
	}
	if meant, known := nearMisses.Load(name); known {
		return meant.(string)
	}
	meant := cmp.Or(shorthandNear(strings.ToLower(name), ""), shorthandNearPrefix(name))
	nearMisses.Store(name, meant)
	return meant
}

// shorthandNearPrefix finds {header.X} for {headers.X}. Short prefixes are too alike to tell.
func shorthandNearPrefix(name string) string {
	prefix, rest, dotted := strings.Cut(name, ".")
	meant := shorthandNear(strings.ToLower(prefix), ".x")
	if !dotted || len(meant) < len("{vars.x}") {
		return ""
	}
	return strings.TrimSuffix(meant, "x}") + rest + "}"
}

// shorthandNear tries each word that is one edit away, since Caddy does not list its shorthands.
func shorthandNear(word, suffix string) string {
	candidates := []string{word}
	for i := range len(word) + 1 {
		head, tail := word[:i], word[i:]
		if len(tail) > 1 {
			candidates = append(candidates, head+tail[1:2]+tail[:1]+tail[2:])
		}
		for _, letter := range append(strings.Split("abcdefghijklmnopqrstuvwxyz_", ""), "") {
			candidates = append(candidates, head+letter+tail, head+letter+tail[min(1, len(tail)):])
		}
	}
	for _, candidate := range candidates {
		if braced := "{" + candidate + suffix + "}"; expand(braced) != braced && strings.Count(braced, ".") == strings.Count(suffix, ".") {
			return braced
		}
	}
	return ""
}
