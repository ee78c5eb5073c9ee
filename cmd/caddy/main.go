// Command caddy is Caddy with its standard modules and ratelimit_engine.
package main

import (
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/ratelimit-engine/caddy-ratelimit-engine"
)

func main() {
	caddycmd.Main()
}
