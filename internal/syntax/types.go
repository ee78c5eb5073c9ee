package syntax

import (
	"encoding/json"
	"time"
)

// Strings is a list of strings. In JSON one string will do for a list of one.
type Strings []string

// UnmarshalJSON implements json.Unmarshaler.
func (s *Strings) UnmarshalJSON(data []byte) (err error) {
	*s, err = List[string](data)
	return err
}

// Duration is a string such as "500ms", "1m" or "7d". A number is nanoseconds,
// as everywhere in Caddy. It must come to whole milliseconds, which catches one
// that was meant as seconds or milliseconds.
type Duration time.Duration

func (d Duration) String() string { return FormatDuration(time.Duration(d)) }

// MarshalJSON implements json.Marshaler.
func (d Duration) MarshalJSON() ([]byte, error) { return json.Marshal(d.String()) }

// UnmarshalJSON implements json.Unmarshaler.
func (d *Duration) UnmarshalJSON(data []byte) (err error) {
	var nanoseconds time.Duration
	if string(data) == "null" || json.Unmarshal(data, &nanoseconds) == nil && nanoseconds > 0 && nanoseconds%time.Millisecond == 0 {
		*d = Duration(nanoseconds)
		return nil
	}
	*d, err = ParseDuration("the duration", Text(data))
	return err
}

// Bytes is a number of bytes. In JSON it can also be a string such as "32MB".
type Bytes int64

// ParseBytes parses a number of bytes that is not 0.
func ParseBytes(option, text string) (Bytes, error) {
	size, err := Units(option, text)
	if err == nil && size == 0 {
		err = Mistakef(option, "must not be 0: write a size such as 10MB, or remove it for the default")
	}
	return Bytes(size), err
}

// UnmarshalJSON implements json.Unmarshaler.
func (b *Bytes) UnmarshalJSON(data []byte) (err error) {
	*b, err = ParseBytes("the size", Text(data))
	return err
}
