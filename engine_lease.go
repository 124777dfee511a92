package couchflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// A leaseKeeper acquires the lease of a run, renews it and releases it.
type leaseKeeper struct {
	*runControl
	epochs *epochClock
	held   Lease // zero until acquire succeeds
	// answered is closed once acquire has taken the lease, or found that another process holds it.
	answered chan struct{}
}

// extend counts from when the request was sent, since the lease began no earlier. It takes
// off a fifth, for clocks that differ in speed and calls that are slow to end.
func (k *leaseKeeper) extend(sentAt time.Time) {
	k.leaseEnd.Store(new(sentAt.Add(k.cfg.leaseDuration - k.cfg.leaseDuration/5)))
}

func (k *leaseKeeper) timeLeft() time.Duration { return time.Until(*k.leaseEnd.Load()) }

// policy never gives up, since a process that waits for the lease has nothing else to do.
func (k *leaseKeeper) policy() stagePolicy {
	p := newStagePolicy(StageCheckpoint, Policy{MaxBackoff: k.cfg.leaseDuration / 5, Timeout: k.cfg.leaseDuration / 2}, false)
	p.MaxAttempts = 0
	return p
}

// acquire returns once the run has the lease. A run that does not read the feed does not wait for it.
func (k *leaseKeeper) acquire(ctx context.Context) error {
	env, duration := k.cfg.env, k.cfg.leaseDuration
	if k.mode.readsFeed() {
		k.monitor.noteStandby()
	}
	for isFirst := true; ; isFirst = false {
		var epoch int64
		err := k.retry(ctx, k.policy(), func(ctx context.Context) (err error) {
			k.extend(time.Now())
			epoch, err = k.cfg.leaser.Acquire(ctx, Lease{Job: env.Job, Epoch: k.epochs.next(), Duration: duration})
			if errors.Is(err, ErrLeaseHeld) {
				epoch = 0
				return nil
			}
			return err
		})
		switch {
		case err != nil:
			return err
		case epoch != 0:
			k.held = Lease{Job: env.Job, Epoch: epoch, Duration: duration}
			k.setPhase(StateStarting)
			env.Logger.InfoContext(ctx, "took the lease", "epoch", epoch)
			if isFirst {
				close(k.answered)
			}
			return nil
		case !k.mode.readsFeed():
			return k.cfg.jobError(ErrLeaseHeld)
		case isFirst:
			k.monitor.noteLeaseRefused(ctx)
			close(k.answered)
		}
		if !flow.Sleep(ctx, duration/10, nil) {
			return ctx.Err()
		}
	}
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
			k.monitor.noteLostLease(ctx, &Error{Job: k.held.Job, Stage: StageCheckpoint, Err: err})
			k.restart()
			k.skipDrain()
		}
	})
	return func() {
		stopRenewing()
		renewer.Wait()
		if err := k.renew(ctx, 0); err != nil && !errors.Is(err, ErrFenced) {
			k.cfg.env.Logger.WarnContext(ctx, "could not give up the lease, so the next process waits for its end", "error", err)
		}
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
