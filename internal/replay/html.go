package replay

import (
	_ "embed" // for the page
	"fmt"
	"html/template"
	"io"
	"math"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/go-analyze/charts"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

//go:embed page.html
var page string

// WriteHTML writes the report as one page, with no script and nothing to fetch.
func (r *Report) WriteHTML(to io.Writer) error {
	parsed, err := template.New("page").Funcs(template.FuncMap{
		"step":     func() string { return syntax.FormatDuration(r.timeline.step) },
		"headings": func() []string { return refusedHeadings },
		"overall":  func() (template.HTML, error) { return r.timeline.chart(2*chartWidth, r.traffic, r.refusals) },
		"overTime": func(rule *RuleReport) (template.HTML, error) {
			return r.timeline.chart(chartWidth, rule.traffic, rule.refusals)
		},
		"byLimit": (*RuleReport).chart,
	}).Parse(page)
	if err != nil {
		return err
	}
	return parsed.Execute(to, r)
}

const chartWidth, chartHeight = 550, 240

var theme = charts.GetTheme(charts.ThemeLight).WithSeriesColors([]charts.Color{charts.ColorFromHex("3b6fb6"), charts.ColorFromHex("d1392b")})

var smallFont = charts.NewFontStyleWithSize(9.5)

// short writes 1500 as 1.5k.
func short(number float64) string {
	if number < 1000 {
		return humanize.FtoaWithDigits(number, 1)
	}
	return strings.ReplaceAll(humanize.SIWithDigits(number, 1, ""), " ", "")
}

// draw takes no text from a log, so its SVG needs no escapes.
func draw(width int, labels []string, option charts.LineChartOption) (template.HTML, error) {
	option.Theme, option.LineStrokeWidth, option.Padding = theme, 1.5, charts.NewBoxEqual(8)
	option.XAxis = charts.XAxisOption{Labels: labels, LabelCount: min(len(labels), width/90), BoundaryGap: new(false), LabelFontStyle: smallFont}
	option.YAxis[0].Min, option.YAxis[0].LabelCount, option.YAxis[0].LabelFontStyle, option.Legend.FontStyle = new(0.0), 5, smallFont, smallFont
	option.YAxis[0].PreferNiceIntervals, option.Legend.Symbol = new(true), charts.SymbolDot
	painter := charts.NewPainter(charts.PainterOptions{OutputFormat: charts.ChartOutputSVG, Width: width, Height: chartHeight})
	if err := painter.LineChart(option); err != nil {
		return "", err
	}
	svg, err := painter.Bytes()
	return template.HTML(svg), err
}

func (t timeline) chart(width int, traffic, refusals []int64) (template.HTML, error) {
	layout := "Jan 2"
	switch span := time.Duration(t.steps) * t.step; {
	case span <= 15*time.Minute:
		layout = time.TimeOnly
	case span <= 25*time.Hour:
		layout = "15:04"
	case span <= 7*24*time.Hour:
		layout = "Jan 2 15:04"
	}
	// A line needs two points.
	labels, values := make([]string, max(t.steps, 2)), [][]float64{make([]float64, max(t.steps, 2)), make([]float64, max(t.steps, 2))}
	for i := range labels {
		if labels[i] = instant(t.start + int64(i)*t.step.Microseconds()).Format(layout); i < t.steps {
			values[0][i], values[1][i] = float64(traffic[i]), float64(refusals[i])
		}
	}
	option := charts.NewLineChartOptionWithData(values)
	option.Legend.SeriesNames, option.Symbol = []string{"Requests", "Refusals"}, charts.Symbol{Shape: charts.SymbolNone}
	option.YAxis[0].ValueFormatter = short
	return draw(width, labels, option)
}

// chart has limits on a logarithmic scale, from below the rule's own to above the highest need.
func (r *RuleReport) chart() (template.HTML, error) {
	const points = 100
	spareable := r.needs[:sort.Search(len(r.needs), func(i int) bool { return r.needs[i] >= never })]
	today := max(r.Limit, 1)
	low, high := float64(max(1, min(atLeast(r.needs, 500), today/2))), 1.2*float64(slices.Max(append([]int64{today, 10}, spareable...)))
	limits := []int64{today}
	for i := range points + 1 {
		limits = append(limits, int64(math.Round(low*math.Pow(high/low, float64(i)/points))))
	}
	slices.Sort(limits)
	var labels []string
	shares, marked := make([]float64, len(limits)), slices.Repeat([]float64{charts.GetNullValue()}, len(limits))
	for i, limit := range limits {
		spared := sort.Search(len(r.needs), func(i int) bool { return r.needs[i] > limit })
		labels, shares[i] = append(labels, short(float64(limit))), 100*float64(len(r.needs)-spared)/float64(len(r.needs))
	}
	at := slices.Index(limits, today)
	marked[at] = shares[at]
	option := charts.NewLineChartOptionWithData([][]float64{shares, marked})
	option.Symbol, option.SeriesList[1].Symbol = charts.Symbol{Shape: charts.SymbolNone}, charts.Symbol{Shape: charts.SymbolDot, Size: 5}
	option.Legend.SeriesNames = []string{"Clients hit", fmt.Sprintf("Today's limit: %d", r.Limit)}
	option.YAxis[0].ValueFormatter = func(share float64) string { return fmt.Sprintf("%.3g%%", share) }
	return draw(chartWidth, labels, option)
}
