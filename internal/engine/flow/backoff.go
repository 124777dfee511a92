package flow

import (
	"math/rand/v2"
	"time"
)

// Backoff returns the wait after a number of failures. It doubles from first up to
// longest, and jitter takes off up to half.
func Backoff(failures int, first, longest time.Duration) time.Duration {
	d := first
	for i := 1; i < failures && d < longest; i++ {
		d += min(d, longest-d)
	}
	return d - rand.N(d/2+1)
}
