package meter

import (
	"bytes"
	"math"
	"strings"

	"github.com/go-faster/jx"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/jsonpath"
)

// counter reads a cost from the JSON of a response.
type counter interface {
	// mayCount is false for a line that surely has nothing to read. It is far quicker than read.
	mayCount(line []byte) bool

	// read takes a whole response, or one event of a stream. afterDocument may be nil.
	read(d *jx.Decoder, afterDocument func())

	// reading is the count so far.
	reading(kind Kind, s *progress) Reading
}

// progress is how far a response has got.
type progress struct {
	events int64 // of a stream
	ended  bool  // the last event, or the end of a whole document, has passed
}

// readUnits reads a number, rounded up. ok is false for any other value.
func readUnits(d *jx.Decoder) (units int64, ok bool, _ error) {
	if d.Next() != jx.Number {
		return 0, false, d.Skip()
	}
	number, err := d.Float64()
	return int64(math.Ceil(min(number, engine.MaxUnits))), err == nil && number >= 0, err
}

// number counts the number at a path. The documents of a batch add up, and a later event replaces an earlier one.
type number struct {
	set   *jsonpath.Set
	name  []byte // the last on the path that is not a position
	units int64
	found bool
}

func newNumber(s Source) *number {
	names := strings.Split(strings.TrimRight(s.Path, "0123456789."), ".")
	return &number{set: s.set, name: []byte(names[len(names)-1])}
}

func (n *number) mayCount(line []byte) bool { return bytes.Contains(line, n.name) }

func (n *number) read(d *jx.Decoder, afterDocument func()) {
	var sum int64
	_ = n.set.Walk(d, &jsonpath.Visitor{Document: afterDocument, Found: func(_ int, d *jx.Decoder) error { // what came before a fault still counts
		units, ok, err := readUnits(d)
		if ok {
			sum = min(sum+units, engine.MaxUnits)
			n.units, n.found = sum, true
		}
		return err
	}})
}

func (n *number) reading(_ Kind, p *progress) Reading {
	return Reading{Units: n.units, Found: n.found, Final: n.found && p.ended, Least: n.units}
}
