package couchflow

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

// A sourceContact remembers whether a job has ever read its source. That decides
// whether [ErrNotSource] and [ErrSourceMissing] mean wrong settings, which a person
// must correct, or outages, which pass.
type sourceContact struct {
	// startOver is set if the job waits for a missing source without a limit.
	startOver bool
	// grace is how long any other job waits. A node that has just returned to a
	// cluster may not know the database yet.
	grace time.Duration

	established atomic.Bool

	mu           sync.Mutex
	missingSince time.Time // zero unless the source has been missing since its last page
}

func isSourceAbsent(err error) bool {
	return errors.Is(err, ErrNotSource) || errors.Is(err, ErrSourceMissing)
}

// notePage records that the source has answered.
func (c *sourceContact) notePage() {
	c.renewGrace()
	c.established.Store(true)
}

// noteCheckpoint records what a saved checkpoint says about earlier runs.
func (c *sourceContact) noteCheckpoint(saved Checkpoint) {
	if saved.Position != "" || saved.FromBeginning {
		c.established.Store(true)
	}
}

// renewGrace gives a database that goes missing later its full grace period again.
func (c *sourceContact) renewGrace() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.missingSince = time.Time{}
}

// isOutage reports whether err says that the source is absent, and should be retried.
func (c *sourceContact) isOutage(err error) bool {
	if !isSourceAbsent(err) || !c.established.Load() {
		return false
	}
	if c.startOver || errors.Is(err, ErrNotSource) {
		return true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.missingSince.IsZero() {
		c.missingSince = time.Now()
	}
	return time.Since(c.missingSince) < c.grace
}
