package jobs

import (
	"context"
	"fmt"
	"log/slog"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// VerifyOptions are the options of [Manager.Verify]. They mean the same as in [couchflow.VerifyOptions].
type VerifyOptions struct {
	Depth       couchflow.Depth
	Origin      string
	Repair      bool
	RemoveExtra bool
	Force       bool
}

// Verify compares a job's sink with its source, as [couchflow.Pipeline.Verify] does, and waits for
// the result. It needs Run, but the job may be stopped.
//
// The verification is an operation. It goes on if ctx ends, and resumes after a restart or a
// failover. The API shows its progress and its differences, and can cancel it.
func (m *Manager) Verify(ctx context.Context, id string, opts VerifyOptions) (result couchflow.Verification, err error) {
	r, job, err := m.findToControl(ctx, id)
	if err != nil {
		return result, err
	}
	operationID, err := r.startVerification(ctx, job, opts)
	if err == nil {
		err = r.awaitOperation(ctx, operationID, &result)
	}
	return result, err
}

// startVerification queues a verification, and returns the operation's ID.
func (r *reconciler) startVerification(ctx context.Context, job target, opts VerifyOptions) (string, error) {
	request := operationRequest{
		Depth: opts.Depth, Repair: opts.Repair, RemoveExtra: opts.RemoveExtra, Force: opts.Force,
		Origin: opts.Origin, Endpoints: job.def.endpoints(),
	}
	return r.startResumable(ctx, job, kindVerify, request, func(ctx context.Context, built *pipeline) error {
		_, err := built.Verify(ctx, request.verifyOptions())
		return err
	})
}

func (r operationRequest) verifyOptions() couchflow.VerifyOptions {
	return couchflow.VerifyOptions{Depth: r.Depth, Origin: r.Origin, Repair: r.Repair, RemoveExtra: r.RemoveExtra, Force: r.Force}
}

func runVerify(ctx context.Context, t *task) (any, error) {
	mayDestroy := t.request.RemoveExtra || t.request.Force
	if mayDestroy && t.def.err == nil && t.request.Endpoints != t.def.endpoints() {
		return nil, refuse(codeChanged, "the job's source or destination has changed since removing or forcing was asked for; verify again")
	}
	return withPipeline(ctx, t, func(built *pipeline) (couchflow.Verification, error) {
		opts := t.request.verifyOptions()
		opts.Resume = t.op.Resume
		return t.verify(ctx, built, opts)
	})
}

// verify runs a verification, and stores its progress and its differences with the operation.
func (t *task) verify(ctx context.Context, built *pipeline, opts couchflow.VerifyOptions) (couchflow.Verification, error) {
	differences := &differenceLog{state: t.builder.state, log: t.builder.env.Logger, operationID: t.op.ID, part: t.part}
	next := opts.OnDifferences
	opts.OnDifferences = func(ctx context.Context, found []couchflow.Difference) error {
		if err := differences.add(ctx, found); err != nil || next == nil {
			return err
		}
		return next(ctx, found)
	}
	onProgress, stopSaving := t.followProgress(ctx, opts.OnProgress)
	defer stopSaving()
	isFirstProgress := true
	opts.OnProgress = func(progress couchflow.Progress) {
		// The earlier differences go before the new progress is stored, or a crash could leave them.
		hasStartedOver := isFirstProgress && progress.Resume != opts.Resume
		if hasStartedOver && differences.clear(ctx) != nil {
			return // ctx has ended.
		}
		isFirstProgress = false
		onProgress(progress)
	}
	result, err := built.Verify(ctx, opts)
	return viewVerification(result), err
}

// A differenceLog stores the differences of one operation. It keeps trying until ctx ends,
// since the alternative is to lose the verification.
type differenceLog struct {
	state       *store.Store
	log         *slog.Logger
	operationID string
	part        part
	// writer is nil until the stored differences have been counted.
	writer *store.DifferenceWriter
}

func (l *differenceLog) add(ctx context.Context, differences []couchflow.Difference) error {
	return l.keepTrying(ctx, func() error {
		if l.writer == nil {
			writer, err := l.state.DifferenceWriter(ctx, l.operationID)
			if err != nil {
				return err
			}
			l.writer = writer
		}
		return l.writer.Write(ctx, differences)
	})
}

// clear leaves the differences that other parts of the job have found.
func (l *differenceLog) clear(ctx context.Context) error {
	if l.part != wholeJob {
		return l.keepTrying(ctx, func() error { return l.state.DeleteDifferencesIf(ctx, l.operationID, l.part.has) })
	}
	return l.keepTrying(ctx, func() error { return l.state.DeleteDifferences(ctx, l.operationID) })
}

// keepTrying logs the first failure. After any failure the differences are counted again, since a
// write can take effect and still fail.
func (l *differenceLog) keepTrying(ctx context.Context, write func() error) error {
	hasLogged := false
	return keepTrying(ctx, func() error {
		err := write()
		if err == nil {
			return nil
		}
		l.writer = nil
		if !hasLogged && ctx.Err() == nil {
			l.log.WarnContext(ctx, "the verification waits until its differences can be stored", "operation", l.operationID, "error", err)
			hasLogged = true
		}
		return fmt.Errorf("store the differences: %w", err)
	})
}
