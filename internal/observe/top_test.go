package observe

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/storetest"
)

type plainNames struct{}

func (plainNames) ClientOf(key string) Client { return Client{Name: Shown(key)} }

func TestTopFindsTheHeaviestInAFlood(t *testing.T) {
	for _, minutes := range []int{1, 5} {
		var clock storetest.Clock
		top, truth := Top{Clock: &clock}, map[string]int64{}
		zipf := rand.NewZipf(rand.New(rand.NewPCG(1, 2)), 1.1, 1, 10_000)
		before := testenv.LiveHeap()
		for i := range 1_000_000 {
			if top.Add(Units, strconv.Itoa(i), 1, plainNames{}); i%5 == 0 {
				key := fmt.Sprint("regular ", zipf.Uint64())
				top.Add(Units, key, 1, plainNames{})
				truth[key]++
			}
			if i%200_000 == 199_999 && minutes > 1 {
				clock.Advance(time.Minute)
			}
		}
		testenv.Equal(t, "it takes under 3 MB", testenv.LiveHeap()-before < 3e6, true)

		counts, unlisted := top.Counts()
		slices.SortFunc(counts, func(a, b *Count) int { return cmp.Compare(b.Least[Units], a.Least[Units]) })
		heaviest := slices.SortedFunc(maps.Keys(truth), func(a, b string) int { return cmp.Compare(truth[b], truth[a]) })
		for rank, c := range counts {
			actual := max(truth[c.Name], 1)
			testenv.Equal(t, c.Name+" is within its error", c.Least[Units] <= actual && actual <= c.Least[Units]+c.Error[Units], true)
			if delete(truth, c.Name); rank < 10 {
				testenv.Equal(t, "the client at its rank", c.Name, heaviest[rank])
			}
		}
		testenv.Equal(t, "the others are within theirs, which is small", slices.Max(slices.Collect(maps.Values(truth))) <= unlisted[Units] && unlisted[Units] < 500, true)
	}
}

func TestTopIsExactForFewClientsAndForgets(t *testing.T) {
	var clock storetest.Clock
	top := Top{Clock: &clock}
	describe := func() string {
		counts, unlisted := top.Counts()
		var texts []string
		for _, c := range counts {
			texts = append(texts, fmt.Sprint(c.Name, c.Least, c.Error))
		}
		return fmt.Sprint(slices.Sorted(slices.Values(texts)), unlisted)
	}
	top.Add(Units, "a", 5, plainNames{})
	clock.Advance(5 * time.Minute)
	top.Add(Units, "a", 1, plainNames{})
	top.Add(Refusals, "b", 1, plainNames{})
	testenv.Equal(t, "after five minutes", describe(), "[a[6 0] [0 0] b[0 1] [0 0]] [0 0]")
	clock.Advance(time.Minute)
	testenv.Equal(t, "after six", describe(), "[a[1 0] [0 0] b[0 1] [0 0]] [0 0]")
	clock.Advance(time.Hour)
	testenv.Equal(t, "later", fmt.Sprint(describe(), clock.Timers()), "[] [0 0]0")
}

func TestNames(t *testing.T) {
	for got, want := range map[string]string{
		Masked("sk-proj-0123456789abcdefghijklmnopqrstuv"): "sk-p***stuv", Masked("password"): "p***d", Masked("hunter2"): "***",
		Masked("\x1b[2J" + strings.Repeat("é", 30) + "a"): `"\x1b[2J***éa"`, Shown("a\u202eb\n"): `"a\u202eb\n"`, Shown("\x9b"): `"\x9b"`,
		Shown("x" + strings.Repeat("é", 99)): "x" + strings.Repeat("é", 31) + "...",
	} {
		testenv.Equal(t, "the name", got, want)
	}
	for _, id := range []engine.KeyID{engine.DigestOf("a"), {1, 2, 3, 4, 5, 6, 7, 8, 9}} {
		parsed, ok := ParseID(FormatID(id))
		_, isCutShort := ParseID(FormatID(id)[:10])
		testenv.Equal(t, FormatID(id), ok && parsed == id && !isCutShort, true)
	}
}

func TestBansHaveABudgetOfTheirOwn(t *testing.T) {
	var clock storetest.Clock
	s, logged := Sampler{Clock: &clock}, 0
	for i := range 1500 {
		s.Pick("policy", fmt.Sprint(i), false)
		if _, picked := s.pickBan(); picked {
			logged++
		}
	}
	clock.Advance(time.Second)
	skipped, _ := s.pickBan()
	testenv.Equal(t, "logged and skipped", fmt.Sprint(logged, skipped), "1000 500")
}
