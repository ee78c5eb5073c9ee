package e2e

import (
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"net/url"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/redistest"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

type dashboard struct {
	Templating struct {
		List []struct{ Type, Query string }
	}
	Panels []struct {
		Title   string
		Targets []struct{ Expr string }
	}
}

// highest returns the highest value that Prometheus has for a query, or NaN.
func highest(address, query string) float64 {
	var answer struct {
		Data struct {
			Result []struct{ Value [2]json.RawMessage }
		}
	}
	if response, err := http.Get("http://" + address + "/api/v1/query?query=" + url.QueryEscape(query)); err == nil {
		_ = json.NewDecoder(response.Body).Decode(&answer) // it may not be ready
		_ = response.Body.Close()
	}
	most := math.NaN()
	for _, series := range answer.Data.Result {
		if value, _ := strconv.ParseFloat(strings.Trim(string(series.Value[1]), `"`), 64); value > most || math.IsNaN(most) {
			most = value
		}
	}
	return most
}

func TestEachQueryOfTheDashboardHasData(t *testing.T) {
	t.Parallel()
	runTool(t, "prometheus", "--version")
	n := testcaddy.Start(t, config{
		Global: "ratelimit_engine {\nbackend memory {\nmax_keys 5\n}\nbackend redis {\nurl " + redistest.Start(t).Addr + "\ntimeout 30s\n}\n}",
		Site: `
			ratelimit_engine /banning 1 366d {
				backend memory
				ban 1h
			}
			ratelimit_engine /dry 1 366d {
				dry_run
			}
			ratelimit_engine /waiting 1 20ms {
				algorithm gcra
				wait 10s
			}`,
	})
	run(t, n, "ban", "192.0.2.1", "1h")
	address := testenv.FreeAddr(t)
	scrape := fmt.Sprintf("scrape_configs: [{job_name: caddy, scrape_interval: 250ms, static_configs: [{targets: [%q]}]}]", n.AdminAddr)
	prometheus := exec.Command("prometheus", "--web.listen-address="+address, "--storage.tsdb.path="+t.TempDir(), "--config.file="+testenv.WriteFile(t, "prometheus.yml", scrape))
	testenv.Check(t, prometheus.Start())
	t.Cleanup(func() {
		_ = prometheus.Process.Kill()
		_ = prometheus.Wait()
	})

	board, queries := decode[dashboard](t, readDoc(t, "docs/dashboard.json")), map[string]string{}
	for _, variable := range board.Templating.List[1:] {
		queries[regexp.MustCompile(`label_values\((\w+), (\w+)\)`).ReplaceAllString(variable.Query, `count(${1}{${2}!=""})`)] = variable.Type
	}
	for _, panel := range board.Panels {
		for _, target := range panel.Targets {
			queries[strings.NewReplacer("$__rate_interval", "1m", "$instance", ".*", "$rule", ".*").Replace(target.Expr)] = panel.Title
		}
	}
	testenv.Equal(t, "there are queries", len(queries) > len(board.Panels), true)
	mayBeZero, clients := []string{"Waiting now", "Backend failures"}, 0
	for query, title := range queries {
		testenv.Eventually(t, title+" has data: "+query, func() bool {
			for _, path := range []string{"/banning", "/banning", "/dry", "/dry", "/waiting", "/waiting"} {
				n.Do(path, fmt.Sprintf("Client-Ip: 10.0.%d.%d", clients/256, clients%256))
			}
			clients++
			value := highest(address, query)
			return value > 0 || value == 0 && slices.Contains(mayBeZero, title)
		})
	}
}
