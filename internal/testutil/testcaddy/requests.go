package testcaddy

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

// Response is a response that has been read.
type Response struct {
	Status int
	Header http.Header
	Body   string
}

// Field returns all values of a header, so that a doubled one shows.
func (r Response) Field(name string) string {
	return strings.Join(r.Header.Values(name), " | ")
}

func send(client *http.Client, method, url, body string, headers []string) (Response, error) {
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return Response{}, err
	}
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		if request.Header.Add(name, value); name == "Host" {
			request.Host = value
		}
	}
	response, err := client.Do(request)
	if err != nil {
		return Response{}, err
	}
	content, err := io.ReadAll(response.Body)
	return Response{response.StatusCode, response.Header, string(content)}, cmp.Or(err, response.Body.Close())
}

// Try sends a request such as "/path" or "POST /path", with headers such as "Name: value".
func (n *Node) Try(request string, headers ...string) (Response, error) {
	method, path, found := strings.Cut(request, " ")
	if !found {
		method, path = http.MethodGet, request
	}
	return send(n.client, method, "http://"+n.Addr+path, "", headers)
}

// Do is [Node.Try] for a request that must get a response. Any goroutine may call it.
func (n *Node) Do(request string, headers ...string) Response {
	n.t.Helper()
	response, err := n.Try(request, headers...)
	if err != nil {
		n.t.Error(err)
	}
	return response
}

// Post sends a body, and must get a response.
func (n *Node) Post(path, body string, headers ...string) Response {
	n.t.Helper()
	response, err := send(n.client, http.MethodPost, "http://"+n.Addr+path, body, headers)
	if err != nil {
		n.t.Error(err)
	}
	return response
}

// Expect repeats a request once for each of the statuses that it must get, as in "200 429".
func (n *Node) Expect(statuses, request string, headers ...string) (last Response) {
	n.t.Helper()
	var got []string
	for range strings.Fields(statuses) {
		last = n.Do(request, headers...)
		got = append(got, fmt.Sprint(last.Status))
	}
	what := fmt.Sprint(request, " ", headers)
	testenv.Equal(n.t, what[:min(len(what), 200)], strings.Join(got, " "), statuses)
	return last
}

// Flood makes a number of requests from several goroutines, and counts the statuses.
func Flood(requests, goroutines int, request func(i int) Response) map[int]int {
	var (
		next     atomic.Int64
		group    sync.WaitGroup
		mu       sync.Mutex
		statuses = map[int]int{}
	)
	for range goroutines {
		group.Go(func() {
			for i := int(next.Add(1)); i <= requests; i = int(next.Add(1)) {
				status := request(i - 1).Status
				mu.Lock()
				statuses[status]++
				mu.Unlock()
			}
		})
	}
	group.Wait()
	return statuses
}

// Redis returns the global option for a backend named redis. Its timeout is
// long, unless the options set one.
func Redis(options ...string) string {
	block := strings.Join(options, "\n")
	if !strings.Contains(block, "timeout") {
		block += "\ntimeout 30s"
	}
	return "ratelimit_engine {\nbackend redis {\n" + block + "\n}\n}"
}
