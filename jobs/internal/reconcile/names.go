package reconcile

import (
	"strconv"
	"strings"
)

// JobOf returns the ID of the job to which a part belongs. The part's name is JOB for part 0, and otherwise JOB@INDEX.
func JobOf(name string) string {
	job, _, _ := strings.Cut(name, "@")
	return job
}

// IndexOf returns the index of the part with the given name.
func IndexOf(name string) int {
	_, suffix, _ := strings.Cut(name, "@")
	index, _ := strconv.Atoi(suffix) // Part 0 has no suffix.
	return index
}
