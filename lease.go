package couchflow

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// A Leaser lets one process at a time run each job. It times leases by a clock of its
// own, and must be safe for concurrent use. The SQL store of package checkpoint is one.
type Leaser interface {
	// Acquire grants the job's lease for l.Duration, or returns [ErrLeaseHeld] if the last
	// one has not ended. The epoch is at least l.Epoch, and above every earlier one.
	Acquire(ctx context.Context, l Lease) (epoch int64, err error)
	// Renew makes the lease of l.Epoch end l.Duration from now; zero gives it up. It
	// returns [ErrFenced] if that lease has ended.
	Renew(ctx context.Context, l Lease) error
}

// A Lease is one run's right to a job.
type Lease struct {
	Job string
	// Epoch is the run's, and so that of its batches and checkpoints.
	Epoch int64
	// Duration is how long it lasts unless it is renewed.
	Duration time.Duration
}

// ErrLeaseHeld reports a job that another run holds.
var ErrLeaseHeld = errors.New("another process holds the job's lease")

// A tenure is a lease that a run holds.
type tenure struct {
	Lease
	mu sync.Mutex
	// until is early by a fifth, for clocks that differ in speed and calls that are slow to end.
	until time.Time
}

// extend counts from when the request was sent, since the lease began no earlier.
func (t *tenure) extend(sent time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.until = sent.Add(t.Duration - t.Duration/5)
}

func (t *tenure) left() time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	return time.Until(t.until)
}

// leasePolicy never gives up, since a standby has nothing else to do.
func (c *config) leasePolicy() stagePolicy {
	p := newStagePolicy(StageCheckpoint, Policy{MaxBackoff: c.leaseDuration / 5, Timeout: c.leaseDuration / 2}, false)
	p.MaxAttempts = 0
	return p
}

// standBy returns once the run has the lease.
func (r *run) standBy(ctx context.Context) error {
	r.monitor.setPhase(StateStandby)
	// Only the process that runs the job knows its troubles.
	r.monitor.setWarnings(ctx, nil)
	r.monitor.setSinkWarnings(ctx, nil)
	r.monitor.setRejections(ctx, rejectionStreak{})
	for isFirst := true; ; isFirst = false {
		t := &tenure{Lease: Lease{Job: r.env.Job, Duration: r.leaseDuration}}
		err := r.retry(ctx, r.leasePolicy(), func(ctx context.Context) (err error) {
			t.extend(time.Now())
			t.Epoch, err = r.leaser.Acquire(ctx, Lease{Job: t.Job, Epoch: r.pipeline.nextEpoch(), Duration: t.Duration})
			if errors.Is(err, ErrLeaseHeld) {
				t.Epoch, err = 0, nil
			}
			return err
		})
		switch {
		case err != nil:
			return err
		case t.Epoch != 0:
			r.tenure = t
			r.monitor.setPhase(StateStarting)
			r.env.Logger.InfoContext(ctx, "took the lease", "epoch", t.Epoch)
			return nil
		case isFirst:
			r.env.Logger.InfoContext(ctx, "standing by, since another process holds the lease")
		}
		if !sleep(ctx, r.leaseDuration/10, nil) {
			return ctx.Err()
		}
	}
}

// keepLease renews the lease, also through the drain, until release is called. If it
// cannot, it ends the run at once.
func (r *run) keepLease(ctx context.Context) (release func()) {
	ctx = context.WithoutCancel(ctx)
	keeping, stop := context.WithCancel(ctx)
	t, policy := r.tenure, r.leasePolicy()
	var keeper sync.WaitGroup
	keeper.Go(func() {
		heldUp := errors.New("the process was held up")
		err := heldUp
		for pause := t.Duration / 4; sleep(keeping, min(pause, t.left()), nil); {
			if t.left() <= 0 || errors.Is(err, ErrFenced) {
				r.monitor.lostLease(ctx, &Error{Job: t.Job, Stage: StageCheckpoint, Err: Transient(fmt.Errorf("the lease was not renewed in time: %w", err))})
				r.yield()
				r.skipDrain()
				return
			}
			sent := time.Now()
			limited, cancel := context.WithTimeout(keeping, t.left())
			failure := policy.attempt(limited, func(ctx context.Context) error { return r.leaser.Renew(ctx, t.Lease) })
			if cancel(); failure == nil {
				t.extend(sent)
				err, pause = heldUp, t.Duration/4
			} else if err, pause = failure, t.Duration/20; errors.Is(err, ErrFenced) {
				pause = 0
			}
		}
	})
	return func() {
		stop()
		keeper.Wait()
		err := policy.attempt(ctx, func(ctx context.Context) error { return r.leaser.Renew(ctx, Lease{Job: t.Job, Epoch: t.Epoch}) })
		if err != nil && !errors.Is(err, ErrFenced) {
			r.env.Logger.WarnContext(ctx, "could not give up the lease, so the next process waits for its end", "error", err)
		}
	}
}

// checkMayWrite is for a process that has just woken, and whose timers have yet to fire.
func (r *run) checkMayWrite() error {
	if r.tenure != nil && r.tenure.left() <= 0 {
		return fmt.Errorf("the lease has run out: %w", ErrFenced)
	}
	if r.shareChecker != nil {
		return Transient(r.shareChecker.CheckShare())
	}
	return nil
}
