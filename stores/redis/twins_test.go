package redis

import (
	"fmt"
	"math"
	"math/big"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/storetest"
)

// trace plays the same random operations on the Go driver and on the Lua one.
type trace struct {
	*testing.T
	*rand.Rand
	clock    storetest.Clock
	inGo     engine.Store
	inLua    *Store
	policies []*engine.Policy
	charges  []engine.Adjustment
}

// upTo favours no order of magnitude.
func upTo(random *rand.Rand, most int64) int64 {
	return min(most, int64(math.Pow(float64(most+1), random.Float64())))
}

func newTrace(t *testing.T, server *redistest.Server, seed uint64, algorithm engine.Algorithm) *trace {
	tr := &trace{T: t, Rand: rand.New(rand.NewPCG(seed, 7))}
	inGo := memory.New(memory.Options{Clock: tr.clock.Now})
	t.Cleanup(func() { _ = inGo.Close() })
	tr.inGo = inGo
	tr.inLua = open(t, Options{Addresses: []string{server.Addr}, KeyPrefix: t.Name(), Clock: tr.clock.Now, Timeout: patient}).Store

	window := max(engine.MinWindow, time.Duration(upTo(tr.Rand, engine.MaxWindow.Microseconds()))*time.Microsecond)
	for i, algorithm := range []engine.Algorithm{algorithm, algorithms[tr.IntN(len(algorithms))]} {
		config := engine.PolicyConfig{Name: fmt.Sprint(i), Algorithm: algorithm, Limit: upTo(tr.Rand, engine.MaxUnits)}
		if !algorithm.Traits().Leases {
			config.Window = window
			if seed%2 == 0 {
				config.Ban = max(engine.MinWindow, window/8)
			}
			if seed%4 == 0 {
				config.LaterBans, config.BanAfter = []time.Duration{max(engine.MinWindow, window/3), window}, tr.Int64N(4)
			}
		}
		p, err := engine.NewPolicy(config)
		testenv.Check(t, err)
		tr.policies = append(tr.policies, p)
	}
	return tr
}

func (tr *trace) claim(p *engine.Policy) engine.Claim {
	claim := p.Claim(fmt.Sprint(tr.IntN(2)), 0)
	if tr.IntN(10) == 0 {
		claim.SetQuota(upTo(tr.Rand, 3*claim.Limit)-int64(tr.IntN(2)), upTo(tr.Rand, 3*claim.Limit))
	}
	claim.Cost = upTo(tr.Rand, claim.Burst+2) - 1
	claim.Reserve, claim.DryRun = tr.IntN(3) == 0, tr.IntN(8) == 0
	if tr.IntN(30) == 0 {
		claim.SetUnlimited()
	}
	return claim
}

// take sends a batch to Lua in one call, and the same requests to Go one by one.
func (tr *trace) take() {
	var batch []*request
	var claims [][]engine.Claim
	for range 1 + tr.IntN(3) {
		these := []engine.Claim{tr.claim(tr.policies[0]), tr.claim(tr.policies[1])}[:1+tr.IntN(2)]
		for range upTo(tr.Rand, 4) {
			r := newRequest(tr.Context(), opTake, 0)
			for i := range these {
				r.add(&these[i])
			}
			batch, claims = append(batch, r), append(claims, these)
		}
	}
	cmd := tr.inLua.newCall(batch, nil, nil).cmd
	testenv.Check(tr, tr.inLua.client.Process(tr.Context(), cmd))
	testenv.Check(tr, decode(cmd.Val(), batch))

	for n, these := range claims {
		decisions := make([]engine.Decision, len(these))
		testenv.Check(tr, tr.inGo.Take(tr.Context(), these, decisions))
		for i, want := range decisions {
			var got engine.Decision
			these[i].Interpret(&batch[n].readings[i].Reading, &got)
			if n+1 < len(batch) && slices.Equal(batch[n].claims, batch[n+1].claims) && got.Stamp != 0 {
				got.ResetAfter = want.ResetAfter // merged requests all get that of the last
			}
			testenv.Equal(tr, fmt.Sprintf("%s %+v", these[i].Policy.ID(), these[i]), got, want)
			if want.Allowed && !engine.Refuses(these, decisions) {
				tr.charges = append(tr.charges, engine.Adjustment{Claim: these[i], Stamp: want.Stamp})
			}
		}
	}
}

func (tr *trace) adjust() {
	at := len(tr.charges) - int(upTo(tr.Rand, int64(len(tr.charges))))
	a := tr.charges[at]
	tr.charges = slices.Delete(tr.charges, at, at+1)
	a.Refund = min(tr.Int64N(2*a.Claim.Cost+1), a.Claim.Cost)
	if tr.IntN(3) == 0 {
		a.Charge = upTo(tr.Rand, min(engine.MaxUnits, a.Claim.Burst))
	}
	a.Settled = a.Claim.Cost - a.Refund + a.Charge
	var bans [2]int32
	a.BanStarted = &bans[0]
	want, err := tr.inGo.Adjust(tr.Context(), a)
	testenv.Check(tr, err)
	a.BanStarted = &bans[1]
	got, err := tr.inLua.Adjust(tr.Context(), a)
	testenv.Check(tr, err)
	testenv.Equal(tr, "stamp", got, want)
	testenv.Equal(tr, "the ban that it starts", bans[1], bans[0])
	tr.inspect(a.Claim)
}

