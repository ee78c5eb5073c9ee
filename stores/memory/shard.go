package memory

import (
	"math"
	"sync"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// shard turns the engine's cells into entries and back, and keeps count of
// them. Its methods need its lock.
type shard struct {
	sync.Mutex
	table

	logs     map[cellID]weighedLog
	names    map[cellID]string // of bans
	shares   *shares
	earliest uint32   // no entry expires before this second
	unsaved  uint32   // the latest expiry of an entry that has changed since the last save
	hand     int      // where the search for a victim goes on
	_        [24]byte // to two cache lines
}

type weighedLog struct {
	log    *engine.Log
	weight int64
}

// lastSecond is the latest time that the store tells apart from an entry that never expires.
const lastSecond = math.MaxUint32 - 1

// bytesPerKey is how much of a log counts as one more key.
const bytesPerKey = 128

func (s *shard) loadRecord(at *place, p *engine.Policy, r *engine.Record) {
	at.counter = s.find(at.id)
	s.load(at.counter, &r.Counter)
	if p.Ban() > 0 {
		s.load(s.find(at.id.ban()), &r.Ban)
	}
}

// saveRecord saves the counter and the ban, and reports whether the store grew.
func (s *shard) saveRecord(at *place, c *engine.Claim, r *engine.Record, now int64, refused bool) (grew bool) {
	rank := rankOf(c, r.Counter.Used)
	if refused && r.Counter.Used > 0 {
		rank = max(rank, rankRefused)
		if at.counter != nil {
			s.setRank(at.counter, rank)
		}
	}
	grew = s.save(at.id, at.counter, c.Policy, &r.Counter, rank, now)
	if c.Policy.Ban() > 0 && r.Ban.Changed {
		if rank = rankBan; r.Ban.A <= now {
			rank = rankWarned
		}
		grew = s.save(at.id.ban(), s.find(at.id.ban()), c.Policy, &r.Ban, rank, now) || grew
	}
	return grew
}

func (s *shard) load(e *entry, cell *engine.Cell) {
	if e == nil {
		*cell = engine.Cell{}
		return
	}
	cell.A, cell.B, cell.C, cell.D, cell.Since, cell.Changed = e.a, e.b, e.c, e.d, e.since, false
	if e.flags&hasLog != 0 { // otherwise save has left it nil
		cell.Log = s.logs[e.id].log
	}
}

// save writes a changed cell to e, which is nil for a new key. It reports
// whether the store grew.
func (s *shard) save(id cellID, e *entry, p *engine.Policy, cell *engine.Cell, rank rank, now int64) (grew bool) {
	log := cell.Log
	if log != nil {
		cell.Log = nil // the cell goes back to a pool
	}
	switch {
	case !cell.Changed:
		return false
	case cell.Expires <= now:
		s.remove(id)
		return false
	case e == nil:
		e, grew = s.add(id, p.Fingerprint(), p, rank), true
	}
	e.a, e.b, e.c, e.d, e.since = cell.A, cell.B, cell.C, cell.D, cell.Since
	expires := uint32(min((cell.Expires+999_999)/1_000_000, lastSecond+1))
	if latest := max(e.expires, expires); latest > s.unsaved {
		s.unsaved = latest
	}
	if e.expires = expires; expires < s.earliest {
		s.earliest = expires
	}
	s.setRank(e, rank)
	if log != nil || e.flags&hasLog != 0 {
		grew = s.setLog(e, log) || grew
	}
	return grew
}

// add inserts a blank entry. p is nil while only the policy's fingerprint is known.
func (s *shard) add(id cellID, policy engine.Fingerprint, p *engine.Policy, rank rank) *entry {
	e := s.insert(id)
	e.share, e.rank = s.shares.add(policy, p), rank
	share := s.shares.get(e.share)
	e.flags = share.nextGeneration()
	share.classes[rank.class()].Add(1)
	return e
}

// restore puts a saved entry back. It takes the lock itself.
func (s *shard) restore(saved *entry, policy engine.Fingerprint, log *engine.Log, name string) {
	s.Lock()
	defer s.Unlock()
	s.remove(saved.id)
	e := s.add(saved.id, policy, nil, saved.rank)
	saved.share, saved.flags = e.share, e.flags
	*e, s.earliest = *saved, min(s.earliest, saved.expires)
	if log != nil {
		s.setLog(e, log)
	}
	if name != "" {
		s.setName(e, name)
	}
}

func (s *shard) setName(e *entry, name string) {
	if s.names == nil {
		s.names = map[cellID]string{}
	}
	s.names[e.id] = name
}

func (s *shard) setLog(e *entry, log *engine.Log) (grew bool) {
	id, after := e.id, weighedLog{}
	before := s.logs[id]
	if e.flags &^= hasLog; log != nil {
		e.flags |= hasLog
		after = weighedLog{log, int64(log.Bytes() / bytesPerKey)}
	}
	switch {
	case after == before:
		return false
	case log == nil && len(s.logs) == 1:
		s.logs = nil // a map keeps its size
	case log == nil:
		delete(s.logs, id)
	case s.logs == nil:
		s.logs = map[cellID]weighedLog{id: after}
	default:
		s.logs[id] = after
	}
	s.shares.addWeight(e.share, after.weight-before.weight)
	return after.weight > before.weight
}

func (s *shard) setRank(e *entry, rank rank) {
	if e.rank == rank {
		return
	}
	if e.rank.class() != rank.class() {
		classes := &s.shares.get(e.share).classes
		classes[e.rank.class()].Add(-1)
		classes[rank.class()].Add(1)
	}
	e.rank = rank
}

func (s *shard) remove(id cellID) {
	e, slot := s.search(id)
	if e == nil {
		return
	}
	if e.flags&hasLog != 0 {
		s.setLog(e, nil)
	}
	if e.rank >= rankBan {
		if delete(s.names, id); len(s.names) == 0 {
			s.names = nil // a map keeps its size
		}
	}
	s.shares.get(e.share).classes[e.rank.class()].Add(-1)
	s.shares.addWeight(e.share, -1)
	s.unsaved = max(s.unsaved, e.expires)
	s.delete(slot)
}
