package memory

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/storetest"
)

// machine runs stores one after another, on one file and one clock.
type machine struct {
	*testing.T
	storetest.Clock
	path     string
	problems []error
}

func newMachine(t *testing.T) *machine {
	return &machine{T: t, path: filepath.Join(t.TempDir(), "data", "counters")}
}

func (m *machine) start() *Store {
	return open(m.T, Options{File: m.path, Clock: m.Now, OnFileError: func(err error) { m.problems = append(m.problems, err) }})
}

func (m *machine) read() []byte {
	content, err := os.ReadFile(m.path)
	testenv.Check(m, err)
	return content
}

func named(t *testing.T, name string, config engine.PolicyConfig) *engine.Policy {
	config.Name = name
	p, err := engine.NewPolicy(config)
	testenv.Check(t, err)
	return p
}

// plugIn is an algorithm that the store knows nothing of.
type plugIn struct{ engine.SlidingWindow }

func (plugIn) Traits() engine.Traits { return engine.Traits{Name: "plug_in", Logs: true} }

func savedPolicies(t *testing.T) (policies []*engine.Policy) {
	for _, algorithm := range []engine.Algorithm{engine.FixedWindow{}, engine.SlidingWindow{}, engine.SlidingCounter{}, engine.TokenBucket{}, engine.GCRA{}, plugIn{}} {
		policies = append(policies, named(t, "api", engine.PolicyConfig{Algorithm: algorithm, Limit: 50, Window: time.Hour, Ban: 2 * time.Hour}))
	}
	return append(policies, named(t, "api", engine.PolicyConfig{Limit: 50, Calendar: engine.Calendar{Period: engine.Month}}))
}

func TestRestartChangesNoDecision(t *testing.T) {
	m := newMachine(t)
	restarted, running := m.start(), open(t, Options{Clock: m.Now})
	for step := range 600 {
		for _, p := range savedPolicies(t) {
			for key := range 3 {
				claim := p.Claim("secret"+strconv.Itoa(key), int64(key))
				testenv.Equal(t, p.ID(), take(restarted, claim), take(running, claim))
			}
		}
		if m.Advance(100 * time.Second); step%40 == 0 {
			testenv.Check(t, restarted.Close())
			m.Advance(time.Duration(step) * 5 * time.Second) // the time spent stopped counts
			restarted = m.start()
		}
	}
	testenv.Equal(t, "problems", errors.Join(m.problems...), nil)
	testenv.Equal(t, "a key is in the file", bytes.Contains(m.read(), []byte("secret")), false)
	info, err := os.Stat(m.path)
	testenv.Check(t, err)
	testenv.Equal(t, "its mode", info.Mode().Perm(), 0o600)
}

// testdata/format-v1 stands for the files that users have, so it must never be written again.
func TestFormatV1IsRead(t *testing.T) {
	m := newMachine(t)
	saved, err := os.ReadFile("testdata/format-v1")
	testenv.Check(t, err)
	m.path = testenv.WriteFile(t, "counters", string(saved))
	m.Advance(time.Minute)
	s := m.start()
	for _, p := range savedPolicies(t) {
		testenv.Equal(t, p.ID(), used(t, s, p, "client"), 30)
		testenv.Equal(t, "the ban", take(s, p.Claim("banned", 1)).BannedFor, max(0, time.Duration(p.Ban())*time.Microsecond-time.Minute))
	}
	testenv.Check(t, s.Update(t.Context(), "sites", func(text string) string {
		testenv.Equal(t, "the text", text, "whose")
		return text
	}))
}

func TestSlotsAreNotSaved(t *testing.T) {
	m, claim := newMachine(t), policy(t, engine.PolicyConfig{Algorithm: engine.Concurrency{}, Limit: 1}).Claim("key", 1)
	s := m.start()
	take(s, claim)
	testenv.Check(t, s.Close())
	testenv.Equal(t, "admitted", take(m.start(), claim).Allowed, true)
}

func TestRegularSaves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t)
		s := open(t, Options{File: m.path, Clock: time.Now})
		long, short := policy(t, engine.PolicyConfig{Limit: 1, Window: time.Hour}), policy(t, engine.PolicyConfig{Limit: 9, Window: 50 * time.Second})
		// afterACrash returns a store that has the file as it is now, and removes the file.
		afterACrash := func() *Store {
			time.Sleep(saveInterval)
			synctest.Wait()
			saved, err := os.ReadFile(m.path)
			if errors.Is(err, os.ErrNotExist) {
				return nil
			}
			testenv.Check(t, errors.Join(err, os.Remove(m.path)))
			return open(t, Options{File: testenv.WriteFile(t, "copy", string(saved)), Clock: time.Now})
		}
		take(s, long.Claim("key", 1))
		take(s, short.Claim("key", 1))
		copied := afterACrash()
		testenv.Equal(t, "used of the long and the short window", [...]int64{used(t, copied, long, "key"), used(t, copied, short, "key")}, [...]int64{1, 0})

		take(s, long.Claim("key", 1)) // refused
		take(s, short.Claim("key", 1))
		testenv.Equal(t, "written while nothing that lasts has changed", afterACrash() != nil, false)
		testenv.Check(t, s.Reset(t.Context(), long, "key"))
		testenv.Equal(t, "used after a reset", used(t, afterACrash(), long, "key"), 0)

		take(s, short.Claim("key", 3))
		testenv.Check(t, s.Close())
		testenv.Equal(t, "saved at a stop", used(t, open(t, Options{File: m.path, Clock: time.Now}), short, "key"), 3)
	})
}

