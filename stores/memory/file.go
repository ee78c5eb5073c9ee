package memory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/gofrs/flock"
)

// saveInterval is how much a crash can lose.
const saveInterval = 30 * time.Second

// file is where a store is kept while no process runs it.
type file struct {
	mu      sync.Mutex
	path    string       // as configured
	started bool         // until then, and after Close, nothing is touched
	lock    *flock.Flock // nil unless this store saves to path
	behind  bool         // the file lacks more than the shards know of
	failing bool         // the last save has failed, and that has been reported
	onError func(error)

	wanted    bool      // by Save, which had to put it off
	restUntil time.Time // Save writes nothing before then
}

// Start reads [Options.File], and begins to save to it. The first call to the
// store does so too, and all calls wait until it is done.
func (s *Store) Start() { s.started.Do(s.start) }

func (s *Store) start() {
	s.file.mu.Lock()
	defer s.file.mu.Unlock()
	if s.file.started = s.ctx.Err() == nil; s.file.started {
		s.file.report(s.takeFile(func(saved *io.SectionReader) error { return s.decode(saved, s.second(0)) }))
		go s.saveRegularly(s.ctx)
	}
}

// SetFile changes [Options.File]. The counters move to the new file, and replace what it holds.
func (s *Store) SetFile(path string) {
	f := &s.file
	f.mu.Lock()
	defer f.mu.Unlock()
	if path == f.path {
		return
	}
	old, had := f.path, f.lock != nil
	s.releaseFile()
	if f.path, f.behind = path, true; f.started {
		f.report(s.takeFile(check))
	}
	if s.save(0); had && f.lock != nil && !f.failing && !sameFile(old, path) {
		_ = os.Remove(old) // a later start on that path would read stale counters
	}
}

func sameFile(a, b string) bool {
	first, _ := os.Stat(a) // a missing file is the same as no other
	second, _ := os.Stat(b)
	return os.SameFile(first, second)
}

func (f *file) report(err error) {
	if err != nil {
		f.onError(fmt.Errorf("%s: %w", f.path, err))
	}
}

// second returns the Unix second that it will be after some time.
func (s *Store) second(after time.Duration) uint32 {
	return uint32(min((s.clock.now()+after.Microseconds())/1_000_000, lastSecond))
}

// takeFile locks the file, and has it read if it exists. If it is another
// process's or another program's, the store leaves it alone.
func (s *Store) takeFile(read func(*io.SectionReader) error) error {
	f := &s.file
	if f.path == "" {
		return nil
	}
	if info, err := os.Stat(f.path); err == nil && !info.Mode().IsRegular() {
		return errors.New("it is a directory or a device, so counters are neither read nor saved")
	}
	// The lock is a file of its own, because saving replaces the other.
	lock, locked := flock.New(f.path+".lock"), false
	err := os.MkdirAll(filepath.Dir(f.path), 0o700)
	if err == nil {
		locked, err = lock.TryLock()
	}
	if err == nil && !locked {
		err = errors.New("another process uses the file")
	}
	if err == nil {
		err = readFile(f.path, read)
	}
	switch {
	case err == nil:
		f.lock = lock
	case errors.Is(err, errTorn):
		f.lock, f.behind = lock, true
		return fmt.Errorf("%w, so its counters are lost, and the next save replaces it", err)
	default:
		_ = lock.Unlock() // it may not be held
		return fmt.Errorf("%w, so counters start from zero, and are not saved while that lasts", err)
	}
	return nil
}

func readFile(path string, read func(*io.SectionReader) error) error {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	}
	saved, err := os.Open(path)
	if err != nil {
		return err
	}
	defer saved.Close() //nolint:errcheck // it was only read
	return read(io.NewSectionReader(saved, 0, info.Size()))
}

func (s *Store) releaseFile() {
	if s.file.lock != nil {
		s.save(0)
		_ = s.file.lock.Unlock() // it ends with the process anyway
		s.file.lock = nil
	}
}

// Save writes the file now, so that a crash does not lose a change. If the last
// save was a moment ago, it does so later instead: saving takes a fiftieth of the time at most.
func (s *Store) Save() {
	f := &s.file
	f.mu.Lock()
	defer f.mu.Unlock()
	if start := time.Now(); !start.Before(f.restUntil) {
		s.save(saveInterval)
		f.restUntil = start.Add(50 * time.Since(start))
	} else if !f.wanted {
		f.wanted = true
		time.AfterFunc(f.restUntil.Sub(start), func() {
			f.mu.Lock()
			f.wanted = false
			f.mu.Unlock()
			s.Save()
		})
	}
}

func (s *Store) saveRegularly(ctx context.Context) {
	ticker := time.NewTicker(saveInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			s.file.mu.Lock()
			if s.file.lock == nil && s.file.started { // its user may have been this process's predecessor
				_ = s.takeFile(check) // the first error has been reported
				s.file.behind = true
			}
			s.save(saveInterval)
			s.file.mu.Unlock()
		}
	}
}

// save writes the entries that outlast some time, if any of them has changed. It needs the file's lock.
func (s *Store) save(outlast time.Duration) {
	f, second := &s.file, s.second(outlast)
	if f.lock == nil || !f.behind && !s.hasUnsaved(second) {
		return
	}
	err := replaceFile(f.path, func(to io.Writer) error { return s.encode(to, second) })
	if err != nil && !f.failing {
		f.report(fmt.Errorf("counters are not saved: %w", err))
	}
	f.behind, f.failing = err != nil, err != nil
}

func (s *Store) hasUnsaved(second uint32) bool {
	for i := range s.shards {
		s.shards[i].Lock()
		unsaved := s.shards[i].unsaved
		if s.shards[i].Unlock(); unsaved > second {
			return true
		}
	}
	return s.texts.hasUnsaved()
}

// replaceFile leaves either the old file or the whole new one, whenever the process dies.
func replaceFile(path string, write func(io.Writer) error) error {
	// The lock makes one name enough, so that crashes leave no heap of drafts.
	name := path + ".new"
	_ = os.Remove(name) // there is usually none
	draft, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if err = cmp.Or(write(draft), draft.Sync(), draft.Close()); err == nil {
		err = os.Rename(name, path)
	}
	if err != nil {
		_ = os.Remove(name) // the first error says more
	}
	return err
}
