package redis

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func TestSentinelFailoverUnderLoad(t *testing.T) {
	t.Parallel()
	primary, replica := redistest.StartPair(t)
	store := open(t, Options{Addresses: redistest.Addrs(redistest.StartSentinels(t, "main", primary)), Sentinel: "main", Timeout: 5 * time.Second})
	p := policy(t, engine.FixedWindow{}, 100)
	store.awaitAnswers(t, patient, p.Claim("key", 0))

	var admitted atomic.Int64
	underLoad(func(int64) {
		if decision, _ := store.allow(t, p.Claim("key", 1)); decision.Allowed {
			admitted.Add(1)
		}
		time.Sleep(time.Millisecond) // leaves the Sentinels a CPU
	}, func() {
		testenv.Eventually(t, "the limit is spent", func() bool { return admitted.Load() == 100 })
		primary.Do("set", "marker", 1)
		testenv.Eventually(t, "the charges are replicated", func() bool { return len(replica.Keys("marker")) == 1 })
		primary.Kill()
		store.awaitDown(t)
		testenv.Eventually(t, "the replica is promoted", func() bool { return replica.Info("role") == "master" })
		store.awaitAnswers(t, patient, p.Claim("after", 1))
	})
	testenv.Equal(t, "admitted", admitted.Load(), 100)
	testenv.Equal(t, "keys on the new primary", len(replica.Keys("*:test:*")), 2)
}

func slotOf(node *redistest.Server, key string) int {
	return int(node.Do("cluster", "keyslot", string(appendTag(nil, "", digestOf(key)))).Val().(int64))
}

func shardOf(node *redistest.Server, key string) int {
	return (slotOf(node, key)*3 + 2) / redistest.SlotCount
}

func TestReshardingUnderLoad(t *testing.T) {
	t.Parallel()
	nodes := redistest.StartCluster(t)
	store := open(t, Options{Addresses: redistest.Addrs(nodes), Cluster: true, Timeout: patient})
	limiter := engine.Limiter{Store: store, OnFailure: engine.FailClosed}
	// Two rules, one with keys that do not exist, make calls that span a slot's move.
	plain := policy(t, engine.FixedWindow{}, 1e9)
	logged, err := engine.NewPolicy(engine.PolicyConfig{Name: "log", Algorithm: engine.SlidingWindow{}, Limit: 1e9, Window: time.Hour, Ban: time.Hour})
	testenv.Check(t, err)

	var admitted [12]atomic.Int64
	underLoad(func(n int64) {
		key := fmt.Sprint("{", n%12, "}")
		claims := []engine.Claim{plain.Claim(key, 1), logged.Claim(key, 1)}
		if outcome, err := limiter.Take(t.Context(), claims, make([]engine.Decision, 2)); outcome != engine.Admitted {
			t.Error(outcome, err)
		}
		admitted[n%12].Add(1)
	}, func() {
		for i := range admitted {
			testenv.Eventually(t, "the key has a long log", func() bool { return admitted[i].Load() > 100 })
			key := fmt.Sprint("{", i, "}")
			from := shardOf(nodes[0], key)
			redistest.MoveSlot(slotOf(nodes[0], key), nodes[from], nodes[(from+1)%3], nodes)
		}
	})
	for i := range admitted {
		for _, p := range []*engine.Policy{plain, logged} {
			testenv.Equal(t, "charged", store.used(t, p, fmt.Sprint("{", i, "}")), admitted[i].Load())
		}
	}
	testenv.Equal(t, "calls were redirected", store.Retries() > 12, true)
	testenv.Equal(t, "outages", len(store.seen(Down)), 0)
}

// keysByShard returns ten keys for each of three shards.
func keysByShard(node *redistest.Server) (keys [3][]string) {
	for i := 0; len(keys[0])+len(keys[1])+len(keys[2]) < 30; i++ {
		if shard := shardOf(node, fmt.Sprint(i)); len(keys[shard]) < 10 {
			keys[shard] = append(keys[shard], fmt.Sprint(i))
		}
	}
	return keys
}

func TestDeadShardUnderLoad(t *testing.T) {
	t.Parallel()
	nodes := redistest.StartCluster(t)
	store := open(t, Options{Addresses: redistest.Addrs(nodes), Cluster: true, Timeout: 5 * time.Second})
	keys, p := keysByShard(nodes[0]), policy(t, engine.GCRA{}, 300)

	var admitted [3][10]atomic.Int64
	underLoad(func(n int64) {
		shard, i := n%3, n/3%10
		decision, err := store.allow(t, p.Claim(keys[shard][i], 1))
		if decision.Allowed {
			admitted[shard][i].Add(1)
		}
		if err != nil && shard != 2 {
			t.Error(err)
		}
	}, func() {
		testenv.Eventually(t, "traffic flows", func() bool { return admitted[2][0].Load() > 0 })
		nodes[2].Kill()
		store.awaitDown(t)
		testenv.Eventually(t, "the Cluster has noticed", func() bool {
			return strings.Contains(nodes[0].Client.ClusterNodes(t.Context()).Val(), "master,fail ")
		})
		for i := range 20 {
			testenv.Eventually(t, "the limit is spent", func() bool { return admitted[i%2][i/2].Load() >= 300 })
		}
	})
	for i := range 20 {
		testenv.Equal(t, "admitted on a live shard", admitted[i%2][i/2].Load(), 300)
	}

	// A rule on a live shard still holds beside one on the dead shard.
	limiter, other := engine.Limiter{Store: store}, policy(t, engine.FixedWindow{}, 1)
	for _, want := range []engine.Outcome{engine.Unchecked, engine.Refused} {
		got, _ := limiter.Take(t.Context(), []engine.Claim{other.Claim(keys[2][0], 1), other.Claim(keys[0][0], 1)}, make([]engine.Decision, 2))
		testenv.Equal(t, "outcome", got, want)
	}
	testenv.Equal(t, "outages reported", len(store.seen(Down)), 1)
	testenv.Equal(t, "the server named", store.seen(Down)[0].Server, nodes[2].Addr)

	nodes[2].Restart()
	store.awaitAnswers(t, patient, other.Claim(keys[2][0], 1))
}

