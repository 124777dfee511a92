package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testapi"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

const token = "token"

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	if args := testenv.ChildArgs(); args != nil {
		os.Args = append(os.Args[:1], args...)
		main()
		return
	}
	m.Run()
}

// A process is the worker, run in a folder.
type process struct {
	t            testing.TB
	cmd          *exec.Cmd
	stdout, logs testenv.Buffer
	// wait returns its exit code.
	wait func() int
}

func start(t testing.TB, dir string, args ...string) *process {
	return startCommand(t, dir, testenv.ChildCommand(t, args...))
}

func startCommand(t testing.TB, dir string, cmd *exec.Cmd) *process {
	p := &process{t: t, cmd: cmd}
	p.cmd.Dir, p.cmd.Env, p.cmd.Stdout, p.cmd.Stderr = dir, append(p.cmd.Env, "COUCHFLOW_API_TOKEN="+token), &p.stdout, &p.logs
	require.NoError(t, p.cmd.Start())
	p.wait = sync.OnceValue(func() int { _ = p.cmd.Wait(); return p.cmd.ProcessState.ExitCode() })
	t.Cleanup(func() {
		if p.wait(); t.Failed() {
			t.Log(p.logs.String())
		}
		require.NotContains(t, p.logs.String(), "DATA RACE")
	})
	return p
}

// logged waits for a line, and returns the group of its pattern, if that has one.
func (p *process) logged(pattern string) string {
	var match []string
	testenv.Eventually(p.t, "the log has "+pattern, func() bool {
		match = regexp.MustCompile(pattern).FindStringSubmatch(p.logs.String())
		return match != nil
	})
	return match[len(match)-1]
}

func (p *process) address(of string) string {
	return "http://" + p.logged(`serving `+of+`\W+address\W+([\d.:]+)`)
}

func (p *process) api() *testapi.Client { return testapi.New(p.t, p.address("the API"), token) }

func (p *process) signal(s syscall.Signal) { require.NoError(p.t, p.cmd.Process.Signal(s)) }

func write(t testing.TB, dir, text string) {
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(text), 0o600))
}
