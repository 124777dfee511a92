package jobs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/google/uuid"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// An operationKind is one kind of long work on a job. To add a kind, list it in [operationKinds].
type operationKind struct {
	// run does the work, and returns a result that encodes as JSON. After a restart or a
	// failover it is called again, so it must be safe to repeat.
	run func(context.Context, *task) (result any, err error)
	// takesLease is true if run takes the job's lease itself, and so needs no pipeline.
	takesLease bool
	// isResumable is true if run goes on from the progress that it has saved. Such an operation
	// is interrupted whenever its job starts, stops or moves, and is tried again after a transient failure.
	isResumable bool
	// endsWithRun is true if run would otherwise go on by itself when the job's pipeline stops.
	endsWithRun bool
	// add joins the result of one part of a job to the stored sum of the earlier parts. It is nil
	// if the kind is about one origin, or takes the lease.
	add func(sum json.RawMessage, result any) (any, error)
}

const (
	kindReplay      = "replay"
	kindCheckpoint  = "checkpoint"
	kindErase       = "erase"
	kindVerify      = "verify"
	kindBackfill    = "backfill"
	kindResetOrigin = "reset_origin"
)

var operationKinds = map[string]operationKind{
	kindReplay:      {run: runReplay, endsWithRun: true, add: adding(sumReplays)},
	kindCheckpoint:  {run: runCheckpointMove, takesLease: true},
	kindResetOrigin: {run: runOriginReset},
	kindErase:       {run: runErase, add: adding(sumErasures)},
	kindVerify:      {run: runVerify, isResumable: true, endsWithRun: true, add: adding(sumVerifications)},
	kindBackfill:    {run: runBackfill, isResumable: true, endsWithRun: true, add: adding(sumBackfills)},
}

// An operationRequest holds the arguments of any kind of operation. It is stored, so it may only gain members.
type operationRequest struct {
	Keys     []couchflow.DocKey `json:"keys,omitempty"`
	Position string             `json:"position,omitempty"`
	// Origin, if set, is the only origin to work on. It is empty if there are Keys, which have their own.
	Origin string `json:"origin,omitempty"`

	Depth       couchflow.Depth `json:"depth,omitempty"`
	Repair      bool            `json:"repair,omitempty"`
	RemoveExtra bool            `json:"remove_extra,omitempty"`
	Force       bool            `json:"force,omitempty"`
	// Endpoints is the [definition.endpoints] for which the operation was asked.
	Endpoints string `json:"endpoints,omitempty"`

	// Guest is the process that has asked, if that only attends. Digest is then its [definition.digest] of the job.
	Guest  string `json:"guest,omitempty"`
	Digest string `json:"digest,omitempty"`

	// Cursor is zero until the operation has begun on a job in several parts.
	Cursor partCursor `json:"cursor,omitzero"`
}

// guestOf returns the guest that has asked for an unfinished operation, or "".
func guestOf(op store.Operation) string { return gjson.Get(op.Request, "guest").Str }

// isUnasked reports whether an unfinished operation is one that a pipeline began by itself.
// Such an operation has no request, since only that pipeline can run it.
func isUnasked(op store.Operation) bool { return op.Request == "" }

// An operationError is the stored form of the error that ended or postponed an operation.
type operationError struct {
	*failure
	Code code `json:"code,omitempty"`
}

var errJobNotRunning = refuse(codeNotRunning,
	"the job is not running, is a dry run, or halted during the replay; it replays its dead letters when it starts")

// enqueue stores an operation for the process that has a job, and returns its ID. A job with
// a shared source gets one operation for each of its workers, since each has its own share.
func (r *reconciler) enqueue(ctx context.Context, job target, kind string, request operationRequest) (ids []string, err error) {
	processes := r.overview(job).processes
	switch {
	case job.part != wholeJob || len(processes) > 1 && !job.def.isShared: // The operation finds its way from part to part.
		processes = []string{anyProcess}
	case len(processes) > 0:
	case r.cluster.isGuest():
		processes = []string{anyProcess}
	default:
		processes = []string{r.cluster.id}
	}
	return r.enqueueFor(ctx, processes, job, kind, request)
}

// anyProcess stands for whichever process can run an operation.
const anyProcess = ""

