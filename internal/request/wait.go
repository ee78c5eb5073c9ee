package request

import (
	"net/http"
	"slices"
)

func (e *evaluation) mayWait() bool {
	for i := range e.charges {
		if e.charges[i].rule.Waits() {
			return true
		}
	}
	return false
}

// watchWaits returns the engine's OnWait for the charges that ask the store.
func (e *evaluation) watchWaits(r *http.Request) func(position int) (ended func()) {
	return func(position int) func() {
		if e.early == nil && (e.body == nil || e.body.body == nil) {
			e.early = readAhead(r)
		}
		asking := slices.DeleteFunc(slices.Clone(e.charges), func(c charge) bool { return !c.asks })
		counts, start := asking[position].rule.Group.Counts, e.handler.Clock.Now()
		counts.Waiting.Add(1)
		return func() {
			waited := e.handler.Clock.Now().Sub(start)
			counts.Waiting.Add(-1)
			counts.Waits.Observe(waited.Seconds())
			e.state.waited, e.decided = e.state.waited+waited, e.handler.Clock.Now().UnixMicro()
		}
	}
}
