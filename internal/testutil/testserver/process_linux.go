package testserver

import (
	"os"
	"syscall"
)

// nobody runs the servers when we are root, which PostgreSQL refuses to be.
const nobody = 65534

func processAttributes() *syscall.SysProcAttr {
	// A test that panics runs no clean-up, so the kernel ends the server when the test exits.
	attributes := &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if os.Geteuid() == 0 {
		attributes.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	return attributes
}

// chownToServer makes the servers' account the owner of path.
func chownToServer(path string) error {
	if os.Geteuid() != 0 {
		return nil
	}
	return os.Chown(path, nobody, nobody)
}

// Freeze suspends the server, which keeps its connections open and answers nothing.
func (s *Server) Freeze() error { return s.process.Signal(syscall.SIGSTOP) }

// Thaw lets a frozen server go on.
func (s *Server) Thaw() error { return s.process.Signal(syscall.SIGCONT) }
