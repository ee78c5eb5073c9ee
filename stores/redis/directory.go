package redis

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/binary"
	"strings"
	"sync"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

const (
	// scanCount is how many keys one SCAN looks at, which takes Redis under a millisecond.
	scanCount = 1000

	// maxNaming bounds the names that are on their way to Redis.
	maxNaming = 1024
)

// IDOf implements [engine.Directory]. The ID is the digest in the names of the key's Redis keys.
func (*Store) IDOf(key string) engine.KeyID { return digestOf(key) }

// InspectID implements [engine.Directory].
func (s *Store) InspectID(ctx context.Context, claim engine.Claim, id engine.KeyID) (d engine.Decision, _ error) {
	r := newRequest(ctx, opInspect, s.options.Timeout)
	defer r.release()
	r.add(&claim)
	r.claims[0].digest = id
	if err := s.do(r); err != nil {
		return d, err
	}
	claim.Interpret(&r.readings[0].Reading, &d)
	return d, nil
}

// ResetID implements [engine.Directory].
func (s *Store) ResetID(ctx context.Context, policy *engine.Policy, id engine.KeyID) error {
	defer s.refusals.forget(policy, id) // afterwards, or a flood would be remembered again in between
	args := []any{"unlink"}
	for _, name := range recordKeys(s.options.KeyPrefix, id, policy) {
		args = append(args, name)
	}
	return s.process(ctx, goredis.NewIntCmd(ctx, args...))
}

// NameBan implements [engine.Directory]. It waits for [Options.Timeout] at most.
// A ban whose name does not arrive is listed by its ID.
func (s *Store) NameBan(start engine.BanStart, name string) {
	if s.naming.Add(1) > maxNaming {
		s.naming.Add(-1)
		return
	}
	key := string(appendKey(nil, s.options.KeyPrefix, digestOf(start.Claim.Key), start.Claim.Policy, namePart))
	ctx, sent := context.WithCancel(s.ctx)
	go func() {
		defer s.naming.Add(-1)
		defer sent()
		_ = s.process(ctx, goredis.NewStatusCmd(ctx, "set", key, name, "px", start.Length.Milliseconds()+1))
	}()
	sleep(ctx, s.options.Timeout)
}

// Bans implements [engine.Directory]. It scans the keys of every primary in small steps.
func (s *Store) Bans(ctx context.Context, policies []*engine.Policy, yield func(engine.RunningBan) bool) error {
	l := &listing{store: s, policies: map[string]*engine.Policy{}, seen: map[string]bool{}, yield: yield}
	for _, p := range policies {
		l.policies[p.ID()] = p
	}
	if s.cluster != nil {
		return s.cluster.client.ForEachMaster(ctx, l.scan)
	}
	return l.scan(ctx, s.client.(*goredis.Client))
}

// listing is one call of Bans.
type listing struct {
	store    *Store
	policies map[string]*engine.Policy // by ID

	mu      sync.Mutex
	seen    map[string]bool // a scan can find a key twice
	yield   func(engine.RunningBan) bool
	stopped bool
}

var globEscaper = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`)

func (l *listing) scan(ctx context.Context, server *goredis.Client) error {
	start := l.store.options.KeyPrefix + ":" + formatVersion + ":{"
	for cursor, goesOn := uint64(0), true; goesOn; goesOn = goesOn && cursor != 0 {
		step, cancel := context.WithTimeout(ctx, l.store.options.dialTimeout()+l.store.options.Timeout)
		keys, next, err := server.Scan(step, cursor, globEscaper.Replace(start)+"*"+string(banPart), scanCount).Result()
		if cursor = next; err == nil {
			goesOn, err = l.read(step, server, start, keys)
		}
		if cancel(); err != nil {
			return err
		}
	}
	return nil
}

// read yields the running bans among some keys, and reports whether to go on.
func (l *listing) read(ctx context.Context, server *goredis.Client, start string, keys []string) (bool, error) {
	if len(keys) == 0 {
		return true, nil
	}
	// One MGET for all of them would span slots.
	pipeline, values := l.store.client.Pipeline(), make([]*goredis.SliceCmd, len(keys))
	for i, key := range keys {
		values[i] = pipeline.MGet(ctx, key, strings.TrimSuffix(key, string(banPart))+string(namePart))
	}
	now, err := server.Time(ctx).Result()
	if clock := l.store.options.Clock; clock != nil {
		now = clock()
	}
	if _, failure := pipeline.Exec(ctx); err != nil || failure != nil {
		return false, cmp.Or(err, failure)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, key := range keys {
		if ban, ok := l.parse(key[len(start):], values[i].Val()); ok && ban.Until.After(now) && !l.seen[key] && !l.stopped {
			l.seen[key], l.stopped = true, !l.yield(ban)
		}
	}
	return !l.stopped, nil
}

// parse reads a ban's cell and name. cells.lua describes a cell.
func (l *listing) parse(keyFromDigest string, values []any) (ban engine.RunningBan, ok bool) {
	encoded, policy, _ := strings.Cut(strings.TrimSuffix(keyFromDigest, string(banPart)), "}:")
	id, _ := base64.RawURLEncoding.DecodeString(encoded) // a foreign key has none of this length
	cell, _ := values[0].(string)
	if ban.Policy = l.policies[policy]; ban.Policy == nil || len(id) != len(ban.ID) || len(cell) != 44 {
		return ban, false
	}
	word := func(n int) int64 { return int64(binary.LittleEndian.Uint64([]byte(cell[7*n:])) & (1<<56 - 1)) }
	ban.ID, ban.Until = engine.KeyID(id), time.UnixMicro(word(0))
	if ban.Name, _ = values[1].(string); word(4) != 0 {
		ban.Since = time.UnixMicro(word(4))
	}
	return ban, true
}

var _ engine.Directory = (*Store)(nil)
