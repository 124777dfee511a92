package main

import (
	"encoding/json"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// requireMatch returns the first group of a pattern in a file of the repository.
func requireMatch(t *testing.T, path, pattern string) string {
	text, err := os.ReadFile("../../" + path)
	require.NoError(t, err)
	match := regexp.MustCompile("(?m)" + pattern).FindSubmatch(text)
	require.NotNil(t, match, "%s has no %s", path, pattern)
	return string(match[1])
}

// parseCommandLine returns the name of the command that args would run.
func parseCommandLine(args []string) (string, error) {
	cmd, rest, err := newRootCommand(&app{}).Find(args)
	if err != nil {
		return "", err
	}
	if err := cmd.ParseFlags(rest); err != nil {
		return "", err
	}
	return cmd.Name(), cmd.ValidateArgs(cmd.Flags().Args())
}

func TestDeployedCommandLinesParse(t *testing.T) {
	list := func(text string) (args []string) {
		require.NoError(t, json.Unmarshal([]byte(text), &args))
		return args
	}
	for _, args := range [][]string{
		list(requireMatch(t, "deploy/Dockerfile", `^CMD (.+)`)),
		list(requireMatch(t, "deploy/kubernetes.yaml", `^ +args: (.+)`)),
		strings.Fields(requireMatch(t, "deploy/couchflow.service", `^ExecStart=\S+/couchflow (.+)`)),
	} {
		name, err := parseCommandLine(args)
		require.NoError(t, err, args)
		require.Equal(t, "run", name)
	}
	_, err := parseCommandLine([]string{"run", "-listen", ":8080"})
	require.Error(t, err, "a wrong flag must fail this test")

	require.DirExists(t, "../../"+requireMatch(t, "deploy/Dockerfile", `go build .* (\./\S+)`))
	require.DirExists(t, "../../"+requireMatch(t, ".goreleaser.yaml", `main: (\S+)`))
	require.Equal(t, plainConfigName, requireMatch(t, "deploy/kubernetes.yaml", `^  (\S+): \|$`), "the commands find that name by themselves")
}
