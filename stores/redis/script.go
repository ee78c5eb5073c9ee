package redis

import (
	_ "embed" // for the Lua
	"fmt"
	"strings"
	"sync"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

var (
	//go:embed prelude.lua
	preludeLua string
	//go:embed log.lua
	logLua string
	//go:embed cells.lua
	cellsLua string
	//go:embed driver.lua
	driverLua string
)

// script is the driver with the twins of some algorithms. Redis runs a script
// from its first line on each call, so it holds no twin that the call lacks.
type script struct {
	source, sha string
}

// scripts holds a script for each set of algorithms seen.
type scripts struct {
	mu      sync.RWMutex
	byNames map[string]*script
}

// get returns the script whose twins are those of the policies, in order.
func (s *scripts) get(policies []*engine.Policy) *script {
	names := policies[0].Traits().Name
	for _, p := range policies[1:] {
		names += " " + p.Traits().Name
	}
	s.mu.RLock()
	found := s.byNames[names]
	s.mu.RUnlock()
	if found != nil {
		return found
	}

	found = compose(policies)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byNames == nil {
		s.byNames = map[string]*script{}
	}
	s.byNames[names] = found
	return found
}

func compose(policies []*engine.Policy) *script {
	var log, twins string
	for _, p := range policies {
		traits := p.Traits()
		if traits.Logs {
			log = logLua
		}
		twins += fmt.Sprintf("{%t, (function()\n%s\nend)()},\n", traits.Logs, traits.Lua)
	}
	source := strings.Join([]string{preludeLua, log, "local twins = {\n" + twins + "}", cellsLua, driverLua}, "\n")
	return &script{source: source, sha: goredis.NewScript(source).Hash()}
}
