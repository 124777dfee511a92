// Package layout writes and reads the position in the own checkpoints of a job of many
// origins, which records the job's number of parts.
package layout

import (
	"strconv"
	"strings"
)

const prefix = "origins parts="

// Position returns the position for a number of parts. A part that no longer exists has that of 0.
func Position(count int) string { return prefix + strconv.Itoa(count) }

// Count returns the number of parts that position records, or false for any other position.
func Count(position string) (count int, ok bool) {
	count, err := strconv.Atoi(strings.TrimPrefix(position, prefix))
	if err != nil || count < 0 || position != Position(count) {
		return 0, false
	}
	return count, true
}
