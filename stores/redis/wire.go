package redis

// A call passes its requests to driver.lua as one little-endian string, which
// Lua takes apart far faster than a list of decimal arguments. Requests in a row
// that differ only in their keys form a group, and share their terms:
//
//	group       operation, claims (1 byte each), runs (2), the terms of each claim, the runs
//	terms       algorithm, starts ban, dry run (1 each), limit, burst, window, cost,
//	            ban, need (doubles), calendar (4), linger (double)
//	run         count (1), then key and ban key (2 each) for each claim
//	adjustment  a group of one run, then tally key (2), stamp, refund, charge, settled (doubles)
//
// Keys are indexes into KEYS, and count merges identical requests. The reply has
// a verdict for each claim of a run, and more if only some of the run fit:
//
//	verdict     0 (1), count (1), then a reading in seven doubles
//	charge      count (1), reset (7), stamp (7), used (6)
//
// The second is short for an admitted claim. Any text after the last is why
// nothing was saved.
//
// Three more arguments can follow, of which any can be empty: the time of a
// test's clock; the number of the call's receipt, whose key is then the last in
// KEYS; and tables of doubles. The terms "ban" and "calendar" are offsets in those:
//
//	ban         after, memory, the number of lengths, the lengths; the offset is 0 for no ban
//	calendar    the starts of five windows

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"sync"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

type operation byte

const (
	opTake  operation = iota
	opCheck           // a Take that another Cluster slot has refused already
	opInspect
	opAdjust
)

const (
	maxRun      = math.MaxUint8
	verdictSize = 2 + 7*8
	chargeSize  = 1 + 7 + 7 + 6
)

type keyID struct {
	digest      digest
	fingerprint engine.Fingerprint
	part        part
}

// encoder is the working memory for one command.
type encoder struct {
	needs
	indexes map[keyID]uint16
	names   []byte
	ends    []int // of each name
	payload []byte

	tables []byte
	store  *Store
}

var encoders = sync.Pool{New: func() any { return &encoder{indexes: map[keyID]uint16{}} }}

// scriptCmd stops go-redis from sending a script again: it might charge twice.
type scriptCmd struct{ *goredis.StringCmd }

func (scriptCmd) NoRetry() bool { return true }

// newCall returns the one script call that serves the requests. It carries the
// script itself unless conn has done so before, and then only its hash. Both
// conn and from may be nil.
func (s *Store) newCall(requests []*request, conn *connection, from *sender) *call {
	c := &call{requests: requests, sent: monotonic(), receipt: s.receiptFor(from, requests)}
	source := conn == nil
	e := encoders.Get().(*encoder)
	defer func() {
		e.store = nil
		encoders.Put(e)
	}()
	clear(e.indexes)
	e.needs = needs{twins: e.twins[:0]}
	e.store, e.names, e.ends, e.payload, e.tables = s, e.names[:0], e.ends[:0], e.payload[:0], e.tables[:0]

	for _, r := range requests {
		source = source || r.needsSource
		e.add(r)
	}
	for rest := requests; len(rest) > 0; {
		rest = e.addGroup(rest)
	}

	if c.receipt.key != "" {
		e.names = append(e.names, c.receipt.key...)
		e.ends = append(e.ends, len(e.names))
	}

	script := s.scripts.get(&e.needs)
	if conn != nil && !conn.scripts[script] {
		source, conn.scripts[script] = true, true
	}
	args := make([]any, 0, len(e.ends)+7)
	if source {
		args = append(args, "eval", script.source, len(e.ends))
	} else {
		args = append(args, "evalsha", script.sha, len(e.ends))
	}
	names, start := string(e.names), 0
	for _, end := range e.ends {
		args, start = append(args, names[start:end]), end
	}
	args = append(args, string(e.payload))
	optional := []string{"", c.receipt.number, string(e.tables)}
	if s.options.Clock != nil {
		optional[0] = strconv.FormatInt(s.options.Clock().UnixMicro(), 10)
	}
	for len(optional) > 0 && optional[len(optional)-1] == "" {
		optional = optional[:len(optional)-1]
	}
	for _, argument := range optional {
		args = append(args, argument)
	}
	c.cmd = scriptCmd{goredis.NewStringCmd(s.ctx, args...)}
	c.cmd.SetFirstKeyPos(3)
	return c
}

// runLength returns how many requests at the front can be decided as one.
func runLength(requests []*request) int {
	first, count := requests[0], 1
	for first.op == opTake && count < min(len(requests), maxRun) &&
		requests[count].op == opTake && slices.Equal(requests[count].claims, first.claims) && !slices.ContainsFunc(first.claims, countsRefusals) {
		count++
	}
	return count
}

// countsRefusals reports whether each refusal of a claim changes what is stored.
func countsRefusals(c claim) bool { return c.Policy.BanTerms().After > 1 && c.StartsBan() }

// sameTerms reports whether two requests differ in their keys at most.
func sameTerms(a, b *request) bool {
	return a.op == b.op && slices.EqualFunc(a.claims, b.claims, func(a, b claim) bool {
		a.Key = b.Key
		return a.Claim == b.Claim
	})
}

