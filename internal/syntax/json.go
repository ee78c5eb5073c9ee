package syntax

import (
	"encoding/json"
	"errors"
	"strings"

	"github.com/caddyserver/caddy/v2"
)

// Object decodes a JSON object strictly, and answers foreign field names.
func Object[T any](data []byte, into *T) error {
	err := caddy.StrictUnmarshalJSON(data, into)
	if err == nil {
		return nil
	}
	if _, field, unknown := strings.Cut(err.Error(), "unknown field "); unknown {
		if answer := foreign(strings.Trim(field, `"`)); answer != nil {
			return answer
		}
	}
	return err
}

// Text returns a JSON string's content, or any other value as it is written.
func Text(data []byte) string {
	var text string
	if json.Unmarshal(data, &text) != nil {
		return string(data)
	}
	return text
}

// List decodes a JSON list, or a single value as a list of one.
func List[T any](data []byte) (list []T, err error) {
	if len(data) > 0 && data[0] != '[' && string(data) != "null" {
		data = []byte("[" + string(data) + "]")
	}
	return list, Object(data, &list)
}

// Rename returns err as a mistake in another option, if it is a [Mistake].
func Rename(err error, option string) error {
	if mistake, ok := errors.AsType[*Mistake](err); ok {
		return &Mistake{option, mistake.Problem}
	}
	return err
}
