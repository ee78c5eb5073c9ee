version: "2"

run:
  timeout: 10m

linters:
  default: standard
  enable:
    - copyloopvar
    - errorlint
    - gocognit
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
  settings:
    gocognit:
      min-complexity: 35
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    rules:
      # The manual quotes this package, and explains it there.
      - path: test/plugin/
        linters: [revive]
        text: exported

formatters:
  enable:
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/ratelimit-engine/caddy-ratelimit-engine
