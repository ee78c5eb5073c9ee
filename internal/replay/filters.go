package replay

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/placeholder"
)

// logFilters are the kinds of filter that the config's logs have, by the placeholder
// whose value they change. A bare prefix stands for all its placeholders.
type logFilters map[string]string

func (f logFilters) add(fields map[string]object) {
	for field, filter := range fields {
		kind := get[string](filter, "filter")
		switch header, isHeader := strings.CutPrefix(field, "request>headers"); {
		case isHeader:
			f[placeholder.Header+http.CanonicalHeaderKey(strings.TrimPrefix(header, ">"))] = kind
		case field == "request>remote_ip" || field == "request>client_ip":
			f[placeholder.ClientIP] = kind
		case field == "user_id":
			f[placeholder.UserID] = kind
		case field == "request>uri" && kind == "query":
			for _, action := range get[[]object](filter, "actions") {
				f[placeholder.Query+get[string](action, "parameter")] = get[string](action, "type")
			}
		case field == "request>uri":
			f[placeholder.Query] = kind
		}
	}
}

// changes reports whether a filter may have changed a value. A hash still tells one key from another.
func (f logFilters) changes(prefix, name, value string, isKey bool) bool {
	switch cmp.Or(f[prefix+name], f[prefix]) {
	case "":
		return false
	case "delete":
		return value == "" // or else this log is not the filtered one
	case "hash":
		return !isKey
	}
	return true
}
