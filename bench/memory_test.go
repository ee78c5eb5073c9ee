package bench

import (
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

var memoryQuota = quota{2_000_000_000, time.Second}

func memoryLimiters(b *testing.B) []limiter {
	return append([]limiter{engineInMemory(b, engine.FixedWindow{}), engineInMemory(b, engine.GCRA{})}, memoryPeers(b)...)
}

func (r *report) memory(b *testing.B) {
	for _, keyCount := range []int{1, 10_000, 1_000_000} {
		b.Run(fmt.Sprint(keyCount, "keys"), func(b *testing.B) {
			keys := addresses(keyCount)
			var contenders []contender
			for _, l := range memoryLimiters(b) {
				decide := l.checked(b, memoryQuota)
				for _, key := range keys {
					_, _ = decide(key) // drive checks the verdicts
				}
				contenders = append(contenders, contender{l.name, l.role, func() sample { return drive(b, traffic{callers: 2, keys: keys}, false, decide) }})
			}
			r.compare("Memory, 2 threads, "+grouped(float64(keyCount))+map[bool]string{true: " key", false: " keys"}[keyCount == 1], contenders...)
		})
	}
}

// footprint measures each figure once: they do not vary.
func (r *report) footprint(b *testing.B) {
	keys, heap := addresses(1_000_000), comparison{work: "Heap for each of 1,000,000 keys"}
	var kept []decide
	for _, l := range memoryLimiters(b) {
		before, decide := float64(testenv.LiveHeap()), l.open(quota{5, time.Hour})
		for _, key := range keys {
			_, _ = decide(strings.Clone(key)) // a request's key is its own string
		}
		heap.results, kept = append(heap.results, result{l.name, l.role, sample{bytes: (float64(testenv.LiveHeap()) - before) / 1e6}}), append(kept, decide)
	}
	runtime.KeepAlive(kept)
	runtime.KeepAlive(keys)

	node := testcaddy.Start(b, testcaddy.Config{Site: "ratelimit_engine 1000 1h {\nalgorithm sliding_window\nkey header Key\n}"})
	resident := func() float64 { return node.Series("process_resident_memory_bytes")["process_resident_memory_bytes"] }
	before := resident()
	statuses := testcaddy.Flood(300_000, 16, func(i int) testcaddy.Response { return node.Do("/", "Key: "+strconv.Itoa(i%100_000)) })
	testenv.Equal(b, "admitted", statuses[200], 300_000)
	growth := comparison{"Growth of Caddy, 1,000 an hour, 100,000 keys, 3 requests each", []result{{"sliding_window", ours, sample{bytes: resident() - before}}}}

	r.comparisons = append(r.comparisons, heap, growth)
	fmt.Print("\n", heap.rows(), growth.rows())
}
