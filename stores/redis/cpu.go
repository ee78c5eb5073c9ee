package redis

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"time"
)

const (
	// The runtime samples only some waits, so one long wait counts for a while.
	starvationMemory = 3 * time.Second

	longRunQueue = 256 // goroutines for each CPU
)

// cpuGauge tells whether this process is so short of CPU that a timeout says
// nothing about a server: an answer can lie unread in its socket.
type cpuGauge struct {
	timeout time.Duration

	mu           sync.Mutex
	samples      [2]metrics.Sample
	readAt       instant
	longWaits    uint64
	starvedUntil instant
}

// starved reports whether a goroutine has lately waited a quarter of the timeout to run.
func (g *cpuGauge) starved() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	now := monotonic()
	if now-g.readAt < time.Millisecond {
		return now < g.starvedUntil
	}
	g.samples[0].Name, g.samples[1].Name = "/sched/latencies:seconds", "/sched/goroutines/runnable:goroutines"
	metrics.Read(g.samples[:])
	waits, longWaits := g.samples[0].Value.Float64Histogram(), uint64(0)
	for i, count := range waits.Counts {
		if waits.Buckets[i] >= (g.timeout / 4).Seconds() {
			longWaits += count
		}
	}
	// A wait is recorded when it ends, so at the onset only the queue shows it.
	longQueue := g.samples[1].Value.Uint64() > uint64(longRunQueue*runtime.GOMAXPROCS(0))
	if longQueue || longWaits > g.longWaits && g.readAt != 0 {
		g.starvedUntil = now + starvationMemory + g.timeout
	}
	g.readAt, g.longWaits = now, longWaits
	return now < g.starvedUntil
}
