package ratelimit

import (
	"cmp"

	"github.com/caddyserver/caddy/v2"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
)

func init() {
	for _, algorithm := range []engine.Algorithm{
		engine.FixedWindow{}, engine.SlidingWindow{}, engine.TokenBucket{},
		engine.GCRA{}, engine.SlidingCounter{}, engine.Concurrency{},
	} {
		RegisterAlgorithm(algorithm)
	}
}

// RegisterAlgorithm makes an algorithm a Caddy module, named as its traits say.
// Call it from an init function.
func RegisterAlgorithm(algorithm engine.Algorithm) {
	caddy.RegisterModule(algorithmModule{algorithm})
}

type algorithmModule struct {
	engine.Algorithm `json:"-"`
}

func (m algorithmModule) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  caddy.ModuleID(AlgorithmNamespace + "." + m.Traits().Name),
		New: func() caddy.Module { return &algorithmModule{m.Algorithm} },
	}
}

func findAlgorithm(word string) (caddy.ModuleInfo, error) {
	return findGuest[engine.Algorithm](AlgorithmNamespace, "algorithm", cmp.Or(word, defaultAlgorithm))
}

// algorithm loads an algorithm's module.
func (a *App) algorithm(word string) (engine.Algorithm, error) {
	info, err := findAlgorithm(word)
	if err != nil {
		return nil, err
	}
	module, err := a.ctx.LoadModuleByID(string(info.ID), nil)
	if err != nil {
		return nil, err
	}
	return module.(engine.Algorithm), nil
}
