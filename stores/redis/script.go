package redis

import (
	_ "embed" // for the Lua
	"fmt"
	"slices"
	"strings"
	"sync"

	goredis "github.com/redis/go-redis/v9"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

var (
	//go:embed prelude.lua
	preludeLua string
	//go:embed muldiv.lua
	mulDivLua string
	//go:embed log.lua
	logLua string
	//go:embed cells.lua
	cellsLua string
	//go:embed bans.lua
	bansLua string
	//go:embed adjust.lua
	adjustLua string
	//go:embed driver.lua
	driverLua string
)

// script is the driver with the twins of some algorithms. Redis runs a script
// from its first line on each call, so it holds no part that the call does not use.
type script struct {
	source, sha string
}

// needs is what a call asks of its script.
type needs struct {
	twins         []*engine.Policy // one for each algorithm, by name
	bans, adjusts bool
}

func (n *needs) add(r *request) {
	n.adjusts = n.adjusts || r.op == opAdjust
	for i := range r.claims {
		p := r.claims[i].Policy
		if at, found := n.twinOf(p); !found {
			n.twins = slices.Insert(n.twins, at, p)
		}
		n.bans = n.bans || r.claims[i].Ban() > 0
	}
}

func (n *needs) twinOf(p *engine.Policy) (int, bool) {
	if len(n.twins) > 0 && n.twins[0] == p {
		return 0, true
	}
	return slices.BinarySearchFunc(n.twins, p, func(a, b *engine.Policy) int {
		return strings.Compare(a.Traits().Name, b.Traits().Name)
	})
}

type scriptID struct {
	twins         string
	bans, adjusts bool
}

// scripts holds a script for each set of needs seen.
type scripts struct {
	mu   sync.RWMutex
	byID map[scriptID]*script
}

func (s *scripts) get(n *needs) *script {
	id := scriptID{n.twins[0].Traits().Name, n.bans, n.adjusts}
	for _, p := range n.twins[1:] {
		id.twins += " " + p.Traits().Name
	}
	s.mu.RLock()
	found := s.byID[id]
	s.mu.RUnlock()
	if found != nil {
		return found
	}

	found = compose(n)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byID == nil {
		s.byID = map[scriptID]*script{}
	}
	s.byID[id] = found
	return found
}

func compose(n *needs) *script {
	twins, logs := "", false
	for _, p := range n.twins {
		traits := p.Traits()
		logs = logs || traits.Logs
		twins += fmt.Sprintf("{%t, (function()\n%s\nend)()},\n", traits.Logs, traits.Lua)
	}
	var source string
	for _, part := range []struct {
		needed bool
		lua    string
	}{
		{true, preludeLua},
		{strings.Contains(twins, "muldiv"), mulDivLua},
		{logs, logLua},
		{true, "local twins = {\n" + twins + "}"},
		{true, cellsLua},
		{n.bans, bansLua},
		{n.adjusts, adjustLua},
		{true, driverLua},
	} {
		if part.needed {
			source += part.lua + "\n"
		}
	}
	return &script{source: source, sha: goredis.NewScript(source).Hash()}
}
