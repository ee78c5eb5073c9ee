package admin

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/observe"
)

// caller holds the flags that all subcommands take.
type caller struct {
	address, config, adapter string
	json                     bool
}

// call posts a query, or gets a path if that is nil, and prints the answer.
func call[Answer answer](c *caller, cmd *cobra.Command, path string, query *Query, show func(io.Writer, Answer)) (err error) {
	if c.address, err = caddycmd.DetermineAdminAPIAddress(c.address, nil, c.config, c.adapter); err != nil {
		return err
	}
	method, body := http.MethodGet, io.Reader(nil)
	if query != nil {
		encoded, _ := json.Marshal(query) // strings and numbers always encode
		method, body = http.MethodPost, bytes.NewReader(encoded)
	}
	response, err := caddycmd.AdminAPIRequest(c.address, method, path, nil, body)
	if err != nil {
		return explain(err, c.address)
	}
	defer response.Body.Close() //nolint:errcheck // it was only read
	var answer Answer
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil {
		return fmt.Errorf("%s is not Caddy's admin API: %w", c.address, err)
	}
	if c.json {
		err = printJSON(cmd.OutOrStdout(), answer)
	} else {
		show(cmd.OutOrStdout(), answer)
	}
	if listing, ok := any(answer).(Listing); ok && len(listing.Warnings) > 0 {
		for _, warning := range listing.Warnings {
			cmd.PrintErrln("Warning:", observe.Printable(warning))
		}
		if query == nil {
			return errors.New("the list may be incomplete")
		}
	}
	return err
}

func printJSON[T any](out io.Writer, value T) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// explain digs the API's own message out of Caddy's error.
func explain(err error, address string) error {
	var answer struct{ Error string }
	if start := strings.IndexByte(err.Error(), '{'); start >= 0 && json.Unmarshal([]byte(err.Error()[start:]), &answer) == nil {
		return errors.New(answer.Error)
	}
	return fmt.Errorf("no Caddy with ratelimit_engine answers at %s (set --address or --config): %w", address, err)
}
