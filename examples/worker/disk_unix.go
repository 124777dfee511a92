//go:build linux || darwin

package main

import "syscall"

// diskPercent counts as df does, without the room that only root may use.
func diskPercent(folder string) (percent float64, known bool) {
	var disk syscall.Statfs_t
	if syscall.Statfs(folder, &disk) != nil || disk.Blocks == 0 {
		return 0, false
	}
	used := float64(disk.Blocks - disk.Bfree)
	return 100 * used / (used + float64(disk.Bavail)), true
}
