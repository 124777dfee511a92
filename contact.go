package couchflow

import (
	"errors"
	"sync"
	"time"
)

// A sourceContact remembers whether a job has ever read its source. That decides
// whether [ErrNotSource] and [ErrSourceMissing] are mistakes in the settings, which a
// person must correct, or outages, which pass.
type sourceContact struct {
	// startOver is set if the job waits for a missing source without a limit.
	startOver bool
	// grace is how long any other job waits. A node that has just returned to a
	// cluster may not know the database yet.
	grace time.Duration

	mu           sync.Mutex
	established  bool
	missingSince time.Time // zero unless the source has been missing since its last page
}

func dependsOnContact(err error) bool {
	return errors.Is(err, ErrNotSource) || errors.Is(err, ErrSourceMissing)
}

// notePage records that the source has answered.
func (c *sourceContact) notePage() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.established = true
	c.missingSince = time.Time{}
}

// noteCheckpoint records what a saved checkpoint says about earlier runs.
func (c *sourceContact) noteCheckpoint(saved Checkpoint) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if saved.Position != "" || saved.FromBeginning {
		c.established = true
	}
}

// renewGrace gives a database that is missing from now on its full grace again.
func (c *sourceContact) renewGrace() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.missingSince = time.Time{}
}

// isOutage reports whether err is one of the two errors, and should be retried.
func (c *sourceContact) isOutage(err error) bool {
	if !dependsOnContact(err) {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.established {
		return false
	}
	if c.startOver || errors.Is(err, ErrNotSource) {
		return true
	}
	if c.missingSince.IsZero() {
		c.missingSince = time.Now()
	}
	return time.Since(c.missingSince) < c.grace
}
