package memory

import (
	"context"
	"maps"
	"sync"
)

// texts are small values that are saved with the counters, such as those that say whose the counters are.
type texts struct {
	mu      sync.Mutex
	byName  map[string]string
	unsaved bool
}

// Update atomically replaces a small text, which starts out empty and is saved
// with the counters. It never fails.
func (s *Store) Update(_ context.Context, name string, change func(string) string) error {
	s.Start()
	t := &s.texts
	t.mu.Lock()
	defer t.mu.Unlock()
	if text := change(t.byName[name]); text != t.byName[name] {
		t.byName[name], t.unsaved = text, true
	}
	return nil
}

// Read returns a text of [Store.Update], or "". It never fails.
func (s *Store) Read(_ context.Context, name string) (string, error) {
	s.Start()
	s.texts.mu.Lock()
	defer s.texts.mu.Unlock()
	return s.texts.byName[name], nil
}

func (t *texts) hasUnsaved() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.unsaved
}

func (t *texts) save() map[string]string {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.unsaved = false
	return maps.Clone(t.byName)
}

func (t *texts) restore(name, text string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byName[name] = text
}
