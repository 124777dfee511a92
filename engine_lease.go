package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// A leaseKeeper acquires the lease of a run, renews it and releases it.
type leaseKeeper struct {
	*runControl
	epochs *epochClock
	held   Lease // zero until acquire succeeds
	// end is when the lease ends unless it is renewed. For the run's own lease it is leaseEnd.
	end *atomic.Pointer[time.Time]
	// answered is closed once acquire has taken the lease, or found that another process holds it.
	answered chan struct{}
}

// extend counts from when the request was sent, since the lease began no earlier. It takes
// off a fifth, for clocks that differ in speed and calls that are slow to end.
func (k *leaseKeeper) extend(sentAt time.Time) {
	k.end.Store(new(sentAt.Add(k.cfg.leaseDuration - k.cfg.leaseDuration/5)))
}

func (k *leaseKeeper) timeLeft() time.Duration { return time.Until(*k.end.Load()) }

// policy never gives up, since a process that waits for the lease has nothing else to do.
func (k *leaseKeeper) policy() stagePolicy {
	p := newStagePolicy(StageCheckpoint, Policy{MaxBackoff: k.cfg.leaseDuration / 5, Timeout: k.cfg.leaseDuration / 2}, false)
	p.MaxAttempts = 0
	return p
}

// A standbyError is an [ErrLeaseHeld] with a reason for the wait that a person may need to know.
type standbyError struct{ reason string }

func (e *standbyError) Error() string { return e.reason + ": " + ErrLeaseHeld.Error() }
func (e *standbyError) Unwrap() error { return ErrLeaseHeld }

// acquire calls take until the run has the lease. A run that does not read the feed does not wait for it.
func (k *leaseKeeper) acquire(ctx context.Context, take func(context.Context) error) error {
	if k.mode.readsFeed() {
		k.monitor.noteStandby()
	}
	lastReason := ""
	for isFirst := true; ; isFirst = false {
		err := take(ctx)
		if reason := standbyReason(err); reason != lastReason && k.mode.readsFeed() {
			k.monitor.noteStandbyReason(ctx, reason)
			lastReason = reason
		}
		switch {
		case err == nil:
			k.setPhase(StateStarting)
			k.cfg.env.Logger.InfoContext(ctx, "took the lease", "epoch", k.held.Epoch)
			if isFirst {
				close(k.answered)
			}
			return nil
		case !errors.Is(err, ErrLeaseHeld):
			return err
		case !k.mode.readsFeed():
			return k.cfg.jobError(err)
		case isFirst:
			k.monitor.noteLeaseRefused(ctx)
			close(k.answered)
		}
		if !flow.Sleep(ctx, k.cfg.leaseDuration/10, nil) {
			return ctx.Err()
		}
	}
}

func standbyReason(err error) string {
	if standby, ok := errors.AsType[*standbyError](err); ok {
		return standby.reason
	}
	return ""
}

// take takes the lease of the pipeline's job or part, or returns [ErrLeaseHeld].
func (k *leaseKeeper) take(ctx context.Context) error {
	return k.request(ctx, PartName(k.cfg.env.Job, k.cfg.part.index), k.epochs.next)
}

// request takes the named lease, or returns [ErrLeaseHeld].
func (k *leaseKeeper) request(ctx context.Context, name string, leastEpoch func() int64) error {
	lease := Lease{Job: name, Duration: k.cfg.leaseDuration}
	isHeld := false
	err := k.retry(ctx, k.policy(), func(ctx context.Context) (err error) {
		k.extend(time.Now())
		lease.Epoch = leastEpoch()
		lease.Epoch, err = k.cfg.leaser.Acquire(ctx, lease)
		isHeld = errors.Is(err, ErrLeaseHeld)
		if isHeld {
			return nil
		}
		return err
	})
	switch {
	case err != nil:
		return err
	case isHeld:
		return ErrLeaseHeld
	}
	k.held = lease
	return nil
}

// keepRenewing renews the lease, also through the drain, until release is called. If the
// lease is lost, it ends the run at once.
func (k *leaseKeeper) keepRenewing(ctx context.Context) (release func()) {
	ctx = context.WithoutCancel(ctx)
	renewing, stopRenewing := context.WithCancel(ctx)
	var renewer sync.WaitGroup
	renewer.Go(func() {
		if cause := k.renewUntilLost(renewing); cause != nil {
			err := Transient(fmt.Errorf("the lease was not renewed in time: %w", cause))
			k.monitor.noteLostLease(ctx, &Error{Job: k.cfg.env.Job, Stage: StageCheckpoint, Err: err})
			k.restart()
			k.skipDrain()
		}
	})
	return func() {
		stopRenewing()
		renewer.Wait()
		k.release(ctx)
	}
}

func (k *leaseKeeper) release(ctx context.Context) {
	if err := k.renew(ctx, 0); err != nil && !errors.Is(err, ErrFenced) {
		k.cfg.env.Logger.WarnContext(ctx, "could not give up the lease, so the next process waits for its end", "error", err)
	}
}

// renewUntilLost returns why the lease was lost, or nil when ctx ends.
func (k *leaseKeeper) renewUntilLost(ctx context.Context) error {
	duration := k.held.Duration
	var lastErr error
	for delay := duration / 4; flow.Sleep(ctx, min(delay, k.timeLeft()), nil); {
		if k.timeLeft() <= 0 {
			return cmp.Or(lastErr, errors.New("the process was held up"))
		}
		sentAt := time.Now()
		limited, cancel := context.WithTimeout(ctx, k.timeLeft())
		lastErr = k.renew(limited, duration)
		cancel()
		switch {
		case lastErr == nil:
			k.extend(sentAt)
			delay = duration / 4
		case errors.Is(lastErr, ErrFenced):
			return lastErr
		default:
			delay = duration / 20
		}
	}
	return nil
}

// renew asks once for the lease to last the given duration. Zero releases the lease.
func (k *leaseKeeper) renew(ctx context.Context, duration time.Duration) error {
	return k.policy().attempt(ctx, func(ctx context.Context) error {
		return k.cfg.leaser.Renew(ctx, Lease{Job: k.held.Job, Epoch: k.held.Epoch, Duration: duration})
	})
}
