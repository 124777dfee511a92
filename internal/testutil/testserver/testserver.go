// Package testserver installs real servers outside the source tree and runs
// them on loopback ports, for the tests.
package testserver

import (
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

// A Kind is a server that the tests can use.
type Kind struct {
	Name string
	// Variable is the environment variable that holds the URL of a running one.
	Variable string

	// programVariable, if set, names a program of the user's, in place of pin and install.
	programVariable string
	pin             string // names the installation's folder
	install         func(ctx context.Context, dir string) error
	setUp           func(ctx context.Context, s *Server) error // writes its files and sets URL
	command         func(s *Server) *exec.Cmd
	ready           func(ctx context.Context, s *Server) error
	stopWith        os.Signal
	// crashWith ends it without letting it write anything more.
	crashWith os.Signal
}

// A Server is one instance, with a port and a folder of its own.
type Server struct {
	URL string
	// AdminURL is set for a server with a port of its own for that.
	AdminURL string

	kind     Kind
	home     string // the installation
	dir      string
	port     string
	upstream string
	process  *os.Process
	exited   chan struct{}
}

// Start runs a new instance of an installed kind. A kind that stands in front of
// another server is given that one's URL as upstream.
func Start(ctx context.Context, kind Kind, upstream string) (_ *Server, err error) {
	s := &Server{kind: kind, home: kind.home(), upstream: upstream}
	if s.port, err = freePort(); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(CacheDir(), 0o755); err != nil {
		return nil, err
	}
	if s.dir, err = os.MkdirTemp(CacheDir(), "run-"); err != nil {
		return nil, err
	}
	if err = giveToServer(s.dir); err == nil {
		err = kind.setUp(ctx, s)
	}
	if err == nil {
		err = s.Resume(ctx)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start %s: %w", kind.Name, err), s.Close())
	}
	return s, nil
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
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	s.process, s.exited = cmd.Process, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()

	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	for poll := time.Tick(50 * time.Millisecond); ; {
		if err = s.kind.ready(ctx, s); err == nil {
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

// Stop shuts the server down in good order.
func (s *Server) Stop() { s.signal(s.kind.stopWith) }

// Crash ends the server at once.
func (s *Server) Crash() { s.signal(s.kind.crashWith) }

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

// prepare makes cmd run in the server's folder, and never as root.
func (s *Server) prepare(cmd *exec.Cmd) *exec.Cmd {
	cmd.Dir, cmd.SysProcAttr = s.dir, processAttributes()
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
	return giveToServer(path)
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
