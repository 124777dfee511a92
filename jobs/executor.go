package jobs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

const (
	// operationRetention is how long an operation is kept after its last change.
	operationRetention = 7 * 24 * time.Hour
	// operationRetryDelay is the wait after an operation could not be claimed, or its outcome stored.
	operationRetryDelay = time.Second
	// maxQueuedLeases is how many lease periods an operation waits for a process that can run it.
	maxQueuedLeases = 4
)

// An executor runs the stored operations that fall to this process.
type executor struct {
	builder *builder
	cluster *cluster
	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup
	stalls  stallTracker

	// Both maps are by operation ID.
	mu           sync.Mutex
	active       map[string]*attempt
	waitingSince map[string]time.Time
}

// An attempt is this process's work on one operation.
type attempt struct {
	cancel context.CancelFunc
	// venue is zero unless the attempt must be interrupted when the operation's venue changes.
	venue venue
	// generation is a generation of the desired state that has the operation. Earlier ones may lack it.
	generation int64
}

func newExecutor(ctx context.Context, builder *builder, cluster *cluster) *executor {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	return &executor{builder: builder, cluster: cluster, ctx: ctx, cancel: cancel, active: map[string]*attempt{}}
}

// stop interrupts the running operations, and hands them back for another process or the next run.
func (e *executor) stop() {
	e.cancel()
	e.workers.Wait()
}

// step interrupts the operations that were canceled or must move, and begins those that this
// process can run. It does no I/O.
func (e *executor) step(queue operationQueue, mayBegin bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	p := queue.plan
	for id, attempt := range e.active {
		if queue.mustInterrupt(id, attempt) {
			attempt.cancel()
		}
	}
	e.stalls.prune(p)
	if !mayBegin {
		return
	}
	waitingSince := map[string]time.Time{}
	for _, op := range p.desired.Operations {
		kind, isKnownKind := operationKinds[op.Kind]
		if e.active[op.ID] != nil || queue.belongsToPeer(op) || !isKnownKind || queue.isGuest && guestOf(op) != queue.self {
			continue
		}
		since := cmp.Or(e.waitingSince[op.ID], time.Now())
		at, canRun := queue.venueOf(op)
		jobFailure := queue.failureHoldingBack(op)
		switch {
		case isUnasked(op): // Its process has died.
			e.begin(op, venue{}, func(ctx context.Context) error { return e.abandon(ctx, op, errInterrupted) })
		case queue.isOrphan(op):
			e.begin(op, venue{}, func(ctx context.Context) error { return e.abandon(ctx, op, errGuestLeft) })
		case canRun:
			e.begin(op, at, func(ctx context.Context) error { return e.execute(ctx, op, at) })
		case jobFailure != nil:
			e.begin(op, venue{}, func(ctx context.Context) error { return e.postponeForJob(ctx, op, jobFailure) })
		case queue.mustHandOn(op):
			e.begin(op, venue{}, func(ctx context.Context) error { return e.requeue(ctx, op) })
		case (kind.isResumable || kind.takesLease || guestOf(op) != "") && queue.hasJob(op.JobID): // Its turn will come.
		case time.Since(since) > maxQueuedLeases*e.cluster.lease:
			e.begin(op, venue{}, func(ctx context.Context) error { return e.abandon(ctx, op, errNoProcess) })
		default:
			waitingSince[op.ID] = since
		}
	}
	e.waitingSince = waitingSince
}

// begin runs work for an operation in the background. The caller holds the lock.
func (e *executor) begin(op store.Operation, at venue, work func(context.Context) error) {
	ctx, cancel := context.WithCancel(e.ctx)
	e.active[op.ID] = &attempt{cancel: cancel, venue: at}
	e.workers.Go(func() {
		defer cancel()
		if err := work(ctx); err != nil {
			flow.Sleep(ctx, operationRetryDelay, nil) // The sync loop logs a state that cannot be reached.
		}
		e.forget(op.ID)
	})
}

// track records an attempt that runs on a goroutine of its own.
func (e *executor) track(id string, a *attempt) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.active[id] = a
}

func (e *executor) forget(id string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.active, id)
}

// claim marks an operation as running in this process, and returns it with its latest progress.
func (e *executor) claim(ctx context.Context, op store.Operation) (store.Operation, error) {
	if err := e.forgetDeadOwner(ctx, op); err != nil {
		return op, err
	}
	_, err := e.cluster.change(ctx, func(ctx context.Context, tx *store.Tx) (err error) {
		op, err = tx.Claim(ctx, op, e.cluster.id)
		return err
	})
	return op, err
}

// forgetDeadOwner lets the operation of a dead process be claimed before that process's report expires.
func (e *executor) forgetDeadOwner(ctx context.Context, op store.Operation) error {
	if op.Process == anyProcess || op.Process == e.cluster.id {
		return nil
	}
	return e.cluster.store.RemoveDeadProcesses(ctx, e.cluster.id)
}

