package replay

import (
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/spool"
)

// demand is all that clients have asked of a rule, whether or not they got it. It
// can be played again under other limits, far quicker than the requests.
type demand struct {
	clients []client
	numbers map[string]int // of the clients, by key

	events    spool.File
	record    [eventSize]byte // saves an allocation for each
	slots     int             // for the costs that are open at one time
	freeSlots []int
}

// event is a claim, or the end of one whose cost was open.
type event struct {
	kind         eventKind
	time, units  int64
	client, slot int
}

type eventKind uint8

const (
	plainClaim eventKind = iota
	openClaim
	settled
	estimated // settled without a known cost
)

const eventSize = 1 + 8 + 8 + 4 + 4

var order = binary.LittleEndian

func (d *demand) numberOf(r *http.Request, rule *rules.Rule, claim *engine.Claim) int {
	number, known := d.numbers[claim.Key]
	if !known {
		c := client{key: strings.Clone(claim.Key), rule: rule, calendar: claim.Calendar(), scale: 1}
		if rules.IsPreflight(r) && !rule.Limit.Varies() {
			c.scale = max(1, claim.Limit/rule.Limit.Units)
		}
		number, d.clients = len(d.clients), append(d.clients, c)
		d.numbers[c.key] = number
	}
	return number
}

func (d *demand) add(e event) {
	record := &d.record
	record[0] = byte(e.kind)
	order.PutUint64(record[1:], uint64(e.time))
	order.PutUint64(record[9:], uint64(e.units))
	order.PutUint32(record[17:], uint32(e.client))
	order.PutUint32(record[21:], uint32(e.slot))
	d.events.Append(record[:])
}

// take returns the slot by which an open claim is settled.
func (d *demand) take(now int64, client int, claim *engine.Claim, isOpen bool) (slot int) {
	e := event{kind: plainClaim, time: now, units: claim.Cost, client: client}
	if last := len(d.freeSlots) - 1; isOpen && last >= 0 {
		e.kind, e.slot, d.freeSlots = openClaim, d.freeSlots[last], d.freeSlots[:last]
	} else if isOpen {
		e.kind, e.slot, d.slots = openClaim, d.slots, d.slots+1
	}
	d.add(e)
	return e.slot
}

func (d *demand) settle(now int64, client, slot int, final int64, known bool) {
	e := event{kind: settled, time: now, units: min(final, engine.MaxUnits), client: client, slot: slot}
	if !known {
		e.kind = estimated
	}
	d.add(e)
	d.clients[client].lastEvent, d.freeSlots = now, append(d.freeSlots, slot)
}

func (d *demand) each(use func(event)) error {
	if err := d.events.Flush(); err != nil || d.events.Size() == 0 {
		return err
	}
	reader, block := d.events.Reader(0, d.events.Size()), make([]byte, 4096*eventSize)
	for {
		n, err := io.ReadFull(reader, block)
		for rest := block[:n]; len(rest) >= eventSize; rest = rest[eventSize:] {
			use(event{eventKind(rest[0]), int64(order.Uint64(rest[1:])), int64(order.Uint64(rest[9:])), int(order.Uint32(rest[17:])), int(order.Uint32(rest[21:]))})
		}
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}
