package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testenv"
)

func readDoc(t *testing.T, name string) string {
	text, err := os.ReadFile(filepath.Join("..", "..", name))
	testenv.Check(t, err)
	return string(text)
}
