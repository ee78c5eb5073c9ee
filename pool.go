package ratelimit

import "github.com/caddyserver/caddy/v2"

// pool holds what outlives a config, for as long as any config uses it.
var pool = caddy.NewUsagePool()

// poolKey tells the values of one type apart.
type poolKey[T any] struct{ name string }

type pooled[T any] struct {
	value   T
	discard func(T)
}

func (p pooled[T]) Destruct() error {
	if p.discard != nil {
		p.discard(p.value)
	}
	return nil
}

// share returns the T of a name that the running config uses, or opens one. If
// discard is not nil, it is called when the last config lets go.
func share[T any](a *App, name string, open func() (T, error), discard func(T)) (value T, err error) {
	key := poolKey[T]{name}
	shared, _, err := pool.LoadOrNew(key, func() (caddy.Destructor, error) {
		value, err := open()
		return pooled[T]{value, discard}, err
	})
	if err != nil {
		return value, err
	}
	a.onCleanup = append(a.onCleanup, func() { _, _ = pool.Delete(key) }) // Destruct never fails
	return shared.(pooled[T]).value, nil
}
