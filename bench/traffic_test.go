package bench

import (
	"fmt"
	"math/rand/v2"
)

// traffic is what callers ask of a limiter.
type traffic struct {
	callers int
	keys    []string
	skewed  bool // by Zipf's law, with the exponent 1.1; otherwise all keys are as likely
	spent   bool // every key is over its limit; otherwise none reaches it
}

// addresses returns distinct keys that look like clients' addresses.
func addresses(count int) []string {
	keys := make([]string, count)
	for i := range keys {
		keys[i] = fmt.Sprintf("10.%d.%d.%d", i>>16, i>>8&255, i&255)
	}
	return keys
}

// source returns one caller's supply of keys.
func (t traffic) source() func() string {
	if !t.skewed {
		return func() string { return t.keys[rand.IntN(len(t.keys))] }
	}
	zipf := rand.NewZipf(rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64())), 1.1, 1, uint64(len(t.keys)-1))
	return func() string { return t.keys[zipf.Uint64()] }
}