var errNoProcess = refuse(codeNoProcess,
	"no process could run the operation, since its job was removed or is waiting for a lease that another program holds")

// errGuestLeft is no failure: its operation ends as canceled, with this as the reason.
var errGuestLeft = errors.New("the command that was running the operation has ended")

// abandon ends an operation that nothing will run.
func (e *executor) abandon(ctx context.Context, op store.Operation, reason error) error {
	if err := e.forgetDeadOwner(ctx, op); err != nil {
		return err
	}
	_, err := e.cluster.change(ctx, func(ctx context.Context, tx *store.Tx) error {
		claimed, err := tx.Claim(ctx, op, e.cluster.id)
		if err != nil {
			return err
		}
		return tx.Finish(ctx, withOutcome(claimed, nil, reason))
	})
	return err
}

// execute claims an operation, runs it, and stores the outcome.
func (e *executor) execute(ctx context.Context, op store.Operation, at venue) error {
	op, err := e.claim(ctx, op)
	if err != nil {
		return err
	}
	if requestOf(op).currentPart(at.part.count) != at.part { // Another process has passed the operation on meanwhile.
		return e.requeue(ctx, op)
	}
	if op, err = e.enterPart(ctx, op, at.part); err != nil {
		return err
	}
	work := &task{builder: e.builder, op: op, def: at.def, part: at.part, pipeline: at.pipeline, isInGuest: e.cluster.isGuest()}
	result, err := e.perform(ctx, work, at)
	if err != nil && (ctx.Err() != nil || at.hasLostPipeline(err)) {
		return e.requeue(ctx, op)
	}
	if err != nil && operationKinds[op.Kind].isResumable && isWorthRetrying(err) {
		return e.postpone(ctx, work.op, err)
	}
	if err == nil && at.part != wholeJob {
		return e.leavePart(ctx, work.op, result)
	}
	return e.finish(ctx, work.op, result, err)
}

// perform runs a task with the context values that the job's run has.
func (e *executor) perform(ctx context.Context, work *task, at venue) (result any, err error) {
	kind := operationKinds[work.op.Kind]
	if kind.endsWithRun && at.scope != nil {
		var leave func()
		ctx, leave = at.scope.enter(ctx)
		defer leave()
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	if err := json.Unmarshal([]byte(work.op.Request), &work.request); err != nil {
		return nil, couchflow.Fatal(fmt.Errorf("read the operation's request: %w", err))
	}
	work.request.Keys = work.request.keysIn(work.part)
	if work.request.Guest != "" && work.request.Digest != at.def.digest() {
		return nil, errOtherSettings
	}
	ctx = couchflow.ContextWithEnv(ctx, e.builder.env)
	ctx = e.builder.withSharingCheck(at.def.withKeys(ctx), e.cluster.registry, at.def)
	err = driverutil.CallRecovering(ctx, func() (err error) {
		result, err = kind.run(ctx, work)
		return err
	})
	return result, err
}

// finish stores an operation's outcome. It keeps trying, since the alternative is to repeat the work.
func (e *executor) finish(ctx context.Context, op store.Operation, result any, failure error) error {
	op = withOutcome(op, result, failure)
	return keepTrying(ctx, func() error {
		_, err := e.cluster.change(ctx, func(ctx context.Context, tx *store.Tx) error { return tx.Finish(ctx, op) })
		return err
	})
}

// withOutcome returns an operation in its final state.
func withOutcome(op store.Operation, result any, failure error) store.Operation {
	if failure == nil {
		op.State = store.Succeeded
		op.Result = mustEncode(result)
		op.Error = ""
	} else {
		op.State = store.Failed
		op.Error = mustEncode(operationError{failure: failureOf(failure), Code: codeOf(failure)})
	}
	if errors.Is(failure, errInterrupted) || errors.Is(failure, errGuestLeft) || errors.Is(failure, couchflow.ErrGaveWay) {
		op.State = store.Canceled
	}
	return op
}

func (e *executor) requeue(ctx context.Context, op store.Operation) error {
	_, err := e.cluster.change(ctx, func(ctx context.Context, tx *store.Tx) error {
		return tx.Requeue(ctx, op.ID, e.cluster.id, e.nextProcess(op))
	})
	return err
}

// nextProcess returns the process for which this one queues an operation again. A guest keeps
// its operation while no other process has the job, so that the operation ends with the guest.
func (e *executor) nextProcess(op store.Operation) string {
	if e.cluster.isGuest() && !e.cluster.peerReports().haveJob(op.JobID) {
		return e.cluster.id
	}
	return anyProcess
}

func (e *executor) deleteOldOperations(ctx context.Context) {
	err := e.cluster.store.DeleteOperationsBefore(ctx, time.Now().Add(-operationRetention))
	if err != nil && ctx.Err() == nil {
		e.cluster.log.WarnContext(ctx, "old operations could not be deleted", "error", err)
	}
}

// mustEncode returns the JSON of one of this package's own structs, which always encode.
func mustEncode(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}
