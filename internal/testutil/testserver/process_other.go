//go:build !linux

package testserver

import (
	"errors"
	"syscall"
)

func processAttributes() *syscall.SysProcAttr { return nil }

func chownToServer(string) error { return nil }

// Freeze works only on Linux.
func (*Server) Freeze() error { return errors.ErrUnsupported }

// Thaw works only on Linux.
func (*Server) Thaw() error { return errors.ErrUnsupported }
