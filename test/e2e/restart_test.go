package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
)

const fileProblem = "the file of saved counters cannot be used"

func persist(path string) string {
	return "ratelimit_engine {\nbackend memory {\npersist " + path + "\n}\n}"
}

func TestCountersAndBansOutliveARestart(t *testing.T) {
	t.Parallel()
	home := t.TempDir()
	c := config{Site: "ratelimit_engine 3 366d {\nkey header Key\nban 1h\n}", Env: []string{"XDG_DATA_HOME=" + home}}
	n := testcaddy.Start(t, c)
	n.Expect("200 200 200 429", "/", "Key: banned")
	n.Expect("200", "/", "Key: other")

	second := testcaddy.Start(t, c)
	second.Expect("200", "/", "Key: banned")
	second.Stop()
	testenv.Equal(t, "lines of a second process", len(second.Logged(fileProblem)), 1)

	n.Stop()
	n = testcaddy.Start(t, c)
	n.Expect("429", "/", "Key: banned")
	n.Expect("200 200 429", "/", "Key: other")
	testenv.Equal(t, "lines about the file", len(n.Logged(fileProblem)), 0)
	n.Stop()

	c.Global = persist("off")
	testcaddy.Start(t, c).Expect("200", "/", "Key: banned")
}

func TestUnnamedRulesStayWithTheirSiteThroughARestart(t *testing.T) {
	t.Parallel()
	global := persist(filepath.Join(t.TempDir(), "counters"))
	n := runSites(testcaddy.New(t), global, "a.test=100")
	n.Expect("200 200 200", "/", "Host: a.test")
	n.Stop()
	runSites(n, global, "b.test=2", "a.test=100")
	expectLeft(t, n, "a.test", 96)
	expectLeft(t, n, "b.test", 1)
}

func TestValidateTouchesNoFile(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	text := testcaddy.New(t).Caddyfile(config{Global: persist(filepath.Join(dir, "counters")), Site: "ratelimit_engine"})
	testenv.Check(t, testcaddy.Command(t, "validate", "--config", testenv.WriteFile(t, "Caddyfile", text)).Run())
	files, err := os.ReadDir(dir)
	testenv.Check(t, err)
	testenv.Equal(t, "files", len(files), 0)
}

func TestKillDuringASaveLeavesTheLastFile(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "counters")
	ballast := memory.New(memory.Options{File: path}) // so that a save takes a while
	p, err := engine.NewPolicy(engine.PolicyConfig{Name: "ballast", Algorithm: engine.GCRA{}, Limit: 1, Window: time.Hour})
	testenv.Check(t, err)
	for i := range 200_000 {
		_, _ = (&engine.Limiter{Store: ballast}).Allow(t.Context(), p, strconv.Itoa(i), 1) // memory never fails
	}
	testenv.Check(t, ballast.Close())

	c := config{Global: persist(path), Site: "ratelimit_engine 100 366d"}
	n := testcaddy.Start(t, c)
	n.Expect("200 200 200", "/")
	n.Stop()
	drafting := func() bool { _, err := os.Stat(path + ".new"); return err == nil }
	saved := 3
	for tries := 0; !drafting(); tries++ {
		testenv.Equal(t, "a kill has come in time, within ten tries", tries < 10, true)
		n = testcaddy.Start(t, c)
		n.Expect("200", "/")
		n.Terminate()
		for start := time.Now(); !drafting() && time.Since(start) < 5*time.Second; {
			continue
		}
		if n.Kill(); !drafting() {
			saved++
		}
	}
	n = testcaddy.Start(t, c)
	testenv.Equal(t, "left", n.Expect("200", "/").Field("X-RateLimit-Remaining"), fmt.Sprint(100-saved-1))
	testenv.Equal(t, "keys", n.Metric("keys"), 200_001)
	testenv.Equal(t, "lines about the file", strings.Join(n.Logged(fileProblem), ""), "")
	n.Stop()
	testenv.Equal(t, "the draft is left", drafting(), false)
}

func TestReloadToAFileThatCannotBeUsed(t *testing.T) {
	t.Parallel()
	c := config{Site: "ratelimit_engine 1 366d"}
	n := testcaddy.Start(t, c)
	n.Expect("200", "/")
	c.Global = persist(testenv.WriteFile(t, "notes.txt", "not ours"))
	n.Reload(c)
	n.Expect("429", "/")
	n.Stop()
	testenv.Equal(t, "lines about the file", len(n.Logged(fileProblem)), 1)
}