func (tr *trace) inspect(claim engine.Claim) {
	want, err := tr.inGo.Inspect(tr.Context(), claim)
	testenv.Check(tr, err)
	got, err := tr.inLua.Inspect(tr.Context(), claim)
	testenv.Check(tr, err)
	testenv.Equal(tr, fmt.Sprintf("inspecting %s %+v", claim.Policy.ID(), claim), got, want)
}

func (tr *trace) play(steps int, stride int64) {
	for range steps {
		tr.clock.Advance(time.Duration(upTo(tr.Rand, stride+1)-1) * time.Microsecond)
		switch choice := tr.IntN(400); {
		case choice == 0:
			testenv.Check(tr, tr.inGo.Reset(tr.Context(), tr.policies[0], "0"))
			testenv.Check(tr, tr.inLua.Reset(tr.Context(), tr.policies[0], "0"))
		case choice < 40:
			tr.inspect(tr.claim(tr.policies[0]))
		case choice < 140 && len(tr.charges) > 0:
			tr.adjust()
		default:
			tr.take()
		}
	}
}

func TestTwinsAgree(t *testing.T) {
	server := redistest.Start(t)
	for _, algorithm := range algorithms {
		for seed := range uint64(10) {
			t.Run(fmt.Sprint(algorithm.Traits().Name, "/", seed), func(t *testing.T) {
				tr := newTrace(t, server, seed, algorithm)
				tr.play(150, tr.policies[0].Window())
				tr.play(250, tr.policies[0].Window()/30)
			})
		}
	}
}

func TestTwinsAgreeOnLongLogs(t *testing.T) {
	server := redistest.Start(t)
	tr := newTrace(t, server, 1, engine.SlidingWindow{})
	p, err := engine.NewPolicy(engine.PolicyConfig{Name: "long", Algorithm: engine.SlidingWindow{}, Limit: 3000, Window: time.Second})
	testenv.Check(t, err)
	for step := range 4000 {
		tr.clock.Advance(time.Duration(tr.IntN(2000)) * time.Microsecond)
		claim, want, got := []engine.Claim{p.Claim("key", tr.Int64N(7))}, make([]engine.Decision, 1), make([]engine.Decision, 1)
		testenv.Check(t, tr.inGo.Take(t.Context(), claim, want))
		testenv.Check(t, tr.inLua.Take(t.Context(), claim, got))
		testenv.Equal(t, "decision", got[0], want[0])
		if want[0].Stamp != 0 {
			tr.charges = append(tr.charges, engine.Adjustment{Claim: p.Claim("key", claim[0].Cost), Stamp: want[0].Stamp})
			tr.charges[len(tr.charges)-1].Claim.Burst = 3 // keeps excesses small
		}
		if step%5 >= 3 && len(tr.charges) > 0 {
			tr.adjust()
			tr.inspect(p.Claim("key", tr.Int64N(3000)))
		}
	}
	pages := server.Do("hlen", server.Keys("*:log")[0]).Val().(int64)
	if pages < 10 || pages > 40 {
		t.Fatalf("%d pages for a log of about a thousand entries", pages)
	}
}

func TestLuaMulDivIsExact(t *testing.T) {
	const horizon = 3153600000000000
	server, random := redistest.Start(t), rand.New(rand.NewPCG(5, 6))
	source := preludeLua + mulDivLua + `
		local results = {}
		for i = 3, #ARGV, 4 do
		  results[#results + 1] = string.format('%d %d', muldiv(ARGV[i] + 0, ARGV[i + 1] + 0, ARGV[i + 2] + 0, ARGV[i + 3] + 0))
		end
		return results`
	args, want := []any{"eval", source, 0, "", 0}, []string(nil)
	for i := range 20_000 {
		a, b, d := upTo(random, horizon), upTo(random, 4*engine.MaxUnits), upTo(random, engine.MaxWindow.Microseconds())
		c := random.Int64N(2 * d)
		product := new(big.Int).Mul(big.NewInt(a), big.NewInt(b))
		if i%2 == 0 { // on or just short of a multiple, where rounding would tip the quotient
			c = 2*d - new(big.Int).Mod(product, big.NewInt(d)).Int64() - random.Int64N(2)
		}
		quotient, remainder := product.DivMod(product.Add(product, big.NewInt(c)), big.NewInt(d), new(big.Int))
		if quotient.Cmp(big.NewInt(horizon)) >= 0 {
			quotient, remainder = big.NewInt(horizon), new(big.Int)
		}
		args, want = append(args, a, b, c, d), append(want, fmt.Sprint(quotient, remainder))
	}
	got, err := server.Do(args...).StringSlice()
	testenv.Check(t, err)
	for i := range want {
		testenv.Equal(t, fmt.Sprint(args[5+4*i:9+4*i]), got[i], want[i])
	}
}
