package manual

import (
	"crypto/sha256"
	"encoding/base64"
	"slices"
	"strings"
	"time"
)

const (
	bucketCount = 1024

	// maxEnded bounds a bucket's entries that have ended. The oldest go first.
	maxEnded = 128

	// clockSlack is how long an entry outlasts its use, since the clocks of nodes differ.
	clockSlack = time.Minute

	emptyDigest = "--------"
)

// bucket is the part of the table that is stored as one text. It is immutable.
type bucket struct {
	all     []*Entry
	running map[Target][]*Entry
	text    string
	digest  string
	changes time.Time // when an entry next ends or is dropped
}

var emptyBucket = &bucket{digest: emptyDigest}

// newBucket keeps the newest entry of each slot. Nodes that have the same entries get the same text.
func newBucket(entries []*Entry, now time.Time) *bucket {
	slices.SortFunc(entries, newestFirst)
	b, seen, ended := &bucket{running: map[Target][]*Entry{}}, map[slot]bool{}, 0
	var text strings.Builder
	for _, e := range entries {
		isRepeat, changes := seen[e.slot()], e.Until
		if seen[e.slot()] = true; isRepeat {
			continue
		}
		if e.Until.After(now) {
			b.running[e.Target] = append(b.running[e.Target], e)
		} else if changes, ended = e.keep.Add(clockSlack), ended+1; !changes.After(now) || ended > maxEnded {
			continue
		}
		if b.all = append(b.all, e); b.changes.IsZero() || changes.Before(b.changes) {
			b.changes = changes
		}
		text.WriteString(e.line)
	}
	if len(b.all) == 0 {
		return emptyBucket
	}
	b.text = text.String()
	sum := sha256.Sum256([]byte(b.text))
	b.digest = base64.StdEncoding.EncodeToString(sum[:6])
	return b
}

// with returns the bucket's entries, and those of a stored text.
func (b *bucket) with(text string, number int) []*Entry {
	entries, known := slices.Clone(b.all), map[string]bool{}
	for _, e := range b.all {
		known[e.line] = true
	}
	for line := range strings.Lines(text) {
		if known[line] {
			continue
		}
		if e := decode(strings.Clone(line)); e != nil && e.bucket() == number {
			entries = append(entries, e)
		}
	}
	return entries
}
