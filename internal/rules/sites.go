package rules

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/engine"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/client"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/reload"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/routes"
)

// NameSites gives each unnamed rule the name that its site has had in this process.
func (r *Registry) NameSites(limiters []*routes.Handler) {
	hosts, addresses, blocks := map[string][]string{}, map[string][]string{}, map[string]string{}
	for _, h := range limiters {
		for _, rule := range h.Rules {
			if derivedName.MatchString(rule.Name) { // a site on several ports has it in several servers
				hosts[rule.Name], addresses[rule.Name] = sortedSet(hosts[rule.Name], h.Hosts()), sortedSet(addresses[rule.Name], h.Addresses())
				blocks[rule.Name] = strings.ToLower(strings.Join(h.Describe(), " and ")) // Caddy lowers the case of paths as it loads them
			}
		}
	}
	inFileOrder := slices.SortedFunc(maps.Keys(hosts), func(a, b string) int { return cmp.Or(len(a)-len(b), strings.Compare(a, b)) })
	var applicants []*applicant
	type site struct{ family, place string }
	type block struct {
		site
		matchers string
	}
	inSite, inBlock := map[site]int{}, map[block]int{} // equal rules so far
	for _, name := range inFileOrder {
		place := strings.Join(slices.Concat(hosts[name], addresses[name]), " ")
		named := slices.DeleteFunc(hosts[name], func(host string) bool {
			_, isAddress := client.ParseAddress(host)
			return isAddress || host == "localhost"
		})
		b := block{site{familyOf(name), place}, blocks[name]}
		route := fmt.Sprintf("%.8x#%d", sha256.Sum256([]byte(b.matchers)), inBlock[b]) // a matcher can hold a secret
		applicants = append(applicants, &applicant{owner{Hosts: named, Index: inSite[b.site], Route: route, Places: []string{place}}, name})
		inSite[b.site]++
		inBlock[b]++
	}

	// Loads never overlap, so the table needs no lock.
	kept, table := reload.Keep(r.scope, "", func() *owners { return new(owners) }, nil), owners{}
	maps.Copy(table, *kept)
	for i, name := range table.assign(applicants, r.scope.Clock.Now()) {
		r.names[applicants[i].wish], r.applicants[name], applicants[i].wish = name, applicants[i], name
	}
	r.scope.OnStart(func() { *kept = table })
}

// NameOf returns the name under which a rule of the config runs.
func (r *Registry) NameOf(written string) string { return cmp.Or(r.names[written], written) }

// updater is a store that nodes share, or that outlives the process. The table of owners must then be there too.
type updater interface {
	Update(ctx context.Context, name string, change func(string) string) error
}

const (
	// Requests wait for the table for this long after a start, at most.
	tableGrace = 500 * time.Millisecond

	tableRetry = 100 * time.Millisecond
)

// sharedTable keeps the unnamed rules of one backend under the names that all its nodes agree on.
type sharedTable struct {
	store   updater
	private bool // no other node can change it
	clock   engine.Clock
	members []*member

	started sync.Once
	first   context.Context // ends with the first update, or with tableGrace
	ctx     context.Context
}

// member is an unnamed rule of a sharedTable.
type member struct {
	applicant
	table  *sharedTable
	config engine.PolicyConfig
	policy atomic.Pointer[engine.Policy] // nil until the name is known
	name   *atomic.Pointer[string]       // kept through reloads
}

// join returns nil unless the rule is unnamed and its backend keeps the table.
func (r *Registry) join(rule *Rule, group *Group) *member {
	store, shared := group.Backend.Store().(updater)
	if r.applicants[rule.Name] == nil || !shared {
		return nil
	}
	t := r.tables[group.Backend]
	if t == nil {
		ctx, stop := context.WithCancel(context.Background())
		t = &sharedTable{store: store, private: group.Backend.Type == backend.MemoryName, clock: r.scope.Clock, ctx: ctx}
		r.tables[group.Backend] = t
		r.scope.OnStart(t.start)
		r.scope.OnCleanup(stop)
	}
	m := &member{applicant: *r.applicants[rule.Name], table: t, config: rule.Policy.Config()}
	m.name = reload.Keep(r.scope, group.Backend.Name+" "+rule.Name, func() *atomic.Pointer[string] { return new(atomic.Pointer[string]) }, nil)
	if name := m.name.Load(); name != nil {
		m.wish = *name
		m.policy.Store(m.policyNamed(*name))
	}
	t.members = append(t.members, m)
	return m
}

func (m *member) policyNamed(name string) *engine.Policy {
	config := m.config
	config.Name = name
	policy, _ := engine.NewPolicy(config) // it was valid under the other name
	return policy
}

// currentPolicy goes by the rule's name on this node until the store has answered.
func (m *member) currentPolicy() *engine.Policy {
	if m.policy.Load() == nil {
		m.table.start() // apps start in any order
		<-m.table.first.Done()
		m.policy.CompareAndSwap(nil, m.policyNamed(m.config.Name))
	}
	return m.policy.Load()
}

func (t *sharedTable) start() {
	t.started.Do(func() {
		var tried context.CancelFunc
		t.first, tried = context.WithTimeout(t.ctx, tableGrace)
		go func() {
			for pause := time.Duration(0); t.ctx.Err() == nil; tried() {
				select {
				case <-t.ctx.Done():
				case <-time.After(pause):
					if pause = tableRetry; t.update() == nil {
						pause = t.refreshInterval()
					}
				}
			}
		}()
	})
}

// refreshInterval is how soon a node notices that the store has lost the table.
// Another node may then number equal rules differently, so with those it is
// short, as far as the table's size allows.
func (t *sharedTable) refreshInterval() time.Duration {
	if t.private || !slices.ContainsFunc(t.members, func(m *member) bool { return m.wish != familyOf(m.wish) }) {
		return time.Minute
	}
	return min(max(time.Duration(len(t.members))*10*time.Millisecond, time.Second), time.Minute)
}

func (t *sharedTable) update() error {
	applicants := make([]*applicant, len(t.members))
	for i, m := range t.members {
		applicants[i] = &m.applicant
	}
	var names []string
	err := t.store.Update(t.ctx, "sites", func(stored string) string {
		var table owners
		if json.Unmarshal([]byte(stored), &table) != nil || table == nil {
			table = owners{}
		}
		names = table.assign(applicants, t.clock.Now())
		encoded, _ := json.Marshal(table) // strings and numbers always encode
		return string(encoded)
	})
	for i := 0; err == nil && i < len(names); i++ {
		m := t.members[i]
		m.wish = names[i]
		m.name.Store(&names[i])
		if policy := m.policy.Load(); policy == nil || policy.Config().Name != names[i] {
			m.policy.Store(m.policyNamed(names[i]))
		}
	}
	return err
}
