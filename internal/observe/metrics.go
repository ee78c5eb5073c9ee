// Package observe tells the operator what the limiter does: in metrics, logs,
// events and spans. Its counts outlive a config.
package observe

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

const prefix = "caddy_ratelimit_"

func describe(name, label, help string) *prometheus.Desc {
	return prometheus.NewDesc(prefix+name, help, []string{label}, nil)
}

var (
	allowed     = describe("requests_allowed_total", "rule", "Requests that the rule applied to and that were admitted.")
	rejected    = describe("requests_rejected_total", "rule", "Requests that the rule refused.")
	dryRun      = describe("requests_dry_run_total", "rule", "Requests that the rule would have refused but for dry_run.")
	missingKey  = describe("missing_key_total", "rule", "Requests for which none of the rule's keys resolved.")
	units       = describe("settled_units_total", "rule", "Units that admitted requests have cost under the rule, once they were final.")
	missingCost = describe("missing_cost_total", "rule", "Responses that did not tell their cost, so that the reservation stood.")
	bans        = describe("bans_started_total", "rule", "Bans that the rule has started on this node.")
	byHand      = describe("by_hand", "kind", "Running bans and overrides that were set by hand.")
	waiting     = describe("requests_waiting", "rule", "Requests that wait for their turn under the rule.")
	failures    = describe("evaluation_failures_total", "backend", "Evaluations and settlements that the backend did not answer.")
	retries     = describe("redis_retry_attempts_total", "backend", "Calls that were sent again because they surely had not run.")
	up          = describe("backend_up", "backend", "1 if every server of the backend takes writes and its decisions succeed.")
	keys        = describe("keys", "backend", "Keys in memory, counted as max_keys counts them.")
	maxKeys     = describe("max_keys", "backend", "The most keys that a memory backend holds.")
	evictions   = describe("evictions_total", "backend", "Keys that max_keys pushed out before they expired.")
)

// RuleCounts counts for all rules of one name.
type RuleCounts struct {
	Allowed, Rejected, DryRun, MissingKey atomic.Uint64
	Units, MissingCost, Bans              atomic.Uint64

	Waiting atomic.Int64
	Waits   prometheus.Histogram

	Top Top
}

// NewRuleCounts returns counts at zero.
func NewRuleCounts(name string, clock engine.Clock) *RuleCounts {
	return &RuleCounts{Top: Top{Clock: clock}, Waits: prometheus.NewHistogram(prometheus.HistogramOpts{
		Name:        prefix + "wait_duration_seconds",
		Help:        "Time that requests waited for their turn under the rule, however that ended.",
		ConstLabels: prometheus.Labels{"rule": name},
		Buckets:     []float64{.01, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300},
	})}
}

// BackendCounts counts for one backend name.
type BackendCounts struct {
	Failures atomic.Uint64
	Duration prometheus.Histogram
}

// NewBackendCounts returns counts at zero.
func NewBackendCounts(name string) *BackendCounts {
	return &BackendCounts{Duration: prometheus.NewHistogram(prometheus.HistogramOpts{
		Name:        prefix + "evaluation_duration_seconds",
		Help:        "Time that requests waited for the backend's decision.",
		ConstLabels: prometheus.Labels{"backend": name},
		Buckets:     []float64{.00001, .0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, 1},
	})}
}

// Scrape sends metrics to a registry.
type Scrape chan<- prometheus.Metric

func (s Scrape) counter(desc *prometheus.Desc, value uint64, label string) {
	s <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(value), label)
}

func (s Scrape) gauge(desc *prometheus.Desc, value int64, label string) {
	s <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), label)
}

// Rule sends a rule's metrics.
func (s Scrape) Rule(name string, r *RuleCounts, waits bool) {
	s.counter(allowed, r.Allowed.Load(), name)
	s.counter(rejected, r.Rejected.Load(), name)
	s.counter(dryRun, r.DryRun.Load(), name)
	s.counter(missingKey, r.MissingKey.Load(), name)
	s.counter(units, r.Units.Load(), name)
	s.counter(missingCost, r.MissingCost.Load(), name)
	s.counter(bans, r.Bans.Load(), name)
	if waits {
		s.gauge(waiting, r.Waiting.Load(), name)
		s <- r.Waits
	}
}

// ByHand sends the numbers of running bans and overrides by hand.
func (s Scrape) ByHand(bans, overrides int) {
	s.gauge(byHand, int64(bans), "ban")
	s.gauge(byHand, int64(overrides), "override")
}

// Backend sends a backend's metrics, with those that its store keeps itself.
func (s Scrape) Backend(name string, b *BackendCounts, store engine.Store, health error) {
	s.counter(failures, b.Failures.Load(), name)
	s <- b.Duration
	if health == nil {
		s.gauge(up, 1, name)
	} else {
		s.gauge(up, 0, name)
	}
	if store, ok := store.(interface{ Retries() uint64 }); ok {
		s.counter(retries, store.Retries(), name)
	}
	if store, ok := store.(interface{ Keys() int64 }); ok {
		s.gauge(keys, store.Keys(), name)
	}
	if store, ok := store.(interface{ MaxKeys() int64 }); ok {
		s.gauge(maxKeys, store.MaxKeys(), name)
	}
	if store, ok := store.(interface{ Evictions() uint64 }); ok {
		s.counter(evictions, store.Evictions(), name)
	}
}

// Collector is a [prometheus.Collector] that calls a function on each scrape.
type Collector func(Scrape)

// Describe describes nothing, since the rules are those of whichever config is running.
func (Collector) Describe(chan<- *prometheus.Desc) {}

// Collect implements [prometheus.Collector].
func (c Collector) Collect(metrics chan<- prometheus.Metric) { c(metrics) }
