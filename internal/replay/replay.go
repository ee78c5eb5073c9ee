// Package replay sends the requests of access logs through a config, on the
// log's clock, and reports what its rules would have done. It uses no network.
package replay

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/accesslog"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/rules"
)

// Options say what to replay.
type Options struct {
	Config, Adapter string
	Logs            []string // "-" is Stdin
	Host            string   // for lines that have none

	Stdin      io.Reader
	OnProgress func(text string)
}

// replay is one run.
type replay struct {
	Options
	witness
	config   *config
	servers  *servers
	registry *rules.Registry
	log      accesslog.Log
	result   Report

	homeless      int64 // requests that met no site
	firstHomeless string
	unrouted      int64 // requests whose route the log does not tell
	firstUnrouted gap
	proxied       int64 // requests that came through a proxy which the config does not trust
	coarsest      time.Duration
}

// Run replays logs. Only one can run in a process, and not beside a server.
func Run(options Options) (_ *Report, err error) {
	r := &replay{Options: options, witness: witness{clock: new(scheduler), tallies: map[*rules.Group]*tally{}}}
	defer r.close()
	if r.config, err = readConfig(options.Config, options.Adapter); err != nil {
		return nil, err
	}
	var unload func()
	r.servers, unload, err = r.config.load(r.clock, &r.witness)
	defer unload()
	if err != nil {
		return nil, err
	}
	if r.registry = rules.Running(); len(r.registry.Groups) == 0 {
		return nil, errors.New("the config has no rate limits to replay")
	}
	if err := r.read(); err != nil {
		return nil, err
	}
	if err := r.play(); err != nil {
		return nil, err
	}
	return &r.result, r.finishReport()
}

func (r *replay) close() {
	r.log.Close()
	for _, t := range r.tallies {
		t.events.Close()
	}
}

func (r *replay) read() (err error) {
	r.log.Options, r.log.OnProgress = r.config.log, func() { r.OnProgress(printer.Sprintf("Reading: %d requests", r.log.Entries)) }
	for _, name := range r.Logs {
		if err := r.readFile(name); err != nil {
			return err
		}
	}
	switch {
	case r.log.Entries == 0:
		return fmt.Errorf("there is no request in the log: %s", cmp.Or(r.log.FirstSkipped, "it is empty"))
	case r.log.LackHost > 0 && r.Host == "":
		r.Host, err = r.servers.onlySite()
	case r.Host == "":
		r.Host, _ = r.servers.onlySite() // a filter may have removed the host from Caddy's log
	}
	return err
}

func (r *replay) readFile(name string) error {
	if name == "-" {
		return r.log.Read("standard input", r.Stdin)
	}
	file, err := os.Open(name)
	if err != nil {
		return err
	}
	defer file.Close() //nolint:errcheck // it was only read
	return r.log.Read(name, file)
}

// batchSize is how many requests pass from the goroutine that makes them to the one that serves them.
const batchSize = 512

func (r *replay) play() (err error) {
	r.timeline = newTimeline(r.log.First, r.log.Last)
	r.result.traffic, r.result.refusals = r.timeline.series(), r.timeline.series()
	for _, g := range r.registry.Groups {
		r.tallies[g] = newTally(g, r.timeline)
		for _, rule := range g.Rules {
			// Claims are shown as the real config would, which verifies them.
			rule.NotePublicKeys(func(name string) bool { return strings.HasPrefix(name, placeholder.JWT) })
		}
	}
	batches := make(chan []*exchange, 4)
	go func() {
		defer close(batches)
		batch := make([]*exchange, 0, batchSize)
		err = r.log.Each(func(e *accesslog.Entry) {
			e.Host = cmp.Or(e.Host, r.Host)
			if batch = append(batch, newExchange(e, r.servers.find(e))); len(batch) == batchSize {
				batches <- batch
				batch = make([]*exchange, 0, batchSize)
			}
		})
		batches <- batch
	}()
	for batch := range batches {
		for _, x := range batch {
			r.clock.advance(x.Start)
			r.clock.start(func() { r.serve(x) })
		}
		r.OnProgress(fmt.Sprintf("Replaying: %d%%", 100*r.result.Requests/r.log.Entries))
	}
	r.clock.finish()
	return err
}

func (r *replay) serve(x *exchange) {
	if x.request != nil {
		x.server.ServeHTTP(x, x.request)
	} else if x.server == nil && x.Status != http.StatusPermanentRedirect {
		r.homeless, r.firstHomeless = r.homeless+1, cmp.Or(r.firstHomeless, observe.Shown(x.Host))
	}
	if x.isUnrouted {
		r.unrouted, r.firstUnrouted = r.unrouted+1, cmp.Or(r.firstUnrouted, x.doubt)
	}
	if s := x.server; s != nil && !s.trustsProxies && !s.takesLoggedClient && x.Client != "" && x.Peer != "" && x.Client != x.Peer {
		r.proxied++
	}
	total, step := &r.result, r.timeline.stepOf(x.Start)
	total.Requests, total.traffic[step], r.coarsest = total.Requests+1, total.traffic[step]+1, max(r.coarsest, x.Resolution)
	if x.isRefused {
		total.Refused, total.refusals[step] = total.Refused+1, total.refusals[step]+1
	} else if x.isUnknown || x.isUnrouted {
		total.Unknown++
	}
	if x.Status == http.StatusTooManyRequests {
		if total.Logged429++; x.isRefused {
			total.RefusedAgain++
		}
	}
}

func (r *replay) finishReport() error {
	r.OnProgress("Finding limits")
	total := &r.result
	total.From, total.To, total.timeline = instant(r.log.First), instant(r.log.Last), r.timeline
	total.Skipped, total.FirstSkipped, total.Notes = r.log.Skipped, r.log.FirstSkipped, r.notes()
	names := slices.Sorted(maps.Keys(r.registry.Groups))
	total.Rules = make([]RuleReport, len(names))
	var reports errgroup.Group
	reports.SetLimit(runtime.GOMAXPROCS(0))
	for i, name := range names {
		g := r.registry.Groups[name]
		reports.Go(func() (err error) {
			total.Rules[i], err = r.tallies[g].report(g)
			return err
		})
	}
	return reports.Wait()
}

func (r *replay) notes() []string {
	notes := notes(append([]string{}, r.config.notes...))
	notes.add(r.homeless > 0, "The config has no site for %s. The first is for the host %s.", requests(r.homeless), r.firstHomeless)
	notes.add(r.unrouted > 0, "The route of %s is not known: a matcher needs %s, and %s.", requests(r.unrouted), r.firstUnrouted.what, r.firstUnrouted.why)
	notes.add(r.proxied > 0, "The log has a proxy before the client in %s, but the config trusts no proxy, so the proxy counts as the client.", requests(r.proxied))
	notes.add(r.coarsest >= time.Second, "The log's clock has whole seconds. Requests within one were replayed at the same instant, in the log's order.")
	var waits, holds bool
	for _, g := range r.registry.Groups {
		waits, holds = waits || slices.ContainsFunc(g.Rules, (*rules.Rule).Waits), holds || r.tallies[g].slots > 0
	}
	notes.add(waits && holds && r.config.log.WaitedField == "", "If requests had waited when they were logged, that time counts twice here, which can cause refusals. "+
		"To take it off, log with log_append waited {http.ratelimit.waited}.")
	return notes
}
