package manual

import (
	"cmp"
	"encoding/hex"
	"encoding/json"
	"hash/fnv"
	"net/netip"
	"strings"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// Target is whom an entry is for: a network, or else the key with an ID.
type Target struct {
	Network netip.Prefix
	ID      engine.KeyID
}

// bucket must give the same number on every node and in every release.
func (t Target) bucket() int {
	bytes := t.ID
	if t.Network.IsValid() {
		bytes = t.Network.Addr().As16()
	}
	hash := fnv.New32a()
	_, _ = hash.Write(bytes[:]) // it never fails
	sum := hash.Sum32()
	return int((sum>>16 ^ sum) % bucketCount)
}

// Unlimited is the limit of an override that lets everything pass.
const Unlimited = -1

// Entry is a ban or an override. One that has ended stays for a while, so that
// an earlier entry for the same target and rule cannot come back from another node.
type Entry struct {
	Target
	Rule     string // "" for every rule
	Override bool
	Limit    int64 // of an override

	Source, Name string // of the key, safe to show
	Since, Until time.Time

	keep time.Time // when the longest of its predecessors would have ended
	line string    // as it is stored, with any fields of later releases
}

// stored is an entry's JSON. Times are Unix microseconds.
type stored struct {
	Network netip.Prefix `json:"network,omitzero"`
	ID      string       `json:"id,omitempty"` // in hex
	Rule    string       `json:"rule,omitempty"`
	Limit   *int64       `json:"limit,omitempty"`
	Source  string       `json:"source,omitempty"`
	Name    string       `json:"name,omitempty"`
	Since   int64        `json:"since"`
	Until   int64        `json:"until"`
	Keep    int64        `json:"keep"`
}

func (e *Entry) encode() string {
	s := stored{Network: e.Network, Rule: e.Rule, Source: e.Source, Name: e.Name, Since: e.Since.UnixMicro(), Until: e.Until.UnixMicro(), Keep: e.keep.UnixMicro()}
	if !e.Network.IsValid() {
		s.ID = hex.EncodeToString(e.ID[:])
	}
	if e.Override {
		s.Limit = &e.Limit
	}
	line, _ := json.Marshal(s) // strings and numbers always encode
	return string(line) + "\n"
}

// decode returns nil for a line that is no entry.
func decode(line string) *Entry {
	var s stored
	if json.Unmarshal([]byte(line), &s) != nil || !strings.HasSuffix(line, "\n") {
		return nil
	}
	e := &Entry{
		Target: Target{Network: s.Network}, Rule: s.Rule, Source: s.Source, Name: s.Name,
		Since: time.UnixMicro(s.Since), Until: time.UnixMicro(s.Until), keep: time.UnixMicro(s.Keep), line: line,
	}
	if s.Limit != nil {
		e.Override, e.Limit = true, *s.Limit
	}
	if id, _ := hex.DecodeString(s.ID); len(id) == len(e.ID) {
		e.ID = engine.KeyID(id)
	} else if !s.Network.IsValid() {
		return nil
	}
	return e
}

// slot is what two entries must share for one to replace the other.
type slot struct {
	Target
	rule     string
	override bool
}

func (e *Entry) slot() slot { return slot{e.Target, e.Rule, e.Override} }

// newestFirst gives every node the same order.
func newestFirst(a, b *Entry) int {
	return cmp.Or(b.Since.Compare(a.Since), strings.Compare(a.line, b.line))
}
