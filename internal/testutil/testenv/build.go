package testenv

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// Build compiles the main package in dir, and returns the program's path. It builds without cgo, and
// without the race detector, which would distort the program's speed and memory.
func Build(t testing.TB, dir string) string {
	t.Helper()
	return build(t, dir, "CGO_ENABLED=0", "-race=false")
}

// BuildLikeTests is like Build, but uses the race detector if the tests do.
func BuildLikeTests(t testing.TB, dir string) string {
	t.Helper()
	if raceEnabled {
		return build(t, dir, "CGO_ENABLED=1", "-race")
	}
	return Build(t, dir)
}

func build(t testing.TB, dir, cgoSetting, raceFlag string) string {
	t.Helper()
	program := filepath.Join(t.TempDir(), "program")
	cmd := exec.CommandContext(t.Context(), "go", "build", raceFlag, "-buildvcs=false", "-ldflags=-w", "-o", program, ".")
	cmd.Dir = dir // The package is built in its own module, which may not be the test's.
	cmd.Env = append(cmd.Environ(), cgoSetting)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return program
}
