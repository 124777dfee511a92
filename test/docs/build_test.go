package docs_test

import (
	"encoding/json"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// goCommand returns a go command that sees each text as the only file of a package of that name in
// this directory. The packages have the same paths in every run, so the build cache serves them.
func goCommand(t *testing.T, fileName string, packages map[string]string, verb string, args ...string) *exec.Cmd {
	dir := t.TempDir()
	overlay := map[string]string{}
	for name, text := range packages {
		path, err := filepath.Abs(filepath.Join(name, fileName))
		require.NoError(t, err)
		overlay[path] = filepath.Join(dir, name+".go")
		require.NoError(t, os.WriteFile(overlay[path], []byte(text), 0o600))
	}
	replacements, err := json.Marshal(map[string]any{"Replace": overlay})
	require.NoError(t, err)
	overlayFile := filepath.Join(dir, "overlay.json")
	require.NoError(t, os.WriteFile(overlayFile, replacements, 0o600))

	cmd := exec.CommandContext(t.Context(), "go", append([]string{verb, "-overlay", overlayFile}, args...)...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	return cmd
}

// requireSnippetsCompile builds each snippet as a package. A snippet that is not a whole file
// follows the preamble, whose names it may use, and may leave its variables unused.
func requireSnippetsCompile(t *testing.T, preamble string, snippets map[string]string) {
	snippets = maps.Clone(snippets)
	snippets["wrong"] = "unused, err := couch.New(couch.Config{Address: url})\n"
	packages := map[string]string{}
	for name, text := range snippets {
		switch {
		case regexp.MustCompile(`(?m)^package `).MatchString(text):
			packages[name] = text
		case regexp.MustCompile(`(?m)^(type|func) `).MatchString(text):
			packages["part_"+name] = preamble + text
		default:
			packages["part_"+name] = preamble + "func _() error {\n" + text + "return nil\n}\n"
		}
	}
	args := []string{"-gcflags=-e"}
	for name := range packages {
		args = append(args, "./"+name)
	}
	output, _ := goCommand(t, "snippet.go", packages, "build", args...).CombinedOutput() // Unused variables fail it too.

	ignored := regexp.MustCompile(`^(#|$|go: downloading)|part_.*(declared and not used|imported (as \w+ )?and not used)`)
	failures := slices.DeleteFunc(strings.Split(string(output), "\n"), ignored.MatchString)
	require.Len(t, failures, 1, "only the snippet that is wrong on purpose may fail")
	require.Contains(t, failures[0], "unknown field Address")
}
