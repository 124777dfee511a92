//go:build unix

package main

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// closedPipe returns the writing end of a pipe whose reader has left, as after "| head".
func closedPipe(t *testing.T) *os.File {
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	require.NoError(t, reader.Close())
	t.Cleanup(func() { _ = writer.Close() })
	return writer
}

// runWithStdout runs couchflow, which [TestMain] has put on the PATH.
func runWithStdout(t *testing.T, stdout *os.File, args ...string) (code int, stderr string) {
	var log strings.Builder
	cmd := exec.CommandContext(t.Context(), "couchflow", args...)
	cmd.Stdout = stdout
	cmd.Stderr = &log
	require.ErrorAs(t, cmd.Run(), new(*exec.ExitError))
	return cmd.ProcessState.ExitCode(), log.String()
}

func TestClosedStdoutFailsQuietly(t *testing.T) {
	for _, line := range []string{"version", "version --json", "--help", "completion bash"} {
		code, stderr := runWithStdout(t, closedPipe(t), strings.Fields(line)...)
		require.Equal(t, exitFailure, code, line)
		require.Empty(t, stderr, line)
	}
}

func TestFullDiskIsReported(t *testing.T) {
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	if err != nil {
		t.Skip("needs /dev/full")
	}
	defer func() { _ = full.Close() }()
	for _, line := range []string{"version", "version --json"} {
		code, stderr := runWithStdout(t, full, strings.Fields(line)...)
		require.Equal(t, exitFailure, code, line)
		require.Contains(t, stderr, "no space left", line)
	}
}

// stdoutConfig returns the path of a config whose job prints n documents.
func stdoutConfig(t *testing.T, n int) string {
	source := testenv.FakeCouch(t)
	source.Fill("doc", n)
	path := filepath.Join(t.TempDir(), configName)
	text := fmt.Sprintf(`{"gateway": {"url": %q, "database": %q}, "output": {"mode": "stdout"}}`,
		strings.TrimSuffix(source.URL, "/"+source.Name), source.Name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestRunEndsWhenNobodyReadsItsStdoutOutput(t *testing.T) {
	code, _ := runWithStdout(t, closedPipe(t), "run", "--config", stdoutConfig(t, 3))
	require.Equal(t, exitFailure, code)
}

func TestSecondSignalQuitsWhileStdoutIsFull(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), "couchflow", "run", "--config", stdoutConfig(t, 3000))
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	stderr := new(testenv.Buffer)
	cmd.Stderr = stderr
	require.NoError(t, cmd.Start())
	_, err = bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)

	require.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
	testenv.Eventually(t, "the first signal is announced", func() bool { return strings.Contains(stderr.String(), "Stopping.") })
	require.NoError(t, cmd.Process.Signal(os.Interrupt))
	require.Error(t, cmd.Wait())
	require.Equal(t, exitFailure, cmd.ProcessState.ExitCode())
	require.Contains(t, stderr.String(), "Quitting")
}
