package bench

import (
	"bufio"
	"cmp"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

var replayFolder = flag.String("replay-folder", "", "keep the logs, configs and pages of BenchmarkReplay in this folder")

const browser = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/131.0.0.0 Safari/537.36"

// writeLog makes up a day on a site with 20,000 clients: visits of many lengths, more of them
// by day, and one scraper and one guesser of passwords for a while.
func writeLog(b *testing.B, path string, lines int, combined bool) {
	file, err := os.Create(path)
	testenv.Check(b, err)
	out, random := bufio.NewWriterSize(file, 1<<20), rand.New(rand.NewPCG(1, 2))
	var visitors [8]int
	for i := range lines {
		part := float64(i) / float64(lines)
		hour := 23.99 * (part + 0.09*math.Sin(2*math.Pi*part))
		visit := random.IntN(len(visitors))
		if visitors[visit] == 0 || random.IntN(4+3*visit) == 0 {
			visitors[visit] = 1 + random.IntN(20_000)
		}
		client, method, uri, status := fmt.Sprintf("10.0.%d.%d", visitors[visit]/256, visitors[visit]%256), "GET", fmt.Sprint("/api/items/", random.IntN(5000)), 200
		switch chance := random.Float64(); {
		case hour > 14 && hour < 15 && chance < 0.45:
			client, uri = "203.0.113.7", "/api/search?page="+fmt.Sprint(i)
		case hour > 3 && hour < 4 && chance < 0.05:
			client, method, uri, status = "198.51.100.23", "POST", "/login", 401
		case chance > 0.997:
			method, uri, status = "POST", "/login", []int{200, 200, 200, 401}[random.IntN(4)]
		}
		at := time.Date(2027, time.January, 1, 0, 0, 1, 0, time.UTC).Add(time.Duration(hour * float64(time.Hour)))
		if combined {
			_, err = fmt.Fprintf(out, "%s - - [%s] \"%s %s HTTP/2.0\" %d 1532 \"https://example.com/\" %q\n", client, at.Format("02/Jan/2006:15:04:05 -0700"), method, uri, status, browser)
		} else {
			_, err = fmt.Fprintf(out, `{"level":"info","ts":%.6f,"logger":"http.log.access.log0","msg":"handled request","request":{"remote_ip":%[2]q,"remote_port":"41342","client_ip":%[2]q,`+
				`"proto":"HTTP/2.0","method":%q,"host":"example.com","uri":%q,"headers":{"User-Agent":[%q],"Accept":["application/json"],"Accept-Encoding":["gzip, deflate, br, zstd"],`+
				`"Accept-Language":["en-US,en;q=0.9"],"Referer":["https://example.com/"],"Sec-Fetch-Mode":["cors"],"Sec-Fetch-Site":["same-origin"],"Cookie":["REDACTED"]},`+
				`"tls":{"resumed":false,"version":772,"cipher_suite":4865,"proto":"h2","server_name":"example.com"}},"bytes_read":0,"user_id":"","duration":%.9f,"size":1532,"status":%d,`+
				`"resp_headers":{"Server":["Caddy"],"Alt-Svc":["h3=\":443\"; ma=2592000"],"Content-Type":["application/json"],"Content-Length":["1532"]}}`+"\n",
				float64(at.UnixMicro())/1e6, client, method, uri, browser, 0.05*random.ExpFloat64(), status)
		}
		testenv.Check(b, err)
	}
	testenv.Check(b, cmp.Or(out.Flush(), file.Close()))
}

var replayConfigs = map[string]string{
	"typical": `
	ratelimit_engine /api/* 60 1m {
		name api
	}
	ratelimit_engine /login 5 10m {
		name login
		algorithm sliding_window
		response_cost 1 401
		ban 15m
	}`,
	"demanding": `
	ratelimit_engine {
		rule pace {
			algorithm gcra
			limit 300
			wait 2s
		}
		rule download {
			limit 5MB
			window 1d
			response_cost bytes
		}
		rule parallel {
			algorithm concurrency
			limit 8
		}
	}`,
}

// BenchmarkReplay runs the command, from its start to its page, on plain files.
func BenchmarkReplay(b *testing.B) {
	folder := cmp.Or(*replayFolder, b.TempDir())
	for _, test := range []struct {
		config, format string
		lines          int
	}{{"typical", "json", 1e6}, {"typical", "json", 1e7}, {"typical", "combined", 1e6}, {"demanding", "json", 1e6}} {
		b.Run(fmt.Sprint(test.config, "/", test.format, "/", test.lines), func(b *testing.B) {
			log, config := filepath.Join(folder, fmt.Sprint(test.format, test.lines, ".log")), filepath.Join(folder, "Caddyfile."+test.config)
			writeLog(b, log, test.lines, test.format == "combined")
			testenv.Check(b, os.WriteFile(config, []byte("example.com {"+replayConfigs[test.config]+"\n\treverse_proxy app:8080\n}\n"), 0o600))
			for b.Loop() {
				cmd := testcaddy.Command(b, "ratelimit", "replay", "--json", "--config", config, "--html", log+"."+test.config+".html", log)
				output, err := cmd.Output()
				testenv.Check(b, err)
				testenv.Equal(b, "all were replayed", strings.Contains(string(output), fmt.Sprintf(`"requests": %d,`, test.lines)), true)
				b.ReportMetric(float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)/1e3, "MB-resident")
			}
			b.ReportMetric(float64(b.N*test.lines)/b.Elapsed().Seconds(), "lines/s")
		})
	}
}
