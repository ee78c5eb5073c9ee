package rules

import (
	"archive/zip"
	"os/exec"
	"strings"
	"testing"

	"github.com/ratelimit-engine/caddy-ratelimit-engine/internal/testutil/testenv"
)

func TestEveryZoneLoadsInLowerCase(t *testing.T) {
	root, err := exec.Command("go", "env", "GOROOT").Output()
	testenv.Check(t, err)
	all, err := zip.OpenReader(strings.TrimSpace(string(root)) + "/lib/time/zoneinfo.zip")
	testenv.Check(t, err)
	defer all.Close() //nolint:errcheck // it was only read
	for _, file := range all.File {
		if zone, err := ParseZone(strings.ToLower(file.Name)); err != nil || zone.String() != file.Name {
			t.Errorf("%s: got %v, %v", file.Name, zone, err)
		}
	}
}

func TestOnlyZonesLoad(t *testing.T) {
	for _, name := range []string{"", "Local", "localtime", "Europe", "Europe//Berlin", "./UTC", "/etc/passwd", "+02:00", "zone.tab"} {
		if zone, err := ParseZone(name); err == nil {
			t.Errorf("%q loads as %v", name, zone)
		}
	}
}
