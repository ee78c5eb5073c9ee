package admin

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"math"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/manual"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
)

// printTable aligns rows of tab-separated cells.
func printTable(out io.Writer, rows []string) {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	_, _ = io.WriteString(table, strings.Join(rows, "\n")+"\n") // nobody is left to tell if the output is closed
	_ = table.Flush()
}

func printRules(out io.Writer, answer Rules) {
	if len(answer.Backends) == 0 {
		printTable(out, []string{"The running config has no rate limits."})
		return
	}
	rows := []string{"RULE\tALGORITHM\tLIMIT\tWINDOW\tBAN\tBACKEND\tALLOWED\tREJECTED\tDRY RUN\tMISSING KEY\tSITE\tMATCHER"}
	for _, r := range answer.Rules {
		limit := fmt.Sprint(r.Limit)
		if r.LimitPlaceholder != "" {
			limit = r.LimitPlaceholder + " or " + limit
		}
		if r.Burst > 0 {
			limit += fmt.Sprint(", burst ", r.Burst)
		}
		if r.BanAfter > 0 {
			r.Ban += fmt.Sprint(", after ", r.BanAfter)
		}
		rows = append(rows, fmt.Sprintf("%s\t%s\t%s\t%s\t%s\t%s\t%d\t%d\t%d\t%d\t%s\t%s", mark(r.Name, r.DryRun), r.Algorithm, limit,
			cmp.Or(r.Window, "-"), cmp.Or(r.Ban, "-"), r.Backend, r.Totals.Allowed, r.Totals.Rejected, r.Totals.DryRun, r.Totals.MissingKey,
			shorten(r.Site), shorten(r.Matcher)))
	}
	rows = append(rows, "", "BACKEND\tTYPE\tFAILURES\tHEALTH")
	for _, b := range answer.Backends {
		health := "up"
		if !b.Up {
			health = "down: " + b.Error
		}
		rows = append(rows, fmt.Sprintf("%s\t%s\t%d\t%s", b.Name, b.Type, b.Failures, health))
	}
	printTable(out, rows)
}

// row joins cells that may come from a client or a store. An empty one gets a dash.
func row(cells ...string) string {
	for i, cell := range cells {
		cells[i] = observe.Printable(cmp.Or(cell, "-"))
	}
	return strings.Join(cells, "\t")
}

func printKeys(out io.Writer, answer Keys) {
	rows, note := []string{"SOURCE\tKEY\tLIMIT\tUSED\tREMAINING\tRETRY AFTER\tRESET AFTER\tBANNED FOR"}, ""
	if answer.Rule == "" {
		rows[0] = "RULE\t" + rows[0]
	}
	for _, k := range answer.Keys {
		limit, remaining, retry, banned := k.Limit.String(), fmt.Sprint(k.Remaining), seconds(k.RetryAfter), seconds(k.BannedFor)
		if k.LimitFrom != "" {
			limit += " (" + k.LimitFrom + ")"
		}
		if k.Limit == manual.Unlimited {
			remaining = ""
		}
		if k.LimitFrom == FromFallback && k.BannedFor == 0 {
			remaining, retry = "?", "?"
			note = "\nThe limit comes with each request, and only its fallback is known here. The client's plan may allow more: pass it with --limit.\n"
		}
		if k.ByHand {
			banned += " (by hand)"
		}
		line := row(mark(k.Source, k.DryRun), cmp.Or(k.Key, k.ID), limit, fmt.Sprint(k.Used), remaining, retry, seconds(k.ResetAfter), banned)
		if answer.Rule == "" {
			line = k.Rule + "\t" + line
		}
		rows = append(rows, line)
	}
	printTable(out, rows)
	_, _ = io.WriteString(out, note)
}