// enqueueFor stores an operation for each of the processes, and returns their IDs.
func (r *reconciler) enqueueFor(ctx context.Context, processes []string, job target, kind string, request operationRequest) ([]string, error) {
	if r.cluster.isGuest() {
		return r.enqueueAsGuest(ctx, processes, job, kind, request)
	}
	return r.storeOperations(ctx, processes, job, kind, request)
}

func (r *reconciler) storeOperations(
	ctx context.Context, processes []string, job target, kind string, request operationRequest,
) (ids []string, err error) {
	_, err = r.cluster.change(ctx, func(ctx context.Context, tx *store.Tx) error {
		for _, process := range processes {
			op := store.Operation{ID: uuid.NewString(), JobID: job.def.id, Kind: kind, Process: process, Request: mustEncode(request)}
			ids = append(ids, op.ID)
			if err := tx.Enqueue(ctx, op); err != nil {
				return err
			}
		}
		return nil
	})
	return ids, err
}

// startResumable queues a verification or a backfill, unless it cannot work, and returns its ID.
// To find that out it calls try with a context that has ended, in which a pipeline only checks the request.
func (r *reconciler) startResumable(
	ctx context.Context, job target, kind string, request operationRequest, try func(context.Context, *pipeline) error,
) (string, error) {
	switch {
	case job.def.isDryRun:
		return "", refuse(codeReadOnly, "the job is a dry run, which has no copy to verify or backfill")
	case job.isOffline:
		return "", errOffline
	}
	built, err := r.supervisor.builder.build(job.def)
	if err != nil {
		return "", invalid("%w", err)
	}
	ended, cancel := context.WithCancel(job.def.withKeys(ctx))
	cancel()
	err = try(ended, built)
	_ = built.components.Close() // Nothing has connected.
	switch {
	case errors.Is(err, errors.ErrUnsupported):
		return "", &refusal{codeUnsupported, err}
	case err != nil && !errors.Is(err, context.Canceled):
		return "", &refusal{codeInvalid, err}
	}
	ids, err := r.enqueueFor(ctx, []string{anyProcess}, job, kind, request)
	if err != nil {
		return "", err
	}
	return ids[0], nil
}

// operate enqueues an operation, waits for it, and returns the result of each process that ran it.
// If ctx ends, the operation goes on.
func operate[Result any](ctx context.Context, r *reconciler, job target, kind string, request operationRequest) ([]Result, error) {
	ids, err := r.enqueue(ctx, job, kind, request)
	if err != nil {
		return nil, err
	}
	var results []Result
	var failures []error
	for _, id := range ids {
		var result Result
		err := r.awaitOperation(ctx, id, &result)
		if err == nil {
			results = append(results, result)
		} else if codeOf(err) != codeNotRunning { // One worker that has halted does not fail the others' work.
			failures = append(failures, err)
		}
	}
	if len(results)+len(failures) == 0 {
		return nil, errJobNotRunning
	}
	return results, errors.Join(failures...)
}

// awaitOperation waits for an operation to end. It then decodes its result, or returns its error.
func (r *reconciler) awaitOperation(ctx context.Context, id string, result any) error {
	var op store.Operation
	err := poll(ctx, func() (isDone bool, err error) {
		var exists bool
		op, exists, err = r.cluster.store.Operation(ctx, id)
		isDone = err == nil && (!exists || op.State.IsFinal())
		if err == nil && !isDone && r.hasEnded.Load() {
			err = couchflow.ErrNotRunning
		}
		return isDone, err
	})
	if err != nil {
		return refuse(codeUnavailable, "the operation %s goes on, but waiting for it failed: %w", id, err)
	}
	switch op.State {
	case store.Succeeded:
		return json.Unmarshal([]byte(op.Result), result)
	case store.Failed:
		return errorOf(op)
	}
	return refuse(codeCanceled, "the operation %s was canceled", id)
}

// errorOf returns the error of an operation that has failed, or was interrupted or postponed.
func errorOf(op store.Operation) error {
	stored := operationError{failure: &failure{}}
	if err := json.Unmarshal([]byte(op.Error), &stored); err != nil {
		return fmt.Errorf("the operation %s has failed, and its error cannot be read: %w", op.ID, err)
	}
	if stored.Code != "" {
		return &refusal{stored.Code, stored.asError(op.JobID)}
	}
	return stored.asError(op.JobID)
}
