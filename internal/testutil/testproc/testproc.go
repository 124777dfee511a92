// Package testproc reads what processes use, from Linux's /proc.
package testproc

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// tick is the unit of CPU time in /proc, on every architecture.
const tick = 10 * time.Millisecond

// PeakMiB returns the most memory that a process has had resident.
func PeakMiB(pid int) (float64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return 0, err
	}
	var kib float64
	_, line, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(line, &kib)
	return kib / 1024, err
}

// CPU returns the time that a process has run, in all its threads.
func CPU(pid int) (time.Duration, error) {
	return sumTicks(fmt.Sprintf("/proc/%d/stat", pid), ")", 11, 12) // user and system
}

// MachineCPU returns the time that all processors have been busy.
func MachineCPU() (time.Duration, error) {
	return sumTicks("/proc/stat", "cpu ", 0, 1, 2, 5, 6) // user, nice, system and interrupts
}

// sumTicks adds up the fields of a file that have the given indexes. Index 0 is the
// first field after the last occurrence of marker.
func sumTicks(path, marker string, indexes ...int) (time.Duration, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	fields := strings.Fields(string(text[strings.LastIndex(string(text), marker)+len(marker):]))
	var total time.Duration
	for _, i := range indexes {
		ticks, err := strconv.ParseInt(fields[i], 10, 64)
		if err != nil {
			return 0, err
		}
		total += time.Duration(ticks) * tick
	}
	return total, nil
}
