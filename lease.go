package couchflow

import (
	"context"
	"errors"
	"time"
)

// A Leaser lets one process at a time run each job. It times leases by its own clock, and
// must be safe for concurrent use. The SQL store of package checkpoint is a Leaser.
type Leaser interface {
	// Acquire grants the job's lease for l.Duration, or returns [ErrLeaseHeld] if the previous
	// lease has not ended. The epoch is at least l.Epoch, and above every earlier epoch.
	Acquire(ctx context.Context, l Lease) (epoch int64, err error)
	// Renew makes the lease of l.Epoch end l.Duration from now; zero gives it up. It
	// returns [ErrFenced] if that lease has ended.
	Renew(ctx context.Context, l Lease) error
}

// A Lease is one run's right to a job.
type Lease struct {
	Job string
	// Epoch is the epoch of the run, and so of its batches and checkpoints.
	Epoch int64
	// Duration is how long the lease lasts unless it is renewed.
	Duration time.Duration
}

// ErrLeaseHeld reports a job that another run holds.
var ErrLeaseHeld = errors.New("another process holds the job's lease")