// addGroup encodes the group at the front of some requests, and returns the others.
func (e *encoder) addGroup(requests []*request) []*request {
	first := requests[0]
	e.payload = append(e.payload, byte(first.op), byte(len(first.claims)), 0, 0)
	runsAt := len(e.payload) - 2
	for i := range first.claims {
		c := &first.claims[i]
		twin, _ := e.twinOf(c.Policy)
		e.payload = append(e.payload, byte(twin+1), bit(c.StartsBan()), bit(c.DryRun))
		e.addNumbers(c.Limit, c.Burst, c.Policy.Window(), c.Cost, e.addBanTerms(c), c.Need())
		e.payload = binary.LittleEndian.AppendUint32(e.payload, uint32(len(e.tables)+1))
		e.addNumbers(c.Policy.Linger())
		if calendar := c.Calendar(); calendar != nil {
			now := e.store.serverTime()
			for n := -1; n <= 3; n++ {
				e.tables = appendNumber(e.tables, calendar.Start(now, n))
			}
		}
	}
	var runs uint16
	for runs == 0 || len(requests) > 0 && first.op != opAdjust && sameTerms(first, requests[0]) {
		count := runLength(requests)
		e.addRun(requests[0], count)
		requests, runs = requests[count:], runs+1
	}
	binary.LittleEndian.PutUint16(e.payload[runsAt:], runs)
	return requests
}

// addBanTerms returns their offset.
func (e *encoder) addBanTerms(c *claim) int64 {
	if c.Ban() == 0 {
		return 0
	}
	offset, terms := len(e.tables)+1, c.Policy.BanTerms()
	e.tables = appendNumber(appendNumber(appendNumber(e.tables, terms.After), terms.Memory), int64(len(terms.Lengths)))
	for _, length := range terms.Lengths {
		e.tables = appendNumber(e.tables, length)
	}
	return int64(offset)
}

func (e *encoder) addRun(r *request, count int) {
	e.payload = append(e.payload, byte(count))
	for i := range r.claims {
		c, banKey := &r.claims[i], uint16(0)
		if c.Ban() > 0 {
			banKey = e.key(c, banPart)
		}
		e.addIndexes(e.key(c, counterPart), banKey)
	}
	if r.op == opAdjust {
		var tallyKey uint16
		if r.settled > 0 {
			tallyKey = e.key(&r.claims[0], tallyPart)
		}
		e.addIndexes(tallyKey)
		e.addNumbers(r.stamp, r.refund, r.charge, r.settled)
	}
}

// key returns a key's index in KEYS, and adds it if it is new.
func (e *encoder) key(c *claim, p part) uint16 {
	id := keyID{c.digest, c.Policy.Fingerprint(), p}
	index, known := e.indexes[id]
	if known {
		return index
	}
	e.addName(c, p)
	index = uint16(len(e.ends))
	e.indexes[id] = index
	if p != banPart && c.Policy.Traits().Logs {
		e.addName(c, p+pagesSuffix)
	}
	return index
}

func (e *encoder) addName(c *claim, p part) {
	e.names = appendKey(e.names, e.store.options.KeyPrefix, c.digest, c.Policy, p)
	e.ends = append(e.ends, len(e.names))
}

func (e *encoder) addIndexes(indexes ...uint16) {
	for _, index := range indexes {
		e.payload = binary.LittleEndian.AppendUint16(e.payload, index)
	}
}

func (e *encoder) addNumbers(numbers ...int64) {
	for _, number := range numbers {
		e.payload = appendNumber(e.payload, number)
	}
}

func appendNumber(to []byte, number int64) []byte {
	return binary.LittleEndian.AppendUint64(to, math.Float64bits(float64(number)))
}

func bit(set bool) byte {
	if set {
		return 1
	}
	return 0
}

// decode fills in the requests' readings. They are valid if it returns nil or errUnsaved.
func decode(reply string, requests []*request) error {
	for count := 0; len(requests) > 0; requests = requests[count:] {
		for i := range requests[0].claims {
			its, last, rest := cutVerdict(reply)
			if reply = rest; i == 0 {
				count = its // a later claim does not know what an earlier one has refused
			}
			if its < 1 || count > len(requests) {
				return errors.New("the script's reply is malformed")
			}
			for n, r := range requests[:count] {
				r.readings[i], last.BanStarted = last, 0 // the first has started it
				if last.Stamp != 0 {
					r.readings[i].Used -= int64(count-1-n) * r.claims[i].Cost
				}
			}
		}
	}
	if reply != "" {
		return fmt.Errorf("%w: %s", errUnsaved, reply)
	}
	return nil
}

// cutVerdict takes a verdict of either form off a reply. Its count is 0 if there is none.
func cutVerdict(reply string) (count int, r reading, rest string) {
	// word returns the bytes that end at an offset.
	word := func(end, size int) uint64 {
		return binary.LittleEndian.Uint64([]byte(reply[end-8:end])) >> (64 - 8*size)
	}
	switch {
	case len(reply) >= chargeSize && reply[0] != 0:
		r.Reading = engine.Reading{Reset: int64(word(8, 7)), Stamp: int64(word(15, 7)), Used: int64(word(21, 6))}
		return int(reply[0]), r, reply[chargeSize:]
	case len(reply) >= verdictSize:
		number := func(n int) int64 { return int64(math.Float64frombits(word(2+8*n, 8))) }
		r.Reading = engine.Reading{Used: number(1), Wait: number(2), Reset: number(3), BannedFor: number(4), Stamp: number(5)}
		r.steady, r.BanStarted = number(6), int32(number(7))
		return int(reply[1]), r, reply[verdictSize:]
	}
	return 0, r, reply
}
