package redis

import (
	"encoding/base64"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// formatVersion covers the names of keys and what cells.lua, log.lua and the
// algorithms store under them.
const formatVersion = "v1"

// digest stands for a client's key, which never reaches Redis.
type digest = engine.KeyID

func digestOf(key string) digest { return engine.DigestOf(key) }

// part is the suffix that tells the keys of one record apart.
type part string

const (
	counterPart part = ""
	banPart     part = ":ban"
	namePart    part = ":ban:name"
	tallyPart   part = ":settled"
	pagesSuffix      = ":log"
)

// receiptInfix stands where a policy's ID would. No rule can have this name.
const receiptInfix = ":(receipt):"

// appendTag appends the start of a key's name. The braces put all keys of one
// client in one Cluster slot.
func appendTag(name []byte, prefix string, d digest) []byte {
	name = append(append(name, prefix...), ":"+formatVersion+":{"...)
	return append(base64.RawURLEncoding.AppendEncode(name, d[:]), '}')
}

// appendKey appends a name such as "ratelimit:v1:{digest}:api:gcra:1m0s".
func appendKey(name []byte, prefix string, d digest, policy *engine.Policy, p part) []byte {
	return append(append(append(appendTag(name, prefix, d), ':'), policy.ID()...), p...)
}

// recordKeys returns the name of every key that a record can have.
func recordKeys(prefix string, d digest, policy *engine.Policy) []string {
	var names []string
	for _, p := range []part{counterPart, counterPart + pagesSuffix, banPart, namePart, tallyPart, tallyPart + pagesSuffix} {
		names = append(names, string(appendKey(nil, prefix, d, policy, p)))
	}
	return names
}
