package redis

import (
	"context"
	_ "embed" // for the Lua
	"time"

	goredis "github.com/redis/go-redis/v9"
)

//go:embed update.lua
var updateLua string

// textLife outlasts any window.
const textLife = 400 * 24 * time.Hour

// textKey returns the key of a text, or an error if its server is down.
func (s *Store) textKey(name string) (string, error) {
	s.Start()
	slot := digestOf(name)
	srv, err := s.route(slot, monotonic()+s.options.Timeout)
	if err == nil {
		err = srv.downError()
	}
	return string(appendTag(nil, s.options.KeyPrefix, slot)) + ":(" + name + ")", err
}

// Read returns a text of [Store.Update], or "".
func (s *Store) Read(ctx context.Context, name string) (text string, _ error) {
	key, err := s.textKey(name)
	if err != nil {
		return "", err
	}
	cmd := goredis.NewSliceCmd(ctx, "mget", key)
	if err = s.process(ctx, cmd); err == nil {
		text, _ = cmd.Val()[0].(string) // it is nil for a missing key
	}
	return text, err
}

// Update atomically replaces a small text that all nodes share, and keeps it for
// 400 days. change gets "" for a new one. It may be called several times, and
// its last result counts.
func (s *Store) Update(ctx context.Context, name string, change func(string) string) error {
	key, err := s.textKey(name)
	for known := ""; err == nil; {
		cmd := goredis.NewStringCmd(ctx, "eval", updateLua, 1, key, known, change(known), textLife.Milliseconds())
		cmd.SetFirstKeyPos(3)
		if err = s.process(ctx, cmd); cmd.Val() == "" {
			break
		}
		known = cmd.Val()[1:]
	}
	return err
}
