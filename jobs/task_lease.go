package jobs

import (
	"context"
	"errors"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
)

// withLease calls work while the task's part of the job can run nowhere, or returns [couchflow.ErrLeaseHeld]. For
// a guest it first waits for the lease, which a process that has died may still hold.
func withLease[Result any](ctx context.Context, t *task, work func(context.Context) (Result, error)) (Result, error) {
	tryOnce := func() (result Result, err error) {
		leased, release, err := t.takeLease(ctx, couchflow.PartName(t.def.id, t.part.index))
		if err != nil {
			return result, err
		}
		defer release()
		return work(leased)
	}
	if t.request.Guest == "" {
		return tryOnce()
	}
	return awaitingLease(ctx, t.builder.lease, tryOnce)
}

// awaitingLease calls try again while it returns [couchflow.ErrLeaseHeld], for a few lease periods.
func awaitingLease[Result any](ctx context.Context, lease time.Duration, try func() (Result, error)) (Result, error) {
	deadline := time.Now().Add(maxQueuedLeases * lease)
	for attempt := 1; ; attempt++ {
		result, err := try()
		if !errors.Is(err, couchflow.ErrLeaseHeld) || time.Now().After(deadline) {
			return result, err
		}
		if !flow.Sleep(ctx, flow.Backoff(attempt, 50*time.Millisecond, operationRetryDelay), nil) {
			return result, err
		}
	}
}

// takeLease keeps the named part of a job from running anywhere until release is called, or returns
// [couchflow.ErrLeaseHeld]. The context that it returns ends if the lease is lost.
func (t *task) takeLease(ctx context.Context, name string) (leased context.Context, release func(), err error) {
	b := t.builder
	if b.state.IsSQLite() {
		release, err = t.lockJob()
		return ctx, release, err
	}
	lease := couchflow.Lease{Job: name, Duration: b.lease}
	if lease.Epoch, err = b.leaser.Acquire(ctx, lease); err != nil {
		return nil, nil, err
	}
	leased, lose := context.WithCancel(ctx)
	stopRenewing := every(leased, b.lease/4, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, b.lease/2)
		defer cancel()
		if b.leaser.Renew(ctx, lease) != nil {
			lose()
		}
	})
	return leased, func() {
		stopRenewing()
		lose()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), readTimeout)
		defer cancel()
		_ = b.leaser.Renew(ctx, couchflow.Lease{Job: name, Epoch: lease.Epoch}) // Otherwise the lease ends by itself.
	}, nil
}
