package testenv

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testproc"
)

const childVariable = "COUCHFLOW_TEST_CHILD"

// ChildArgs returns the arguments of StartChild if this process is such a child,
// and otherwise nil. TestMain calls it, and does the child's work instead of running tests.
func ChildArgs() []string {
	args := os.Getenv(childVariable)
	if args == "" {
		return nil
	}
	go func() { // A child must not outlive a test that died.
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	return strings.Split(args, "\n")
}

// ChildReady lets StartChild return.
func ChildReady() { _, _ = fmt.Fprintln(os.Stdout, "ready") }

// ChildCommand returns a command that runs the test binary as a child. The child is killed when the test ends.
func ChildCommand(t testing.TB, args ...string) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self)
	cmd.Env = append(os.Environ(), childVariable+"="+strings.Join(args, "\n"))
	cmd.Stderr = os.Stderr
	_, err = cmd.StdinPipe()
	require.NoError(t, err)
	return cmd
}

// PeakMiB returns the most memory that a process has had resident. It needs Linux.
func PeakMiB(t testing.TB, pid int) float64 {
	peak, err := testproc.PeakMiB(pid)
	require.NoError(t, err)
	return peak
}

// StartChild runs the test binary as a child, and returns when the child calls ChildReady.
// kill ends the child with SIGKILL, and fails the test if the child had called ChildFailed.
func StartChild(t testing.TB, args ...string) (kill func()) {
	t.Helper()
	cmd := ChildCommand(t, args...)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	_, err = bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err, "the child ended before it was ready")
	return func() {
		t.Helper()
		require.NoError(t, cmd.Process.Kill())
		require.Error(t, cmd.Wait())
		require.NotEqual(t, 2, cmd.ProcessState.ExitCode(), "the child failed")
	}
}

// ChildFailed prints err and exits, for a child whose work has ended unexpectedly.
func ChildFailed(err error) {
	_, _ = fmt.Fprintln(os.Stderr, "child:", err)
	os.Exit(2)
}
