package memory

import (
	"context"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

// IDOf implements [engine.Directory]. The ID is the 72 bits of the key's digest that
// the store keeps. It holds for as long as the counters do, so with a file through restarts.
func (s *Store) IDOf(key string) engine.KeyID { return idOf(s.digest(key)) }

func idOf(first uint64, second uint8) (id engine.KeyID) {
	order.PutUint64(id[:], first)
	id[8] = second
	return id
}

func (s *Store) locateID(p *engine.Policy, id engine.KeyID) place {
	s.Start()
	return placeOf(p, order.Uint64(id[:]), id[8])
}

// InspectID implements [engine.Directory]. It never fails.
func (s *Store) InspectID(_ context.Context, claim engine.Claim, id engine.KeyID) (engine.Decision, error) {
	return s.inspect(claim, s.locateID(claim.Policy, id)), nil
}

// ResetID implements [engine.Directory]. It never fails.
func (s *Store) ResetID(_ context.Context, policy *engine.Policy, id engine.KeyID) error {
	at := s.locateID(policy, id)
	shard := &s.shards[at.shard]
	shard.Lock()
	defer shard.Unlock()
	for _, id := range []cellID{at.id, at.id.ban(), at.id.tally()} {
		shard.remove(id)
	}
	return nil
}

// NameBan implements [engine.Directory]. The name is dropped and saved with the ban.
func (s *Store) NameBan(start engine.BanStart, name string) {
	at := s.locate(start.Claim.Policy, start.Claim.Key)
	shard := &s.shards[at.shard]
	shard.Lock()
	defer shard.Unlock()
	if e := shard.find(at.id.ban()); e != nil {
		shard.setName(e, name)
	}
}

// Bans implements [engine.Directory]. It never fails.
func (s *Store) Bans(_ context.Context, policies []*engine.Policy, yield func(engine.RunningBan) bool) error {
	s.Start()
	wanted := map[engine.Fingerprint]*engine.Policy{}
	for _, p := range policies {
		wanted[p.Fingerprint()] = p
	}
	for number := range s.shards {
		for _, ban := range s.shards[number].bans(uint8(number), wanted, s.clock.now()) {
			if !yield(ban) {
				return nil
			}
		}
	}
	return nil
}

func (s *shard) bans(number uint8, wanted map[engine.Fingerprint]*engine.Policy, now int64) (bans []engine.RunningBan) {
	s.Lock()
	defer s.Unlock()
	for position := range s.count {
		if e := s.at(position); e.rank == rankBan && e.a > now {
			if policy := s.shares.get(e.share).fingerprint; wanted[policy] != nil {
				bans = append(bans, engine.RunningBan{
					Policy: wanted[policy], ID: idOf(uint64(e.id.ban())^policy.High, number^uint8(policy.Low)),
					Name: s.names[e.id], Since: time.UnixMicro(e.since), Until: time.UnixMicro(e.a),
				})
			}
		}
	}
	return bans
}

var _ engine.Directory = (*Store)(nil)
