package memory

import (
	"math"
	"sync"
	"sync/atomic"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// census counts what all shards hold.
type census struct {
	weight  atomic.Int64
	classes [classCount]atomic.Int64
}

// shard turns the engine's cells into entries and back, and keeps count of
// them. Its methods need its lock.
type shard struct {
	sync.Mutex
	table

	logs     map[cellID]weighedLog
	census   *census
	classes  [classCount]int32
	earliest uint32 // no entry expires before this second
	hand     int    // where the search for a victim goes on
	_        [16]byte
}

type weighedLog struct {
	log    *engine.Log
	weight int64
}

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
	grew = s.save(at.id, at.counter, &r.Counter, rank, now)
	if c.Policy.Ban() > 0 && r.Ban.Changed {
		grew = s.save(at.id.ban(), s.find(at.id.ban()), &r.Ban, rankProtected, now) || grew
	}
	return grew
}

func (s *shard) load(e *entry, cell *engine.Cell) {
	if e == nil {
		*cell = engine.Cell{}
		return
	}
	cell.A, cell.B, cell.C, cell.D, cell.Since, cell.Changed = e.a, e.b, e.c, e.d, e.since, false
	if e.hasLog { // otherwise save has left it nil
		cell.Log = s.logs[e.id()].log
	}
}

// save writes a changed cell to e, which is nil for a new key. It reports
// whether the store grew.
func (s *shard) save(id cellID, e *entry, cell *engine.Cell, rank rank, now int64) (grew bool) {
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
		e, grew = s.insert(id), true
		e.rank = rank
		s.enrol(rank, 1)
		s.census.weight.Add(1)
	}
	e.a, e.b, e.c, e.d, e.since = cell.A, cell.B, cell.C, cell.D, cell.Since
	e.expires = uint32(min((cell.Expires+999_999)/1_000_000, math.MaxUint32))
	if e.expires < s.earliest {
		s.earliest = e.expires
	}
	s.setRank(e, rank)
	if log != nil || e.hasLog {
		grew = s.setLog(e, log) || grew
	}
	return grew
}

func (s *shard) setLog(e *entry, log *engine.Log) (grew bool) {
	id, after := e.id(), weighedLog{}
	before := s.logs[id]
	if e.hasLog = log != nil; e.hasLog {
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
	s.census.weight.Add(after.weight - before.weight)
	return after.weight > before.weight
}

func (s *shard) setRank(e *entry, rank rank) {
	if e.rank == rank {
		return
	}
	if e.rank.class() != rank.class() {
		s.enrol(e.rank, -1)
		s.enrol(rank, 1)
	}
	e.rank = rank
}

func (s *shard) enrol(rank rank, change int32) {
	s.classes[rank.class()] += change
	s.census.classes[rank.class()].Add(int64(change))
}

func (s *shard) remove(id cellID) {
	e, slot := s.search(id)
	if e == nil {
		return
	}
	if e.hasLog {
		s.setLog(e, nil)
	}
	s.enrol(e.rank, -1)
	s.census.weight.Add(-1)
	s.delete(slot)
}
