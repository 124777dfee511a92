//go:build !linux

package testserver

import "syscall"

func processAttributes() *syscall.SysProcAttr { return nil }

func giveToServer(string) error { return nil }
