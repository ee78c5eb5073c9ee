package replay

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/accesslog"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/backend"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/syntax"
	"github.com/ratelimit-engine/caddy-ratelimit-engine/stores/memory"
)

// object is a part of a config. Whatever is not as expected is left for Caddy to report.
type object map[string]json.RawMessage

func get[T any](o object, name string) (value T) {
	_ = json.Unmarshal(o[name], &value)
	return value
}

func encode[T any](value T) json.RawMessage {
	raw, _ := json.Marshal(value) // it came from JSON
	return raw
}

// edit changes a field, if the object has it.
func edit[T any](o object, name string, change func(T) T) {
	var value T
	if string(o[name]) != "null" && json.Unmarshal(o[name], &value) == nil {
		o[name] = encode(change(value))
	}
}

// config is what is left of a Caddy config without all that reaches beyond the process.
type config struct {
	limiter json.RawMessage
	servers map[string]object
	log     accesslog.Options
	notes   []string

	takesLoggedClient []string // the servers whose trusted proxies cannot be loaded
	filters           logFilters
	madeOf            map[string][]string // the placeholders that map and vars set
	keepsAllHeaders   bool
}

func (c *config) note(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(c.notes, note) {
		c.notes = append(c.notes, note)
	}
}

// readConfig adapts a file as Caddy does.
func readConfig(path, adapter string) (*config, error) {
	c := &config{filters: logFilters{}, madeOf: map[string][]string{}}
	text, err := c.adapt(path, adapter)
	if err != nil {
		return nil, err
	}
	var whole struct {
		Logging struct {
			Logs map[string]struct{ Encoder object }
		}
		Apps struct {
			HTTP    struct{ Servers map[string]object }
			Limiter object `json:"ratelimit_engine"`
		}
	}
	if len(text) == 0 {
		return nil, errors.New("there is no Caddyfile here: name the config with --config")
	}
	if err := json.Unmarshal([]byte(syntax.Decode(string(text))), &whole); err != nil {
		return nil, fmt.Errorf("the config is not valid: %w", err)
	}
	for _, name := range slices.Sorted(maps.Keys(whole.Logging.Logs)) {
		c.readEncoder(whole.Logging.Logs[name].Encoder)
	}
	c.limiter, c.servers = inMemory(whole.Apps.Limiter), whole.Apps.HTTP.Servers
	for _, name := range slices.Sorted(maps.Keys(c.servers)) {
		c.servers[name] = c.server(name, c.servers[name])
	}
	if !c.keepsAllHeaders {
		c.log.Headers = headersIn(encode(c.servers))
	}
	return c, nil
}

var (
	variable  = regexp.MustCompile(`\{\$(\w+)\}`)
	errorFile = regexp.MustCompile(`at (\S+):(\d+)`)
)

// adapt gives a stand-in to the variables that a Caddyfile cannot do without, since those are mostly secrets.
func (c *config) adapt(path, adapter string) ([]byte, error) {
	text, _, _, firstErr := caddycmd.LoadConfig(path, adapter)
	for err := firstErr; err != nil; text, _, _, err = caddycmd.LoadConfig(path, adapter) {
		place := errorFile.FindStringSubmatch(err.Error())
		if place == nil {
			return nil, firstErr
		}
		source, _ := os.ReadFile(place[1]) // without it, no variable is found
		name := unsetNear(string(source), place[2])
		if name == "" || os.Setenv(name, "unset") != nil {
			return nil, firstErr
		}
		c.note("The variable %s is not set, and was taken to be %q.", name, "unset")
	}
	return text, nil
}

// unsetNear returns the variable without a value that is nearest to a line, or "".
func unsetNear(source, line string) (name string) {
	number, _ := strconv.Atoi(line) // it is digits
	nearest := math.MaxInt
	for i, text := range strings.Split(source, "\n") {
		for _, match := range variable.FindAllStringSubmatch(text, -1) {
			if distance := max(i+1-number, number-i-1); os.Getenv(match[1]) == "" && distance < nearest {
				name, nearest = match[1], distance
			}
		}
	}
	return name
}

var durationUnits = map[string]time.Duration{
	"ms": time.Millisecond, "milli": time.Millisecond, "millis": time.Millisecond, "ns": time.Nanosecond, "nano": time.Nanosecond, "nanos": time.Nanosecond,
}

func (c *config) readEncoder(encoder object) {
	if encoder == nil {
		return
	}
	if layout := get[string](encoder, "time_format"); strings.Contains(layout, "06") {
		c.log.TimeLayouts = append(c.log.TimeLayouts, layout)
	}
	c.log.DurationUnit = cmp.Or(c.log.DurationUnit, durationUnits[get[string](encoder, "duration_format")])
	if c.log.TimeField = cmp.Or(c.log.TimeField, get[string](encoder, "time_key")); get[bool](encoder, "time_local") {
		c.log.Zone = time.Local
	}
	if get[string](encoder, "format") == "filter" {
		c.filters.add(get[map[string]object](encoder, "fields"))
	}
	c.readEncoder(get[object](encoder, "wrap"))
}

// inMemory keeps the names of the backends. Those in memory also keep their bound.
func inMemory(app object) json.RawMessage {
	backends := map[string]object{}
	for name, declared := range get[map[string]object](app, "backends") {
		backends[name] = object{"type": encode(backend.MemoryName), "max_keys": encode(memory.MostKeys)}
		if backend.Unalias(cmp.Or(get[string](declared, "type"), name)) == backend.MemoryName {
			backends[name]["max_keys"] = encode(get[int](declared, "max_keys"))
		}
	}
	return encode(object{"backends": encode(backends)})
}

var word = regexp.MustCompile(`[\w-]+`)

// headersIn returns those that a config may read: any that it names, and those that the limiter always looks at.
func headersIn(config []byte) map[string]bool {
	names := map[string]bool{}
	for _, name := range word.FindAllString(string(config)+" Authorization Cookie Origin Access-Control-Request-Method Content-Length X-Forwarded-For", -1) {
		names[http.CanonicalHeaderKey(name)] = true
	}
	names["Content-Type"] = names["Content-Type"] || bytes.Contains(config, []byte("grpc"))
	return names
}
