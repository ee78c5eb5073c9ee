package body

import "sync"

// Bounds, in bytes.
const (
	// DefaultMax is the default of max_body.
	DefaultMax = 32_000_000

	// LargestMax is the highest max_body.
	LargestMax = 128 << 20

	// Total is the most that all bodies in the process take together.
	Total = 512 << 20
)

// budget shares out the memory for bodies. A client gets no more than it leaves
// free, so that one which stalls its uploads cannot shut the others out.
type budget struct {
	mu   sync.Mutex
	free int64
	held map[string]int64
}

var memory = budget{free: Total, held: map[string]int64{}}

func (b *budget) take(client string, size int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.held[client]+size > b.free-size {
		return false
	}
	b.free, b.held[client] = b.free-size, b.held[client]+size
	return true
}

func (b *budget) giveBack(client string, size int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.free, b.held[client] = b.free+size, b.held[client]-size; b.held[client] == 0 {
		delete(b.held, client)
	}
}
