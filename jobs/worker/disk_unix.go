//go:build linux || darwin

package worker

import "syscall"

// diskPercent returns how full the disk under dir is. Like df, it leaves out the space
// that only root may use.
func diskPercent(dir string) (percent float64, known bool) {
	var disk syscall.Statfs_t
	if syscall.Statfs(dir, &disk) != nil || disk.Blocks == 0 {
		return 0, false
	}
	used := float64(disk.Blocks - disk.Bfree)
	return 100 * used / (used + float64(disk.Bavail)), true
}
