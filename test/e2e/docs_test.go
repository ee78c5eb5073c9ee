package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testcaddy"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

const root = "../.."

func readDoc(t *testing.T, name string) string {
	text, err := os.ReadFile(filepath.Join(root, name))
	testenv.Check(t, err)
	return string(text)
}

func pages(t *testing.T) []string {
	names := []string{"README.md", "CHANGELOG.md", "CONTRIBUTING.md"}
	paths, err := filepath.Glob(root + "/docs/*.md")
	testenv.Check(t, err)
	for _, path := range paths {
		names = append(names, "docs/"+filepath.Base(path))
	}
	return names
}

func codeBlocks(text, language string) (blocks []string) {
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(text, -1) {
		blocks = append(blocks, match[1])
	}
	return blocks
}

// docEnv is what the manual's configs read from the environment.
func docEnv(redisAddr string) []string {
	return []string{"REDIS_URL=redis://" + redisAddr, "REDIS_PASSWORD=password", "JWT_SECRET=" + jwtSecret, "ALICE_HASH=" + strings.Fields(account)[1]}
}

func TestEveryConfigInTheManualLoads(t *testing.T) {
	t.Parallel()
	cert, key := testenv.Certificate(t)
	files := strings.NewReplacer("/etc/redis/ca.pem", cert, "/etc/redis/client.pem", cert, "/etc/redis/client.key", key)
	loaded := 0
	for _, page := range pages(t) {
		if page == "docs/extending.md" {
			continue // test/plugin runs it, with its modules
		}
		for language, name := range map[string]string{"caddyfile": "Caddyfile", "json": "caddy.json"} {
			for _, block := range codeBlocks(readDoc(t, page), language) {
				cmd := testcaddy.Command(t, "validate", "--config", testenv.WriteFile(t, name, files.Replace(block)))
				cmd.Env = append(cmd.Env, docEnv("127.0.0.1:6379")...)
				if output, err := cmd.CombinedOutput(); err != nil || strings.Contains(string(output), "not formatted") {
					t.Errorf("%s:\n%s\n%s", page, block, output)
				}
				loaded++
			}
		}
	}
	testenv.Equal(t, "configs were found", loaded > 15, true)
}

func TestLinksInTheManualLeadSomewhere(t *testing.T) {
	for _, page := range pages(t) {
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(readDoc(t, page), -1) {
			target := page
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			heading := regexp.MustCompile("(?im)^#+ " + strings.ReplaceAll(link[2], "-", "[ -]") + `\??$`)
			if text := readDoc(t, target); link[2] != "" && !heading.MatchString(text) {
				t.Errorf("%s links to a missing heading: %s", page, link[0])
			}
		}
	}
}

// runTool runs a program that CI must have, and others may lack.
func runTool(t *testing.T, name string, args ...string) string {
	if _, err := exec.LookPath(name); err != nil && os.Getenv("CI") == "" {
		t.Skip(name, "is not installed")
	}
	output, err := exec.Command(name, args...).CombinedOutput()
	testenv.Equal(t, string(output), err, nil)
	return string(output)
}

func TestFail2banFilter(t *testing.T) {
	t.Parallel()
	n := site(t, `
		log
		ratelimit_engine /real 1 366d {
			key header Key
			log_key
			ban 1h
		}
		ratelimit_engine /dry 1 366d {
			dry_run
			ban 1h
		}`)
	n.Expect("200 429", "/real", "Client-Ip: 203.0.113.7")
	n.Expect("200 429", "/real", "Client-Ip: 2001:db8::7", `Key: ","client_ip":"198.51.100.1"`)
	n.Expect("200 200", "/dry", "Client-Ip: 198.51.100.2")
	for _, message := range []string{"ban started", "rate limit exceeded"} {
		filter := testenv.WriteFile(t, "filter.conf", strings.Replace(codeBlocks(readDoc(t, "docs/operating.md"), "ini")[0], "ban started", message, 1))
		found := runTool(t, "fail2ban-regex", "--usedns=no", "--out=ip", testenv.WriteFile(t, "caddy.log", n.Log()), filter)
		testenv.Equal(t, "addresses", found, "203.0.113.7\n2001:db8::7\n")
	}
}

func TestPrometheusAlerts(t *testing.T) {
	t.Parallel()
	rules := testenv.WriteFile(t, "alerts.yml", codeBlocks(readDoc(t, "docs/operating.md"), "yaml")[0])
	contains(t, runTool(t, "promtool", "test", "rules", testenv.WriteFile(t, "test.yml", fmt.Sprintf(`
rule_files: [%s]
tests:
  - interval: 1m
    input_series:
      - {series: 'caddy_ratelimit_backend_up{backend="redis"}', values: 1x90 0x20}
      - {series: 'caddy_ratelimit_requests_rejected_total{rule="api"}', values: 0+120x90 11400+1200x20}
    alert_rule_test:
      - {eval_time: 89m, alertname: RateLimitBackendDown}
      - {eval_time: 89m, alertname: RateLimitRefusalsRising}
      - eval_time: 93m
        alertname: RateLimitBackendDown
        exp_alerts:
          - {exp_labels: {backend: redis}, exp_annotations: {summary: "Backend redis is down, and on_failure applies"}}
      - eval_time: 101m
        alertname: RateLimitRefusalsRising
        exp_alerts:
          - {exp_labels: {rule: api}, exp_annotations: {summary: "Rule api refuses over three times as much as before"}}
`, rules))), "SUCCESS")
}
