package token

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/golang-jwt/jwt/v5"
)

const (
	refreshInterval = 5 * time.Minute
	fetchPause      = 3 * time.Second // the least time between fetches
	fetchTimeout    = 10 * time.Second
	maxKeySetSize   = 1 << 20

	// Tokens that arrive while the very first fetch is under way wait for it,
	// until this long after it began. Otherwise good tokens would fail at start-up.
	startupGrace = 500 * time.Millisecond
)

// KeySet follows a JWKS endpoint in the background, and keeps the last good keys.
type KeySet struct {
	url    string
	client *http.Client
	report func(error)

	keys       atomic.Pointer[keys]
	unknownKey chan struct{}

	started sync.Once
	warm    context.Context // ends with the first fetch, or with startupGrace
	ctx     context.Context
	stop    context.CancelFunc
}

type keys struct {
	document []byte
	list     []jose.JSONWebKey
}

// NewKeySet does not use the network. It calls report with the error that starts
// an outage, and with nil at its end.
func NewKeySet(url string, report func(error)) *KeySet {
	s := &KeySet{url: url, client: &http.Client{Timeout: fetchTimeout}, report: report, unknownKey: make(chan struct{}, 1)}
	s.ctx, s.stop = context.WithCancel(context.Background())
	return s
}

// Start begins to fetch. The first token does so too.
func (s *KeySet) Start() {
	s.started.Do(func() {
		var fetched context.CancelFunc
		s.warm, fetched = context.WithTimeout(s.ctx, startupGrace)
		go s.follow(fetched)
	})
}

// Stop ends the fetching. The last keys still serve.
func (s *KeySet) Stop() { s.stop() }

func (s *KeySet) current() *keys {
	if s.keys.Load() == nil {
		s.Start()
		<-s.warm.Done()
	}
	return s.keys.Load()
}

// candidates returns the keys that may have signed a token. If there is none, it
// asks for a fetch and does not wait.
func (s *KeySet) candidates(current *keys, t *jwt.Token) (set jwt.VerificationKeySet) {
	id, _ := t.Header["kid"].(string)
	if current != nil {
		for _, key := range current.list {
			if (id == "" || key.KeyID == "" || key.KeyID == id) && (key.Algorithm == "" || key.Algorithm == t.Method.Alg()) {
				set.Keys = append(set.Keys, key.Key)
			}
		}
	}
	if len(set.Keys) == 0 {
		select {
		case s.unknownKey <- struct{}{}:
		default:
		}
	}
	return set
}

func (s *KeySet) follow(fetched func()) {
	for failing := false; ; {
		err := s.fetch()
		fetched()
		if s.ctx.Err() != nil {
			return
		}
		if (err != nil) != failing {
			failing = !failing
			s.report(err)
		}
		s.pause(fetchPause, nil)
		if !failing {
			s.pause(refreshInterval-fetchPause, s.unknownKey)
		}
	}
}

func (s *KeySet) pause(duration time.Duration, early <-chan struct{}) {
	select {
	case <-s.ctx.Done():
	case <-early:
	case <-time.After(duration):
	}
}

func (s *KeySet) fetch() error {
	document, err := s.download()
	if err != nil {
		if withURL, ok := errors.AsType[*url.Error](err); ok {
			return withURL.Err // the URL may hold a secret
		}
		return err
	}
	if known := s.keys.Load(); known != nil && bytes.Equal(known.document, document) {
		return nil // the same keys keep the cached tokens good
	}
	var set struct{ Keys []json.RawMessage }
	if err := json.Unmarshal(document, &set); err != nil {
		return fmt.Errorf("the answer is not a key set of at most 1 MiB: %w", err)
	}
	fresh := &keys{document: document}
	for _, raw := range set.Keys {
		// One key of an unknown kind must not spoil the others.
		if key := (jose.JSONWebKey{}); key.UnmarshalJSON(raw) == nil && key.IsPublic() && key.Use != "enc" {
			fresh.list = append(fresh.list, key)
		}
	}
	if len(fresh.list) == 0 {
		return errors.New("the answer holds no public signing key")
	}
	s.keys.Store(fresh)
	return nil
}

func (s *KeySet) download() ([]byte, error) {
	request, err := http.NewRequestWithContext(s.ctx, http.MethodGet, s.url, nil)
	if err != nil {
		return nil, err
	}
	response, err := s.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close() //nolint:errcheck // it was only read
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the endpoint answered %d", response.StatusCode)
	}
	return io.ReadAll(io.LimitReader(response.Body, maxKeySetSize))
}