func TestSaveDuringRequestsMissesNoKey(t *testing.T) {
	m, p := newMachine(t), policy(t, engine.PolicyConfig{Algorithm: engine.SlidingWindow{}, Limit: 9, Window: time.Hour})
	s := m.start()
	const keys = 150_000 // enough for several steps in each shard
	for i := range keys {
		take(s, p.Claim(strconv.Itoa(i), 1))
	}
	var others sync.WaitGroup
	others.Go(func() {
		for i := 1; i < keys; i += 2 {
			_ = s.Reset(t.Context(), p, strconv.Itoa(i)) // it never fails
		}
	})
	var saved bytes.Buffer
	testenv.Check(t, s.encode(&saved, 0))
	others.Wait()
	m.path = testenv.WriteFile(t, "copy", saved.String())
	copied := m.start()
	for i := 0; i < keys; i += 2 {
		testenv.Equal(t, "used", used(t, copied, p, strconv.Itoa(i)), 1)
	}
}

func TestDamagedFileIsReportedOnceAndReplaced(t *testing.T) {
	m, claim := newMachine(t), policy(t, engine.PolicyConfig{Limit: 5, Window: time.Hour}).Claim("key", 1)
	s := m.start()
	take(s, claim)
	testenv.Check(t, s.Close())
	good := m.read()
	damaged := [][]byte{make([]byte, len(good))}
	for at := 0; at < len(good); at += 7 {
		if damaged = append(damaged, good[:at]); at >= len(magic)+4 {
			flipped := bytes.Clone(good)
			flipped[at] ^= 1
			damaged = append(damaged, flipped)
		}
	}
	for _, content := range damaged {
		m.problems = nil
		testenv.Check(t, os.WriteFile(m.path, content, 0o600))
		for want := range int64(2) {
			s := m.start()
			testenv.Equal(t, "used", take(s, claim).Used, want+1)
			testenv.Check(t, s.Close())
		}
		testenv.Equal(t, "reported once", len(m.problems) == 1 && errors.Is(m.problems[0], errTorn), true)
	}
}

func TestOthersFileIsLeftAlone(t *testing.T) {
	claim := policy(t, engine.PolicyConfig{Limit: 5, Window: time.Hour}).Claim("key", 1)
	for name, prepare := range map[string]func(*machine){
		"another program's": func(m *machine) { m.path = testenv.WriteFile(t, "Caddyfile", "example.com {\n}\n") },
		"a later release's": func(m *machine) { m.path = testenv.WriteFile(t, "counters", magic+"\x02\x00\x00\x00 and what follows") },
		"another process's": func(m *machine) {
			first := m.start()
			take(first, claim)
			testenv.Check(t, first.Close())
			m.start().Start()
		},
	} {
		m := newMachine(t)
		prepare(m)
		before, s := m.read(), m.start()
		testenv.Equal(t, name+": used", take(s, claim).Used, 1)
		testenv.Check(t, s.Close())
		testenv.Equal(t, name+": problems", len(m.problems), 1)
		testenv.Equal(t, name+": unchanged", bytes.Equal(m.read(), before), true)
	}
}

func TestUnwritableFileIsReportedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, claim := newMachine(t), policy(t, engine.PolicyConfig{Limit: 5, Window: time.Hour}).Claim("key", 1)
		s := m.start()
		take(s, claim)
		testenv.Check(t, os.RemoveAll(filepath.Dir(m.path)))
		time.Sleep(5*saveInterval + time.Second)
		testenv.Check(t, os.Mkdir(filepath.Dir(m.path), 0o700))
		testenv.Check(t, s.Close())
		testenv.Equal(t, "problems", len(m.problems), 1)
		testenv.Equal(t, "used, once it can be written again", take(m.start(), claim).Used, 2)
	})
}

func TestFileCanMove(t *testing.T) {
	m, claim := newMachine(t), policy(t, engine.PolicyConfig{Limit: 5, Window: time.Hour}).Claim("key", 1)
	s := m.start()
	take(s, claim)
	testenv.Check(t, s.Close())
	s, old := m.start(), m.path
	s.Start()
	m.path += "-moved"
	s.SetFile(m.path)
	testenv.Check(t, s.Close())
	_, err := os.Stat(old)
	testenv.Equal(t, "the old file is gone", errors.Is(err, os.ErrNotExist), true)
	testenv.Equal(t, "used", take(m.start(), claim).Used, 2)
}

func TestFileCanBeRespelled(t *testing.T) {
	m, claim := newMachine(t), policy(t, engine.PolicyConfig{Limit: 5, Window: time.Hour}).Claim("key", 1)
	s := m.start()
	take(s, claim)
	s.SetFile(filepath.Dir(m.path) + "/./counters")
	testenv.Check(t, s.Close())
	testenv.Equal(t, "used", take(m.start(), claim).Used, 2)
}

func TestSuccessorTakesTheFileOver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, claim := newMachine(t), policy(t, engine.PolicyConfig{Limit: 5, Window: time.Hour}).Claim("key", 1)
		old, successor := m.start(), m.start()
		take(old, claim)
		for range 3 {
			take(successor, claim)
			time.Sleep(saveInterval)
		}
		testenv.Check(t, old.Close())
		time.Sleep(saveInterval + time.Second)
		testenv.Check(t, successor.Close())
		testenv.Equal(t, "used", take(m.start(), claim).Used, 4)
		testenv.Equal(t, "problems", len(m.problems), 1)
	})
}
