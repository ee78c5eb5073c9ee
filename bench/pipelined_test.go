package bench

import (
	"strconv"
	"testing"

	"github.com/redis/rueidis"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

var counterScript = rueidis.NewLuaScript(`
local used = redis.call('INCR', KEYS[1])
if used == 1 then redis.call('EXPIRE', KEYS[1], 3600) end
return used`)

// pipelinedPeers are the least that a fixed window can be, on a client that
// pipelines by itself. INCREX is among them if the server has it.
func pipelinedPeers(b *testing.B, server *redistest.Server) []limiter {
	// One connection is rueidis's fastest setting on two cores.
	client, err := rueidis.NewClient(rueidis.ClientOption{InitAddress: []string{server.Addr}, PipelineMultiplex: -1, DisableCache: true})
	testenv.Check(b, err)
	b.Cleanup(client.Close)
	peers := []limiter{{"rueidis, a Lua counter", peer, func(q quota) decide {
		return func(key string) (bool, error) {
			used, err := counterScript.Exec(ctx, client, []string{"lua:" + key}, nil).AsInt64()
			return used <= int64(q.capacity), err
		}
	}}}
	if known, _ := server.Do("command", "info", "increx").Slice(); known[0] == nil {
		return peers
	}
	return append(peers, limiter{"rueidis, INCREX", peer, func(q quota) decide {
		capacity := strconv.Itoa(q.capacity)
		return func(key string) (bool, error) {
			command := client.B().Arbitrary("INCREX").Keys("increx:"+key).Args("UBOUND", capacity, "EX", "3600", "ENX").Build()
			reply, err := client.Do(ctx, command).AsIntSlice()
			return err == nil && reply[1] == 1, err
		}
	}})
}
