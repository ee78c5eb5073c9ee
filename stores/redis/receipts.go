package redis

// A call that takes or gives back slots or reservations leaves a receipt in
// Redis: its number and its reply. If the reply is lost, the receipt tells
// whether the call has run, so that it is neither dropped nor repeated.

import (
	"context"
	"crypto/rand"
	_ "embed" // for the Lua
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

//go:embed receipt.lua
var receiptLua string

const (
	receiptLife = 30 * time.Second // as in driver.lua

	// A receipt is asked for this long. A frozen server writes it only when it thaws.
	recoveryPatience = 5 * time.Minute
	maxRecoveries    = 16384
)

// receipt is where a call's receipt is kept, and how it starts.
type receipt struct{ key, number string }

// sender has one round trip under way at a time, so each of its receipts can replace the one before.
type sender struct {
	id    string
	count uint64
}

// senders are those that are not in use.
type senders struct {
	mu   sync.Mutex
	idle []*sender
}

// get returns a sender for one round trip, or nil if no request needs a receipt.
func (s *senders) get(requests []*request) (next *sender) {
	if !slices.ContainsFunc(requests, (*request).needsReceipt) {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := len(s.idle) - 1; last >= 0 {
		next, s.idle = s.idle[last], s.idle[:last]
	} else {
		next = &sender{id: rand.Text()[:16]}
	}
	next.count++
	return next
}

// put takes a sender back, unless one of its receipts may still be needed.
func (s *senders) put(used *sender, calls ...*call) {
	if used == nil || slices.ContainsFunc(calls, func(c *call) bool { return inDoubt(c.cmd.Err()) }) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.idle = append(s.idle, used)
}

// inDoubt reports whether an error leaves open if its call has run.
func inDoubt(err error) bool {
	return err != nil && !errors.Is(err, errConnClosed) && !errors.Is(err, errUnsaved) && !isNotReady(err) && !wroteNothing(err) &&
		!isMoved(err) && !isCrossSlot(err) && !goredis.IsTryAgainError(err) &&
		!goredis.HasErrorPrefix(err, "NOSCRIPT") && !goredis.HasErrorPrefix(err, "UNDECIDED")
}

// receiptFor returns the receipt of a sender's current call on some requests.
func (s *Store) receiptFor(from *sender, requests []*request) receipt {
	if from == nil || !slices.ContainsFunc(requests, (*request).needsReceipt) {
		return receipt{}
	}
	var slot digest // one key will do, unless it must be in the client's slot
	if s.sharded.Load() {
		slot = requests[0].claims[0].digest
	}
	return receipt{
		key:    string(appendTag(nil, s.options.KeyPrefix, slot)) + receiptInfix + from.id,
		number: string(binary.LittleEndian.AppendUint64(nil, from.count)),
	}
}

// startRecovery reports whether a call's requests will be finished from its receipt.
func (s *server) startRecovery(c *call, cause error) bool {
	if c.receipt.key == "" {
		return false
	}
	if s.store.recoveries.Add(1) > maxRecoveries {
		s.store.recoveries.Add(-1)
		return false
	}
	go func() {
		defer s.store.recoveries.Add(-1)
		s.recoverCall(c, cause)
	}()
	return true
}

func (s *server) recoverCall(c *call, cause error) {
	for monotonic()-c.sent < recoveryPatience {
		reply, err := s.readReceipt(c.receipt)
		switch {
		case err == nil && reply != "":
			c.receipt = receipt{}
			s.deliver(c, reply)
			return
		case err == nil && monotonic()-c.sent < receiptLife:
			s.requeue(c.requests)
			return
		}
		for _, r := range c.requests {
			r.abandon(r.ticket, cause)
		}
		if err == nil || !sleep(s.store.ctx, downInterval) {
			break
		}
	}
	finishAll(c.requests, cause)
}

func (s *server) readReceipt(r receipt) (string, error) {
	s.lookups <- struct{}{}
	defer func() { <-s.lookups }()
	// The stopper outlives any call that is still on its way.
	cmd := goredis.NewStringCmd(s.store.ctx, "eval", receiptLua, 1, r.key, r.number, recoveryPatience.Milliseconds())
	cmd.SetFirstKeyPos(3)
	err := s.store.process(context.Background(), cmd)
	return cmd.Val(), err
}

// giveBackHeld refunds the slots and reservations of a request whose answer came
// too late. Its caller has no hold that would ever settle them.
func (s *Store) giveBackHeld(r *request) {
	for i := range r.claims {
		if c := &r.claims[i]; c.held() {
			var decision [1]engine.Decision
			c.Interpret(&r.readings[i].Reading, &decision[0])
			s.limiter.GiveBack([]engine.Claim{c.Claim}, decision[:], 0)
		}
	}
}
