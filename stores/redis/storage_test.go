package redis

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/storetest"
)

// fill leaves every kind of key for the client "secret-key", and returns the policies.
func fill(t testing.TB, store *observed, clock *storetest.Clock) (policies []*engine.Policy) {
	limiter := engine.Limiter{Store: store}
	for _, algorithm := range algorithms {
		config := engine.PolicyConfig{Name: "api", Algorithm: algorithm, Limit: 41}
		if !algorithm.Traits().Leases {
			config.Window, config.Ban = time.Hour, time.Minute
		}
		p, err := engine.NewPolicy(config)
		testenv.Check(t, err)
		policies = append(policies, p)
		for range 41 {
			clock.Advance(time.Millisecond)
			claim := p.Claim("secret-key", 1)
			if decision := store.must(t, claim); !p.Leases() {
				testenv.Check(t, limiter.Hold(claim, decision).Settle(t.Context(), 1))
			}
		}
	}
	return policies
}

func dump(t *testing.T, server *redistest.Server) string {
	var lines []string
	for _, key := range server.Keys("*:api:*") {
		if !strings.HasSuffix(key, pagesSuffix) {
			lines = append(lines, fmt.Sprintf("%s %x\n", key, server.Do("get", key).Val()))
			continue
		}
		for field, page := range server.Client.HGetAll(t.Context(), key).Val() {
			lines = append(lines, fmt.Sprintf("%s %x %s\n", key, page, field))
		}
	}
	slices.Sort(lines)
	return strings.Join(lines, "")
}

// The fixture is what a release has stored in users' servers. A later format
// needs a fixture of its own, and must still read this one.
func TestStoredFormatV1(t *testing.T) {
	var clock storetest.Clock
	server := redistest.Start(t)
	store := open(t, Options{Addresses: []string{server.Addr}, Clock: clock.Now, Timeout: patient})
	policies := fill(t, store, &clock)
	fixture, err := os.ReadFile("testdata/format-v1.txt")
	testenv.Check(t, err)
	// A ban's number and its start stand in words that the release left at zero, and so change the check.
	written := regexp.MustCompile(`(:ban \w{14})010{40}\w{14}(\w{12})\w{6}`).ReplaceAllString(dump(t, server), "$1 $2")
	testenv.Equal(t, "what is written", written, regexp.MustCompile(`(:ban \w{14})0{56}(\w{12})\w{6}`).ReplaceAllString(string(fixture), "$1 $2"))
	testenv.Equal(t, "the client's key is stored", strings.Contains(string(fixture), "secret-key"), false)

	server.Do("flushall")
	for line := range strings.Lines(string(fixture)) {
		fields := strings.Fields(line)
		value, _ := hex.DecodeString(fields[1])
		if len(fields) == 2 {
			server.Do("set", fields[0], value)
		} else {
			server.Do("hset", fields[0], fields[2], value)
		}
	}
	listed := 0
	testenv.Check(t, store.Bans(t.Context(), policies, func(ban engine.RunningBan) bool {
		listed++
		return ban.ID == store.IDOf("secret-key") && ban.Since.IsZero()
	}))
	testenv.Equal(t, "bans listed", listed, 5)
	for _, p := range policies {
		decision := store.must(t, p.Claim("secret-key", 1))
		testenv.Equal(t, p.ID()+" used", decision.Used, 41)
		testenv.Equal(t, p.ID()+" is banned", decision.BannedFor > 0, !p.Leases())
		testenv.Check(t, store.Reset(t.Context(), p, "secret-key"))
	}
	testenv.Equal(t, "left after resets", dump(t, server), "")
}

func TestEveryKeyExpires(t *testing.T) {
	server := redistest.Start(t)
	store := open(t, Options{Addresses: []string{server.Addr}, Timeout: patient})
	var policies []*engine.Policy
	for _, algorithm := range algorithms[:5] {
		p, err := engine.NewPolicy(engine.PolicyConfig{Name: "api", Algorithm: algorithm, Limit: 200, Window: 500 * time.Millisecond, Ban: 100 * time.Millisecond})
		testenv.Check(t, err)
		policies = append(policies, p)
	}
	const immortal = `for _, key in ipairs(redis.call('KEYS', '*')) do if redis.call('PTTL', key) == -1 then return key end end return ''`
	var requests atomic.Int64
	underLoad(func(n int64) {
		limiter, claim := engine.Limiter{Store: store}, policies[n%5].Claim(fmt.Sprint(n%3), 1)
		decision, _ := store.allow(t, claim)
		_ = limiter.Hold(claim, decision).Settle(t.Context(), n%4)
		requests.Add(1)
	}, func() {
		for requests.Load() < 5000 {
			testenv.Equal(t, "a key without an expiry", server.Do("eval", immortal, 0).Val().(string), "")
		}
	})
	testenv.Eventually(t, "all keys have expired", func() bool { return len(server.Keys("*:api:*")) == 0 })
}

