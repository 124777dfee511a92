// Package testworker runs "couchflow run" or the program in examples/worker, and writes to its source meanwhile.
package testworker

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testapi"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

const token = "token"

// WriteConfig writes text to config.json in dir.
func WriteConfig(t testing.TB, dir, text string) {
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(text), 0o600))
}

// A Process is a running worker.
type Process struct {
	Stdout, Logs testenv.Buffer

	t      testing.TB
	cmd    *exec.Cmd
	waited sync.Once
}

// Start runs cmd in dir. The command must end with the test's context.
// A data race in the worker fails the test.
func Start(t testing.TB, dir string, cmd *exec.Cmd) *Process {
	p := &Process{t: t, cmd: cmd}
	cmd.Dir = dir
	cmd.Env = append(cmd.Environ(), "COUCHFLOW_API_TOKEN="+token)
	cmd.Stdout = &p.Stdout
	cmd.Stderr = &p.Logs
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		p.Wait()
		if t.Failed() {
			t.Log(p.Logs.String())
		}
		require.NotContains(t, p.Logs.String(), "DATA RACE")
	})
	return p
}

// Wait waits for the worker to end, and returns its exit code.
func (p *Process) Wait() int {
	p.waited.Do(func() { _ = p.cmd.Wait() })
	return p.cmd.ProcessState.ExitCode()
}

// AwaitLog waits until the log matches pattern. It returns the pattern's last group, or else the whole match.
func (p *Process) AwaitLog(pattern string) string {
	expression := regexp.MustCompile(pattern)
	var match []string
	testenv.Eventually(p.t, "the log has "+pattern, func() bool {
		match = expression.FindStringSubmatch(p.Logs.String())
		return match != nil
	})
	return match[len(match)-1]
}

// Address returns the URL at which the worker serves "the API" or "metrics".
func (p *Process) Address(server string) string {
	return "http://" + p.AwaitLog(`serving `+server+`\W+address\W+([\d.:]+)`)
}

// API returns a client of the worker's API, once the API is ready.
func (p *Process) API() *testapi.Client { return testapi.New(p.t, p.Address("the API"), token) }

// Signal sends a signal to the worker.
func (p *Process) Signal(s os.Signal) { require.NoError(p.t, p.cmd.Process.Signal(s)) }
