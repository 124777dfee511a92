// Package testserver installs real servers outside the source tree and runs
// them on loopback ports, for the tests. It links no database driver.
package testserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"
)

// A Kind describes how to install and run one server product.
type Kind struct {
	Name string
	// Variable is the environment variable that holds the URL of a running server.
	Variable string

	// programVariable, if set, is the environment variable that names a program which
	// the user has built. Such a kind has no installName and no install.
	programVariable string
	installName     string // the name of the installation's directory
	install         func(ctx context.Context, dir string) error
	setUp           func(ctx context.Context, s *Server) error // if set, writes the server's files, and may change its URL
	command         func(s *Server) *exec.Cmd
	ready           func(ctx context.Context, s *Server) error
	// stopWith and crashWith, if set, replace SIGTERM and SIGKILL.
	stopWith, crashWith syscall.Signal
}

// Oracle has no installable package, so it is never started. Its variable must name a server.
var Oracle = Kind{Name: "Oracle", Variable: "COUCHFLOW_TEST_ORACLE_URL"}

// A Server is one running instance, with its own port and data directory.
type Server struct {
	URL string
	// AdminURL is set if the server has a separate port for its admin API.
	AdminURL string

	kind     Kind
	home     string // the installation's directory
	dir      string // the directory for settings, data and the log
	port     string
	upstream string
	process  *os.Process
	exited   chan struct{}
}

// Start runs a new instance of an installed kind. For a proxy, a pooler or a standby,
// upstream is the URL of the server behind it. Other kinds ignore upstream.
func Start(ctx context.Context, kind Kind, upstream string) (*Server, error) {
	port, err := freePort()
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(CacheDir(), 0o755); err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp(CacheDir(), "run-")
	if err != nil {
		return nil, err
	}
	s := &Server{URL: "http://127.0.0.1:" + port, kind: kind, home: kind.home(), dir: dir, port: port, upstream: upstream}
	if err := s.startFresh(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("start %s: %w", kind.Name, err), s.Close())
	}
	return s, nil
}

func (s *Server) startFresh(ctx context.Context) error {
	if err := chownToServer(s.dir); err != nil {
		return err
	}
	if s.kind.setUp != nil {
		if err := s.kind.setUp(ctx, s); err != nil {
			return err
		}
	}
	return s.Resume(ctx)
}

// Resume starts a stopped or crashed server on its old port and data. It does nothing
// if the server is running.
func (s *Server) Resume(ctx context.Context) error {
	if s.process != nil {
		return nil
	}
	log, err := os.Create(filepath.Join(s.dir, "log"))
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	cmd := s.prepare(s.kind.command(s))
	cmd.Stdout = log
	cmd.Stderr = log
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	s.process = cmd.Process
	s.exited = exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()

	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	poll := time.Tick(50 * time.Millisecond)
	for {
		err := s.kind.ready(ctx, s)
		if err == nil {
			return nil
		}
		select {
		case <-poll:
			continue
		case <-exited:
		case <-ctx.Done():
		}
		output, _ := os.ReadFile(log.Name())
		return fmt.Errorf("not ready: %w\n%s", err, output)
	}
}

// Stop shuts the server down cleanly.
func (s *Server) Stop() { s.signal(cmp.Or(s.kind.stopWith, syscall.SIGTERM)) }

// Crash ends the server at once, without letting it write anything more.
func (s *Server) Crash() { s.signal(cmp.Or(s.kind.crashWith, syscall.SIGKILL)) }

// Close stops the server and deletes its data.
func (s *Server) Close() error {
	s.Stop()
	return os.RemoveAll(s.dir)
}

func (s *Server) signal(signal os.Signal) {
	if s.process == nil {
		return
	}
	_ = s.process.Signal(signal) // It may have exited already.
	select {
	case <-s.exited:
	case <-time.After(20 * time.Second):
		_ = s.process.Signal(syscall.SIGKILL)
		<-s.exited
	}
	s.process = nil
}

// prepare makes cmd run in the server's directory, and never as root.
func (s *Server) prepare(cmd *exec.Cmd) *exec.Cmd {
	cmd.Dir = s.dir
	cmd.SysProcAttr = processAttributes()
	cmd.Env = append(cmd.Env, "HOME="+s.dir, "PATH="+filepath.Join(s.home, "bin")+":/usr/bin:/bin")
	return cmd
}

// AddFile writes a file that the server can read, and returns its path.
func (s *Server) AddFile(name string, content []byte) (string, error) {
	return filepath.Join(s.dir, name), s.writeFile(name, "%s", content)
}

func (s *Server) writeFile(name, format string, args ...any) error {
	path := filepath.Join(s.dir, name)
	if err := os.WriteFile(path, fmt.Appendf(nil, format, args...), 0o600); err != nil {
		return err
	}
	return chownToServer(path)
}

func freePort() (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port), listener.Close()
}

func runCommand(cmd *exec.Cmd) error {
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", filepath.Base(cmd.Path), err, output)
	}
	return nil
}
