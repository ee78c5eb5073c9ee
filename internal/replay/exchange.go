package replay

import (
	"cmp"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/accesslog"
)

// exchange is one logged request on its way through a server, and the writer of its response.
type exchange struct {
	*accesslog.Entry
	server  *server // nil if no site is for its host
	request *http.Request
	header  http.Header

	holds     bool // a rule counts it until its response ends
	hasLasted bool // for its duration

	isRefused, isUnknown bool // under an enforced rule

	doubt      gap      // that makes it unsure which handlers it reaches from here on
	isUnrouted bool     // the doubt is that of a matcher
	passed     []*tally // the rules that it has met
}

type exchangeKey struct{}

func exchangeOf(r *http.Request) *exchange { return r.Context().Value(exchangeKey{}).(*exchange) }

// localAddress stands for the listener, which a log does not name.
var localAddress = context.WithValue(context.Background(), http.LocalAddrContextKey, net.Addr(&net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))

var someTLS = &tls.ConnectionState{HandshakeComplete: true}

// newExchange leaves the request nil if Caddy would have refused it before any route.
func newExchange(e *accesslog.Entry, s *server) *exchange {
	x := &exchange{Entry: e, server: s, header: http.Header{}}
	target, err := url.ParseRequestURI(e.URI)
	if s == nil || err != nil {
		return x
	}
	peer := cmp.Or(e.Peer, e.Client)
	if s.takesLoggedClient {
		peer = cmp.Or(e.Client, e.Peer)
	}
	r := http.Request{
		Method: e.Method, URL: target, RequestURI: e.URI, Host: e.Host, Proto: e.Proto, RemoteAddr: peer,
		Header: make(http.Header, len(e.Headers)), Body: http.NoBody,
	}
	if peer != "@" { // as for a Unix socket
		r.RemoteAddr = net.JoinHostPort(peer, "0")
	}
	if r.ProtoMajor, r.ProtoMinor, _ = http.ParseHTTPVersion(e.Proto); e.IsTLS || e.Format != accesslog.Caddy && s.isHTTPS {
		r.TLS = someTLS
	}
	for _, field := range e.Headers {
		r.Header[field.Name] = append(r.Header[field.Name], field.Value)
	}
	if length := r.Header["Content-Length"]; length != nil {
		r.ContentLength, _ = strconv.ParseInt(length[0], 10, 64) // Caddy has checked it
	}
	x.request = r.WithContext(context.WithValue(localAddress, exchangeKey{}, x))
	return x
}

// status returns the logged one. Caddy logs 0 where Go then sends a 200.
func (x *exchange) status() int { return cmp.Or(int(x.Status), http.StatusOK) }

func (x *exchange) copyResponseHeaders(to http.Header) {
	for _, field := range x.ResponseHeaders {
		if field.Name != "Content-Type" { // the body is not the real one
			to[field.Name] = append(to[field.Name], field.Value)
		}
	}
}

// Header implements [http.ResponseWriter].
func (x *exchange) Header() http.Header { return x.header }

// WriteHeader implements [http.ResponseWriter].
func (*exchange) WriteHeader(int) {}

func (*exchange) Write(body []byte) (int, error) { return len(body), nil }

// ReadFrom takes a stand-in's body without reading it.
func (*exchange) ReadFrom(body io.Reader) (int64, error) {
	if limited, ok := body.(*io.LimitedReader); ok {
		return limited.N, nil
	}
	return io.Copy(io.Discard, body)
}
