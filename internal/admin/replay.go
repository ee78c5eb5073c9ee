package admin

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/replay"
)

const replayHelp = `Shows what a config would have done to the requests in some access logs.

It reads Caddy's JSON logs, and the common and combined formats of nginx and
Apache: plain, gzip or zstd. "-" is standard input. It needs no running Caddy,
uses no network, and changes no counters.`

// replayGCPercent trades memory for time, since requests make much garbage and little else.
const replayGCPercent = 400

func replayCommand(c *caller) *cobra.Command {
	cmd := &cobra.Command{Use: "replay <log>...", Short: "Shows what a config would have done to logged traffic", Long: replayHelp}
	host := cmd.Flags().String("host", "", "The host of requests whose log has none (default: the config's one site)")
	page := cmd.Flags().String("html", "", "Also write the report to this file, with charts")
	most := cmd.Flags().String("max-refused", "", "Fail if over this percentage of the requests is refused, or not known")
	cmd.RunE = func(cmd *cobra.Command, logs []string) error {
		bound, err := strconv.ParseFloat(strings.TrimSuffix(cmp.Or(*most, "100"), "%"), 64)
		if err != nil || !(bound >= 0 && bound <= 100) {
			return errors.New("--max-refused takes a percentage from 0 to 100, as in --max-refused 0.5")
		}
		if len(logs) == 0 && term.IsTerminal(int(os.Stdin.Fd())) {
			return missing("a log", "replay --config Caddyfile access.log")
		} else if len(logs) == 0 {
			logs = []string{"-"}
		}
		if err := checkPage(*page); err != nil {
			return err
		}
		if os.Getenv("GOGC") == "" {
			debug.SetGCPercent(replayGCPercent)
		}
		progress := newProgress()
		report, err := replay.Run(replay.Options{Config: c.config, Adapter: c.adapter, Logs: logs, Host: *host, Stdin: cmd.InOrStdin(), OnProgress: progress.show})
		if progress.end(); err != nil {
			return err
		}
		if c.json {
			err = printJSON(cmd.OutOrStdout(), report)
		} else {
			err = report.WriteText(cmd.OutOrStdout())
		}
		if *page != "" {
			err = cmp.Or(err, writePage(*page, report))
		}
		if *most != "" {
			err = cmp.Or(err, checkRefused(report, bound))
		}
		return err
	}
	return cmd
}

// checkPage keeps "--html *.log" from overwriting the first log.
func checkPage(name string) error {
	if info, err := os.Stat(name); err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
		return nil // writing it reports any error
	}
	if extension := strings.ToLower(filepath.Ext(name)); extension != ".html" && extension != ".htm" {
		return fmt.Errorf("--html would overwrite %s: name a page such as report.html", name)
	}
	return nil
}

func writePage(name string, report *replay.Report) error {
	file, err := os.Create(name)
	if err != nil {
		return err
	}
	return cmp.Or(report.WriteHTML(file), file.Close())
}

func checkRefused(report *replay.Report, bound float64) error {
	share := func(requests int64) float64 { return 100 * float64(requests) / float64(report.Requests) }
	switch {
	case report.Unknown == 0 && !slices.ContainsFunc(report.Rules, func(r replay.RuleReport) bool { return r.Requests+r.Unknown > 0 }):
		return errors.New("no rule applies to any request of the log, so nothing was checked")
	case share(report.Refused) > bound:
		return fmt.Errorf("the config refuses %.3g%% of the requests, which is over %v%%", share(report.Refused), bound)
	case share(report.Refused+report.Unknown) > bound:
		return fmt.Errorf("the config may refuse over %v%% of the requests, since the log does not tell for %.3g%%", bound, share(report.Unknown))
	}
	return nil
}

// progress is a line on standard error, if that is a terminal and the work takes a while.
type progress struct {
	next    time.Time // zero for no terminal
	isShown bool
}

const progressInterval = 250 * time.Millisecond

func newProgress() *progress {
	if !term.IsTerminal(int(os.Stderr.Fd())) {
		return new(progress)
	}
	return &progress{next: time.Now().Add(progressInterval)}
}

func (p *progress) show(text string) {
	if !p.next.IsZero() && time.Now().After(p.next) {
		p.next, p.isShown = time.Now().Add(progressInterval), true
		fmt.Fprint(os.Stderr, "\r\x1b[K", text)
	}
}

func (p *progress) end() {
	if p.isShown {
		fmt.Fprint(os.Stderr, "\r\x1b[K")
	}
}
