package bench

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/golang-jwt/jwt/v5"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

// load runs a Caddyfile's sites in this process.
func load(b *testing.B, sites string) {
	config, _, err := caddyconfig.GetAdapter("caddyfile").Adapt(
		[]byte("{\nadmin off\npersist_config off\ndefault_bind 127.0.0.1\nratelimit_engine {\nbackend memory {\npersist off\n}\n}\nlog {\noutput discard\n}\n}\n"+sites), nil)
	testenv.Check(b, err)
	testenv.Check(b, caddy.Load(config, true))
}

type nullWriter struct {
	header http.Header
	status int
}

func (w *nullWriter) Header() http.Header            { return w.header }
func (w *nullWriter) WriteHeader(status int)         { w.status = status }
func (w *nullWriter) Write(body []byte) (int, error) { return len(body), nil }

func rule(options string) string {
	return "ratelimit_engine {\nlimit 1000000000\n" + options + "\n}"
}

func rules(count int) string {
	var blocks string
	for i := range count {
		blocks += fmt.Sprintf("rule r%d {\nlimit 1000000000\n}\n", i)
	}
	return "ratelimit_engine {\n" + blocks + "}"
}

// signer returns a jwt block, and a token for it.
func signer(b *testing.B, method jwt.SigningMethod, key crypto.Signer, padding int) (block, token string) {
	der, err := x509.MarshalPKIXPublicKey(key.Public())
	testenv.Check(b, err)
	token, err = jwt.NewWithClaims(method, jwt.MapClaims{"sub": "alice", "pad": strings.Repeat("x", padding)}).SignedString(key)
	testenv.Check(b, err)
	file := testenv.WriteFile(b, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der})))
	return rule("jwt {\npublic_key_file " + file + "\n}\nkey jwt sub\non_missing_key reject"), token
}

// BenchmarkHandler times a request through Caddy's server without a socket, on
// 10,000 clients. Subtract "bare" to get a feature's cost.
func BenchmarkHandler(b *testing.B) {
	type variant struct {
		name, directive, token string
		status                 int
	}
	variants := []variant{
		{name: "bare"}, {name: "ceiling", directive: "reference"},
		{name: "rules=1", directive: rules(1)}, {name: "rules=3", directive: rules(3)}, {name: "rules=10", directive: rules(10)},
		{name: "refused", directive: rule("cost {header.Large}"), status: http.StatusTooManyRequests},
	}
	for _, options := range []string{
		"algorithm sliding_window", "algorithm token_bucket", "algorithm gcra", "algorithm sliding_counter", "algorithm concurrency",
		"key header Key", "key global", "key {cookie.session}", "key {query.key}", "key {host}:{client_ip}", "key ip {\nipv4_prefix 24\n}",
		"headers none", "headers reset", "headers draft-11", "headers draft-12",
		"ban 1h", "response_cost 2", "response_cost 2\nban 1h", "dry_run", "burst {header.Large} 5\nalgorithm gcra",
	} {
		variants = append(variants, variant{name: strings.Join(strings.Fields(options), "_"), directive: rule(options)})
	}
	for _, count := range []int{10, 100_000} {
		exempt := "exempt 1" + strings.Join(addresses(count), " 1") // 110.0.0.0 and on, where no client is
		variants = append(variants, variant{name: fmt.Sprint("exempt=", count), directive: rule(exempt)})
	}
	rsaKey, _ := rsa.GenerateKey(rand.Reader, 2048)
	ecKey, _ := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	for _, padding := range []int{300, 6000} {
		for i, method := range []jwt.SigningMethod{jwt.SigningMethodRS256, jwt.SigningMethodES256} {
			directive, token := signer(b, method, []crypto.Signer{rsaKey, ecKey}[i], padding)
			variants = append(variants, variant{name: fmt.Sprint("jwt=", method.Alg(), "_", padding, "B"), directive: directive, token: token})
		}
	}

	clients := addresses(10_000)
	for i := range clients {
		clients[i] += ":1234"
	}
	for _, v := range variants {
		b.Run(v.name, func(b *testing.B) {
			load(b, fmt.Sprintf(":%d {\n%s\nrespond ok\n}", testenv.FreePort(b), v.directive))
			defer caddy.Stop() //nolint:errcheck // it only drops the counters
			app, err := caddy.ActiveContext().App("http")
			testenv.Check(b, err)
			server, r := app.(*caddyhttp.App).Servers["srv0"], httptest.NewRequest(http.MethodGet, "/?key=k", nil)
			r.Header = http.Header{"Key": {"k"}, "Cookie": {"a=b; session=s"}, "Large": {"2000000000"}, "Authorization": {"Bearer " + v.token}}
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				w := &nullWriter{header: http.Header{}}
				r.RemoteAddr = clients[i%len(clients)]
				if server.ServeHTTP(w, r); w.status != max(v.status, http.StatusOK) {
					b.Fatalf("status %d", w.status)
				}
			}
		})
	}
}

// BenchmarkSites adapts and loads 1,000 sites, over the same ones after the first time.
func BenchmarkSites(b *testing.B) {
	for _, variant := range [][2]string{{"bare", ""}, {"limited", rule("key {header.Key}\njwt {\nsecret s\n}")}} {
		b.Run(variant[0], func(b *testing.B) {
			var sites strings.Builder
			port := testenv.FreePort(b)
			for i := range 1000 {
				fmt.Fprintf(&sites, "http://site%d.test:%d {\n%s\nrespond ok\n}\n", i, port, variant[1])
			}
			defer caddy.Stop() //nolint:errcheck // it only drops the counters
			for b.Loop() {
				load(b, sites.String())
			}
		})
	}
}
