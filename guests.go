package ratelimit

import (
	"cmp"
	"encoding/json"
	"fmt"

	"github.com/caddyserver/caddy/v2"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
)

// Namespaces of the guest modules. The package keyresolvers has that of keys.
const (
	// AlgorithmNamespace holds modules that implement engine.Algorithm.
	AlgorithmNamespace = "http.ratelimit_engine.algorithms"

	// StoreNamespace holds modules that implement [StoreModule].
	StoreNamespace = "http.ratelimit_engine.stores"
)

// findGuest returns the module that an option's word means, which must be a T.
func findGuest[T any](namespace, option, word string) (caddy.ModuleInfo, error) {
	if namespace == StoreNamespace {
		word = storeAlias(word)
	}
	info, err := caddy.GetModule(namespace + "." + word)
	if err != nil {
		var names []string
		for _, module := range caddy.GetModules(namespace) {
			names = append(names, module.ID.Name())
		}
		if word, err = syntax.Choose(option, word, names...); err != nil {
			return info, err
		}
		info, _ = caddy.GetModule(namespace + "." + word)
	}
	if _, ok := info.New().(T); !ok {
		return info, fmt.Errorf("module %s does not implement %T", info.ID, (*T)(nil))
	}
	return info, nil
}

// loadGuest loads a module from an object that holds its name under a key. It
// does what ctx.LoadModule does, but takes the name in any spelling.
func loadGuest[T any](ctx caddy.Context, namespace, key, defaultName string, raw json.RawMessage) (guest T, name string, err error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(raw, &fields); err != nil || fields[key] == nil && defaultName == "" {
		return guest, "", fmt.Errorf("write an object with a field %q that names its kind, beside that kind's options", key)
	}
	info, err := findGuest[T](namespace, key, cmp.Or(syntax.Text(fields[key]), defaultName))
	if err != nil {
		return guest, "", err
	}
	delete(fields, key)
	if raw, _ = json.Marshal(fields); fields == nil { // it was just decoded
		raw = nil
	}
	module, err := ctx.LoadModuleByID(string(info.ID), raw)
	if err != nil {
		return guest, "", err
	}
	return module.(T), info.ID.Name(), nil
}