func TestShardFailover(t *testing.T) {
	nodes, replica := redistest.StartCluster(t), redistest.StartClusterNode(t)
	replica.Do("cluster", "meet", "127.0.0.1", nodes[0].Port)
	testenv.Eventually(t, "the replica follows", func() bool { return replica.Client.ClusterReplicate(t.Context(), nodes[2].ID()).Err() == nil })
	for _, node := range nodes {
		testenv.Eventually(t, "all know the replica", func() bool { return strings.Contains(node.Client.ClusterNodes(t.Context()).Val(), "slave") })
	}
	store := open(t, Options{Addresses: redistest.Addrs(nodes[2:]), Cluster: true})
	key, p := keysByShard(nodes[0])[2][0], policy(t, engine.GCRA{}, 1)
	store.awaitAnswers(t, patient, p.Claim(key, 1))
	testenv.Eventually(t, "the charge is replicated", func() bool { return len(replica.Keys("*:test:*")) == 1 })

	nodes[2].Kill()
	store.awaitDown(t)
	testenv.Eventually(t, "the replica is promoted", func() bool { return replica.Info("role") == "master" })
	store.awaitAnswers(t, recovery, p.Claim(key, 0))
	testenv.Equal(t, "admitted", store.must(t, p.Claim(key, 1)).Allowed, false)
}

func TestClusterNodeWithoutTheOption(t *testing.T) {
	t.Parallel()
	for _, node := range redistest.StartCluster(t) {
		store, p := open(t, Options{Addresses: []string{node.Addr}}), policy(t, engine.GCRA{}, 1)
		testenv.Eventually(t, "the remedy is reported", func() bool {
			for i := range 10 {
				_, _ = store.allow(t, p.Claim(fmt.Sprint(i), 1))
			}
			events := append(store.seen(Down), store.seen(CallFailed)...)
			return len(events) > 0 && strings.Contains(events[0].Err.Error(), "set the cluster option")
		})
	}
}

func TestMovingTheProbesSlotFailsNoRequest(t *testing.T) {
	nodes := redistest.StartCluster(t)
	store := open(t, Options{Addresses: redistest.Addrs(nodes), Cluster: true, Timeout: patient, PoolSize: 1})
	p, from := policy(t, engine.GCRA{}, 1e9), shardOf(nodes[0], "0") // the survey finds a shard by this key first
	testenv.Eventually(t, "the shards are found", func() bool { store.Start(); return len(store.cluster.allServers()) == 3 })
	before, _ := store.route(digestOf("0"), 0)
	keys := keysByShard(nodes[0])[from]
	underLoad(func(n int64) {
		if _, err := store.allow(t, p.Claim(keys[n%10], 1)); err != nil {
			t.Error(err)
		}
	}, func() {
		redistest.MoveSlot(slotOf(nodes[0], "0"), nodes[from], nodes[(from+1)%3], nodes)
		testenv.Eventually(t, "the server is replaced", func() bool { return !slices.Contains(store.cluster.allServers(), before) })
	})
}

func TestShardedServerTooDistantForTwoKeysIsDown(t *testing.T) {
	proxy := redistest.StartProxy(t, redistest.StartLoneClusterNode(t).Addr)
	proxy.SetDelay(140 * time.Millisecond)
	store, p := open(t, Options{Addresses: []string{proxy.Addr}}), policy(t, engine.GCRA{}, 1e9)
	take := func() {
		_ = store.Take(t.Context(), []engine.Claim{p.Claim("a", 1), p.Claim("b", 1)}, make([]engine.Decision, 2))
	}
	testenv.Eventually(t, "it is down", func() bool { take(); return store.Health() != nil })
	for range 12 {
		take()
		testenv.Equal(t, "it is still down", store.Health() != nil, true)
	}
}

func TestClaimThatIsLikelyRefusedGoesFirstOnACluster(t *testing.T) {
	plain, tentative, never := policy(t, engine.GCRA{}, 5).Claim("a", 1), policy(t, engine.GCRA{}, 5).Claim("b", 1), policy(t, engine.GCRA{}, 5).Claim("c", 6)
	tentative.Tentative = true
	var order []int
	for _, step := range planSteps([]engine.Claim{plain, tentative, never}) {
		order = append(order, step.positions...)
	}
	testenv.Equal(t, "the order", [3]int(order), [3]int{2, 1, 0})
}