func printReset(out io.Writer, answer Keys) {
	rows := []string{"SOURCE\tKEY\tRESULT"}
	for _, k := range answer.Keys {
		var undone []string
		if k.Used > 0 {
			undone = append(undone, fmt.Sprint("cleared ", k.Used, " used"))
		}
		if k.ByHand {
			undone = append(undone, "its ban by hand stays until unban")
		} else if k.BannedFor > 0 {
			undone = append(undone, "lifted the ban")
		}
		rows = append(rows, row(mark(k.Source, k.DryRun), cmp.Or(k.Key, k.ID), cmp.Or(strings.Join(undone, ", "), "nothing to clear")))
	}
	printTable(out, rows)
}

// printEntries prints a title, if there is one, and a table. For no entries it prints a sentence instead.
func printEntries(out io.Writer, entries []Entry, none, title, header string, cells func(Entry) []string) {
	rows := []string{title, header}
	for _, e := range entries {
		rows = append(rows, row(cells(e)...))
	}
	if len(entries) == 0 {
		rows = []string{none}
	} else if title == "" {
		rows = rows[1:]
	}
	printTable(out, rows)
}

func printBans(none, title string) func(io.Writer, Listing) {
	return func(out io.Writer, answer Listing) {
		printEntries(out, answer.Bans, none, title, "RULE\tCLIENT\tID\tSINCE\tLEFT\tBY", func(e Entry) []string {
			return []string{e.Rule, e.Client, e.ID, localTime(e.Since), seconds(e.Left), map[bool]string{false: "rule", true: "hand"}[e.ByHand]}
		})
	}
}

func printOverrides(none, title string) func(io.Writer, Listing) {
	return func(out io.Writer, answer Listing) {
		printEntries(out, answer.Overrides, none, title, "RULE\tSOURCE\tCLIENT\tID\tLIMIT\tSINCE\tLEFT", func(e Entry) []string {
			return []string{e.Rule, e.Source, e.Client, e.ID, fmt.Sprint(e.Limit), localTime(e.Since), seconds(e.Left)}
		})
	}
}

func localTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.Local().Format(time.DateTime)
}

func printTop(out io.Writer, answer Top) {
	if len(answer.Rules) == 0 {
		printTable(out, []string{"No rule has had a request in the last five minutes."})
	}
	for i, rule := range answer.Rules {
		precision := "exact"
		if rule.UnitsError > 0 || rule.RefusalsError > 0 {
			precision = fmt.Sprintf("up to %d units and %d refusals too low", rule.UnitsError, rule.RefusalsError)
		}
		rows := []string{"", fmt.Sprintf("%s, the last five minutes on this node (%s)", mark(rule.Name, rule.DryRun), precision), "CLIENT\tID\tUNITS\t\tREFUSALS"}
		var most TopClient
		for _, c := range rule.Clients {
			most.Units, most.Refusals = max(most.Units, c.Units), max(most.Refusals, c.Refusals)
		}
		for _, c := range rule.Clients {
			line := row(c.Client, c.ID, fmt.Sprint(c.Units)) + "\t" + bar(c.Units, most.Units) + "\t"
			rows = append(rows, line+strings.TrimSpace(fmt.Sprintf("%-9d %s", c.Refusals, bar(c.Refusals, most.Refusals))))
		}
		if i == 0 {
			rows = rows[1:]
		}
		printTable(out, rows)
	}
}

// redrawTop clears the terminal and draws in one write, so that it does not flicker.
func redrawTop(out io.Writer, answer Top) {
	screen := bytes.NewBufferString("\x1b[H\x1b[2J")
	printTop(screen, answer)
	_, _ = screen.WriteTo(out) // nobody is left to tell if the output is closed
}

func bar(value, most int64) string {
	const width = 16
	return strings.Repeat("█", int(math.Ceil(width*float64(value)/float64(max(most, 1)))))
}

// shorten keeps a rule that is on many sites to one line. --json has it all.
func shorten(text string) string {
	const longest = 60
	if runes := []rune(text); len(runes) > longest {
		return string(runes[:longest-3]) + "..."
	}
	return text
}

func mark(name string, dryRun bool) string {
	if dryRun {
		return name + " (dry run)"
	}
	return name
}

func seconds(count int64) string {
	if count == 0 {
		return "-"
	}
	return (time.Duration(count) * time.Second).String()
}
