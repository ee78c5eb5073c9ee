package syntax

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
)

// Object decodes a JSON object strictly, and answers foreign field names.
func Object[T any](data []byte, into *T) error {
	err := caddy.StrictUnmarshalJSON(data, into)
	if err == nil {
		return nil
	}
	if field, unknown := strings.CutPrefix(err.Error(), "json: unknown field "); unknown {
		return cmp.Or(foreign(strings.Trim(field, `"`)), fmt.Errorf("%s is not one of its fields", field))
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		wanted := map[reflect.Kind]string{reflect.Bool: "true or false", reflect.String: "a string", reflect.Slice: "a list", reflect.Struct: "an object"}
		return Mistakef(cmp.Or(mismatch.Field, "a value"), "is a JSON %s: write %s", mismatch.Value, cmp.Or(wanted[mismatch.Type.Kind()], "a whole number"))
	}
	return err
}

// Text returns a JSON string's content, or any other value as it is written,
// but for 100.0 and 1e2, which come back as 100.
func Text(data []byte) string {
	var text string
	if number, err := strconv.ParseFloat(string(data), 64); err == nil && bytes.ContainsAny(data, ".eE") {
		return strconv.FormatFloat(number, 'f', -1, 64)
	}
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
