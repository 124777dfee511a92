package jobs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

const (
	// operationRetention is how long an operation is kept after its last change.
	operationRetention = 7 * 24 * time.Hour
	// operationRetryDelay is the wait after an operation could not be claimed or finished.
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

	// Both maps are by operation ID.
	mu           sync.Mutex
	active       map[string]context.CancelFunc
	waitingSince map[string]time.Time
}

func newExecutor(ctx context.Context, builder *builder, cluster *cluster) *executor {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	return &executor{builder: builder, cluster: cluster, ctx: ctx, cancel: cancel, active: map[string]context.CancelFunc{}}
}

// stop interrupts the running operations, and hands them back for another process or the next run.
func (e *executor) stop() {
	e.cancel()
	e.workers.Wait()
}

// step interrupts the operations that were canceled, and begins those that this process can run. It does no I/O.
func (e *executor) step(p *plan, mayBegin bool, overview func(target) snapshot) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for id, cancel := range e.active {
		if !slices.ContainsFunc(p.desired.Operations, func(op store.Operation) bool { return op.ID == id }) {
			cancel()
		}
	}
	if !mayBegin {
		return
	}
	waitingSince := map[string]time.Time{}
	for _, op := range p.desired.Operations {
		_, belongsToPeer := e.cluster.peerReports()[op.Process]
		_, isKnownKind := operationKinds[op.Kind]
		if e.active[op.ID] != nil || belongsToPeer || !isKnownKind {
			continue
		}
		since := cmp.Or(e.waitingSince[op.ID], time.Now())
		if work := e.workFor(op, p, overview); work != nil {
			e.begin(op, work)
		} else if time.Since(since) > maxQueuedLeases*e.cluster.lease {
			e.begin(op, func(ctx context.Context) error { return e.abandon(ctx, op) })
		} else {
			waitingSince[op.ID] = since
		}
	}
	e.waitingSince = waitingSince
}

// workFor returns what this process can do about an operation, or nil if the operation has to wait.
func (e *executor) workFor(op store.Operation, p *plan, overview func(target) snapshot) func(context.Context) error {
	job, err := p.find(op.JobID)
	if err != nil {
		return nil
	}
	run := job.runner.snapshot()
	delivering := run.deliveringPipeline()
	status := overview(job)
	switch {
	case operationKinds[op.Kind].takesLease || delivering == nil && status.State != StateRunning:
		return func(ctx context.Context) error { return e.execute(ctx, op, job, job.def, nil) }
	case delivering != nil:
		return func(ctx context.Context) error { return e.execute(ctx, op, job, run.def, delivering) }
	case op.Process == e.cluster.id && !slices.Contains(status.processes, e.cluster.id): // The job has moved.
		return func(ctx context.Context) error { return e.requeue(ctx, op) }
	}
	return nil
}

// begin runs work for an operation in the background. The caller holds the lock.
func (e *executor) begin(op store.Operation, work func(context.Context) error) {
	ctx, cancel := context.WithCancel(e.ctx)
	e.active[op.ID] = cancel
	e.workers.Go(func() {
		defer cancel()
		if err := work(ctx); err != nil {
			flow.Sleep(ctx, operationRetryDelay, nil) // The sync loop logs a state that cannot be reached.
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.active, op.ID)
	})
}

// claim marks an operation as running in this process.
func (e *executor) claim(ctx context.Context, op store.Operation) error {
	isClaimed, err := e.cluster.store.Claim(ctx, op.ID, e.cluster.id)
	if err == nil && !isClaimed {
		return errors.New("the operation has ended, or another process runs it")
	}
	return err
}

// abandon fails an operation that has waited too long.
func (e *executor) abandon(ctx context.Context, op store.Operation) error {
	if err := e.claim(ctx, op); err != nil {
		return err
	}
	const message = "no process could run the operation, since its job was removed or is waiting for a lease that another program holds"
	return e.finish(ctx, op, nil, refuse(codeNoProcess, message))
}

// execute claims an operation, runs it, and stores the outcome. built is nil if the job is not running.
func (e *executor) execute(ctx context.Context, op store.Operation, job target, def *definition, built *pipeline) error {
	if err := e.claim(ctx, op); err != nil {
		return err
	}

	var lastProgress atomic.Value
	work := &task{builder: e.builder, def: def, pipeline: built, saveProgress: func(ctx context.Context, progress operationProgress) {
		text := mustEncode(progress)
		lastProgress.Store(text)
		_ = e.cluster.store.SaveProgress(ctx, op.ID, e.cluster.id, text) // The outcome has the final progress.
	}}
	var result any
	err := driverutil.CallRecovering(couchflow.ContextWithEnv(ctx, e.builder.env), func() (err error) {
		if err := json.Unmarshal([]byte(op.Request), &work.request); err != nil {
			return fmt.Errorf("read the operation's request: %w", err)
		}
		result, err = operationKinds[op.Kind].run(def.withKeys(ctx), work)
		return err
	})

	run := job.runner.snapshot()
	hasLostPipeline := built != nil && (errors.Is(err, couchflow.ErrNotRunning) || run.deliveringPipeline() != built)
	if err != nil && (ctx.Err() != nil || hasLostPipeline) {
		return e.requeue(ctx, op)
	}
	op.Progress, _ = lastProgress.Load().(string)
	return e.finish(ctx, op, result, err)
}

// finish stores an operation's outcome. It keeps trying, since the alternative is to repeat the work.
func (e *executor) finish(ctx context.Context, op store.Operation, result any, failure error) error {
	op.Process = e.cluster.id
	if failure == nil {
		op.State = store.Succeeded
		op.Result = mustEncode(result)
	} else {
		op.State = store.Failed
		op.Error = mustEncode(operationError{failure: failureOf(failure), Code: codeOf(failure)})
	}
	for {
		_, err := e.cluster.change(ctx, func(ctx context.Context, tx *store.Tx) error { return tx.Finish(ctx, op) })
		if err == nil || !flow.Sleep(ctx, operationRetryDelay, nil) {
			return err
		}
	}
}

func (e *executor) requeue(ctx context.Context, op store.Operation) error {
	_, err := e.cluster.change(ctx, func(ctx context.Context, tx *store.Tx) error { return tx.Requeue(ctx, op.ID, e.cluster.id) })
	return err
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
