// Package lint_test checks the rules of this repository that golangci-lint has no linter for.
package lint_test

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	root       = "../.."
	modulePath = "github.com/couchflow/couchflow"
)

// goJSON runs the go command in dir, and decodes the series of JSON values that it prints.
func goJSON[T any](t *testing.T, dir string, args ...string) []T {
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir = dir
	cmd.Stderr = os.Stderr
	output, err := cmd.Output()
	require.NoError(t, err)

	var values []T
	decoder := json.NewDecoder(bytes.NewReader(output))
	for decoder.More() {
		var value T
		require.NoError(t, decoder.Decode(&value))
		values = append(values, value)
	}
	require.NotEmpty(t, values)
	return values
}