func TestFreeAndRefusedRequestsStoreNothing(t *testing.T) {
	server := redistest.Start(t)
	store := open(t, Options{Addresses: []string{server.Addr}, Timeout: patient})
	for _, algorithm := range algorithms {
		store.must(t, policy(t, algorithm, 1).Claim("free", 0))
		store.must(t, policy(t, algorithm, 1).Claim("too large", 2))
	}
	testenv.Equal(t, "keys", len(server.Keys("*:test:*")), 0)
}

func TestForeignValuesReadAsNewKeys(t *testing.T) {
	var clock storetest.Clock
	server := redistest.Start(t)
	store := open(t, Options{Addresses: []string{server.Addr}, Clock: clock.Now, Timeout: patient})
	for _, command := range [][]any{{"set", "17"}, {"set", strings.Repeat("x", 44)}, {"rpush", "x"}, {"hset", "0", "x"}} {
		policies := fill(t, store, &clock)
		for _, key := range server.Keys("*:api:*") {
			server.Do("del", key)
			server.Do(append([]any{command[0], key}, command[1:]...)...)
		}
		fill(t, store, &clock)
		for _, p := range policies {
			testenv.Equal(t, p.ID()+" used", store.used(t, p, "secret-key"), 41)
		}
		server.Do("flushall")
	}
}

// FuzzStoredState overwrites one of a client's keys, with a check that passes if sealed.
func FuzzStoredState(f *testing.F) {
	var clock storetest.Clock
	server := redistest.Start(f)
	store := open(f, Options{Addresses: []string{server.Addr}, Clock: clock.Now, Timeout: 5 * time.Second})
	policies := fill(f, store, &clock)
	for algorithm := range uint8(len(policies)) {
		for key, name := range recordKeys(DefaultKeyPrefix, digestOf("secret-key"), policies[algorithm]) {
			f.Add(algorithm, uint8(key), true, []byte(server.Client.Get(f.Context(), name).Val()))
			f.Add(algorithm, uint8(key), true, slices.Repeat([]byte{0x1f}, 44+14+2*14))
		}
	}
	f.Fuzz(func(t *testing.T, algorithm, key uint8, sealed bool, value []byte) {
		p := policies[int(algorithm)%len(policies)]
		if sealed && len(value) >= 44 {
			sum := 0.0
			for word := range 5 {
				sum += float64(binary.LittleEndian.Uint64(value[7*word:]) << 8 >> 8)
			}
			sum += float64(binary.LittleEndian.Uint64(value[35:]) << 16 >> 16)
			value = slices.Concat(value[:41], binary.LittleEndian.AppendUint64(nil, uint64(sum+float64(len(value))))[:3], value[44:])
		}
		testenv.Check(t, server.Client.FlushAll(t.Context()).Err())
		name := recordKeys(DefaultKeyPrefix, digestOf("victim"), p)[key%5]
		testenv.Check(t, server.Client.Set(t.Context(), name, value, 0).Err())

		// The victim's request shares a call with a bystander's.
		batch := []*request{newRequest(t.Context(), opTake, patient), newRequest(t.Context(), opAdjust, patient), newRequest(t.Context(), opTake, patient)}
		for i, key := range []string{"victim", "victim", "bystander"} {
			claim := p.Claim(key, 1)
			batch[i].add(&claim)
			batch[i].stamp, batch[i].refund, batch[i].charge, batch[i].settled = clock.Now().UnixMicro(), 1, 1, min(p.Ban(), 1)
		}
		conn, err := store.only.pool.takeOrDial()
		testenv.Check(t, err)
		store.only.send(conn, slices.Clone(batch))
		for i, r := range batch {
			if err := r.wait(); err != nil && (i == 2 || !sealed) {
				t.Fatalf("request %d: %v", i, err)
			}
		}
		testenv.Equal(t, "the bystander's units", store.used(t, p, "bystander"), 1)
	})
}

func TestRefundsDoNotGrowALog(t *testing.T) {
	for _, inFlight := range []int{1, 100} {
		var clock storetest.Clock
		server := redistest.Start(t)
		store := open(t, Options{Addresses: []string{server.Addr}, Clock: clock.Now, Timeout: patient})
		limiter, claim := engine.Limiter{Store: store}, policy(t, engine.SlidingWindow{}, int64(4+inFlight)).Claim("key", 1)
		var holds []*engine.Hold
		for i := range 2000 {
			clock.Advance(time.Millisecond)
			if decision := store.must(t, claim); i >= 4 {
				holds = append(holds, limiter.Hold(claim, decision))
			}
			if len(holds) == inFlight {
				testenv.Check(t, holds[0].Settle(t.Context(), 0))
				holds = holds[1:]
			}
		}
		testenv.Equal(t, "used", store.used(t, claim.Policy, "key"), int64(3+inFlight))
		names := recordKeys(DefaultKeyPrefix, digestOf("key"), claim.Policy)
		pages := server.Do("hlen", names[1]).Val().(int64)
		testenv.Equal(t, fmt.Sprint(pages, " older pages are few"), pages <= int64(4+2*inFlight)/32, true)
		testenv.Equal(t, "the pages never expire", server.Do("pttl", names[1]).Val().(int64) == -1, false)
	}
}
