package jobs

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow"
)

// VerifyOptions are the options of [Manager.Verify]. They mean the same as in [couchflow.VerifyOptions].
type VerifyOptions struct {
	Depth       couchflow.Depth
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
		Depth: opts.Depth, Repair: opts.Repair, RemoveExtra: opts.RemoveExtra, Force: opts.Force, Destination: job.def.destination(),
	}
	return r.startResumable(ctx, job, kindVerify, request, func(ctx context.Context, built *pipeline) error {
		_, err := built.Verify(ctx, request.verifyOptions())
		return err
	})
}

func (r operationRequest) verifyOptions() couchflow.VerifyOptions {
	return couchflow.VerifyOptions{Depth: r.Depth, Repair: r.Repair, RemoveExtra: r.RemoveExtra, Force: r.Force}
}

func runVerify(ctx context.Context, t *task) (any, error) {
	mayDestroy := t.request.RemoveExtra || t.request.Force
	if mayDestroy && t.def.err == nil && t.request.Destination != t.def.destination() {
		return nil, refuse(codeChanged, "the job's destination has changed, and removing or forcing was not asked for this one; verify again")
	}
	return withPipeline(ctx, t, func(built *pipeline) (couchflow.Verification, error) {
		opts := t.request.verifyOptions()
		opts.Resume = t.op.Resume
		return t.verify(ctx, built, opts)
	})
}

// verify runs a verification, and stores its progress and its differences with the operation.
func (t *task) verify(ctx context.Context, built *pipeline, opts couchflow.VerifyOptions) (couchflow.Verification, error) {
	writer, err := t.builder.state.DifferenceWriter(ctx, t.op.ID)
	if err != nil {
		return couchflow.Verification{}, err
	}
	next := opts.OnDifferences
	opts.OnDifferences = func(ctx context.Context, differences []couchflow.Difference) error {
		if err := writer.Write(ctx, differences); err != nil {
			return fmt.Errorf("store the differences: %w", err)
		}
		if next == nil {
			return nil
		}
		return next(ctx, differences)
	}
	onProgress, stopSaving := t.followProgress(ctx, opts.OnProgress)
	defer stopSaving()
	opts.OnProgress = onProgress
	result, err := built.Verify(ctx, opts)
	return viewVerification(result), err
}
