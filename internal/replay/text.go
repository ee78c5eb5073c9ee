package replay

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"golang.org/x/text/language"
	"golang.org/x/text/message"
)

// printer groups digits.
var printer = message.NewPrinter(language.English)

// Summary returns the sentences that head the report.
func (r *Report) Summary() []string {
	lines := []string{printer.Sprintf("%s from %s to %s UTC. The config refuses %d (%s).",
		requests(r.Requests), r.From.Format(time.DateTime), r.To.Format(time.DateTime), r.Refused, percent(r.Refused, r.Requests))}
	if r.Unknown > 0 {
		lines = append(lines, printer.Sprintf("For %d more (%s), the log does not tell.", r.Unknown, percent(r.Unknown, r.Requests)))
	}
	if r.Logged429 > 0 {
		lines = append(lines, printer.Sprintf("%d got a 429 then, and the config refuses %d of those.", r.Logged429, r.RefusedAgain))
	}
	if r.Skipped > 0 {
		lines = append(lines, printer.Sprintf("Lines skipped: %d. The first is in %s.", r.Skipped, r.FirstSkipped))
	}
	return lines
}

// Terms describes the rule as it is.
func (r *RuleReport) Terms() string {
	terms := fmt.Sprint(r.Algorithm, ", limit ", r.Limit)
	if r.Window != "" {
		terms += ", window " + r.Window
	}
	if terms += ", on " + r.Site; r.Matcher != "*" {
		terms += ", " + r.Matcher
	}
	return terms
}

// Figures returns the rule's results, each with its heading.
func (r *RuleReport) Figures() [][2]string {
	if r.Requests == 0 && r.Unknown > 0 {
		return [][2]string{{"Result", "not known"}}
	}
	refusals := printer.Sprintf("%d (%s)", r.Rejected, percent(r.Rejected, r.Requests))
	if r.DryRun > 0 {
		refusals += printer.Sprintf(", and %d (%s) as a dry run", r.DryRun, percent(r.DryRun, r.Requests))
	}
	figures := [][2]string{{"Requests", printer.Sprint(r.Requests)}}
	if r.Unknown > 0 {
		figures[0][1] += printer.Sprintf(", and %d not known", r.Unknown)
	}
	if r.Peak == nil {
		return figures
	}
	var limits []string
	for _, s := range r.Suggested {
		limit := "none within the burst"
		if s.Limit != nil {
			limit = fmt.Sprint(*s.Limit) // as a config takes it
		}
		limits = append(limits, fmt.Sprintf("%s for %v%%", limit, s.Spares))
	}
	return append(figures, [][2]string{
		{"Refusals", refusals},
		{"Clients hit", printer.Sprintf("%d of %d (%s)", r.ClientsHit, r.Clients, percent(int64(r.ClientsHit), int64(r.Clients)))},
		{"Bans", printer.Sprint(r.Bans)},
		{"Peak use", printer.Sprintf("median %d, 99th %d, 99.9th %d, highest %d", r.Peak.Median, r.Peak.P99, r.Peak.P999, r.Peak.Highest)},
		{"Limit that spares", strings.Join(limits, ", ") + " of clients"},
	}...)
}

// Cells returns the client's row under [refusedHeadings].
func (c RefusedClient) Cells() []string {
	return []string{c.Client, printer.Sprint(c.Refusals), printer.Sprint(c.Requests), c.First.Format(time.DateTime), c.Last.Format(time.DateTime), c.Where}
}

var refusedHeadings = []string{"Most refused", "Refusals", "Requests", "First", "Last", "Most often at"}

// WriteText writes the report for a terminal.
func (r *Report) WriteText(to io.Writer) error {
	lines := r.Summary()
	for _, note := range r.Notes {
		lines = append(lines, "Note: "+note)
	}
	for _, rule := range r.Rules {
		lines = append(lines, "", rule.Name+": "+rule.Terms())
		for _, figure := range rule.Figures() {
			lines = append(lines, "  "+figure[0]+"\t"+figure[1])
		}
		for _, note := range rule.Notes {
			lines = append(lines, "  Note: "+note)
		}
		if len(rule.MostRefused) > 0 {
			lines = append(lines, "", "  "+strings.ToUpper(strings.Join(refusedHeadings, "\t")))
		}
		for _, c := range rule.MostRefused {
			lines = append(lines, "  "+strings.Join(c.Cells(), "\t"))
		}
	}
	table := tabwriter.NewWriter(to, 0, 0, 2, ' ', 0)
	_, _ = io.WriteString(table, strings.Join(lines, "\n")+"\n") // Flush reports any error
	return table.Flush()
}
