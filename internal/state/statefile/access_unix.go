//go:build linux || darwin

package statefile

import "syscall"

func accessForWriting(path string) error {
	const write = 2 // W_OK
	return syscall.Access(path, write)
}
