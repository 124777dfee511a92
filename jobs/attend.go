package jobs

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// Attend calls work with the manager joined to the state as a guest, which is how a command line
// operates jobs. Within work, everything that needs Run works, including [Manager.Handler].
//
// A guest starts no job. It sees what the running processes report, and writes nothing until work
// asks for a change. An operation that work asks for goes to the process that has the job, and is
// refused if that process has loaded other settings. If no process has the job, the operation runs
// here, under the job's lease, and is canceled when work returns. A guest runs no other operation.
//
// A guest may also replay the dead letters of a job that is not running, and move the checkpoint of
// a running job, which drains for that and then goes on.
//
// The manager stays joined until work returns, even if ctx ends, so that work can cancel what it has begun.
func (m *Manager) Attend(ctx context.Context, work func(context.Context) error) (err error) {
	if m.isBusy.Swap(true) {
		return fmt.Errorf("jobs: %w", couchflow.ErrRunning)
	}
	defer m.isBusy.Store(false)

	c := newCluster(m.store, m.registry, m.builder.env.Logger, m.lease)
	c.guest = &guest{readOnly: m.builder.dryRunContext}
	if err := c.joinAsGuest(ctx); err != nil {
		return err
	}
	attending, leave := context.WithCancel(context.WithoutCancel(ctx))
	r := newReconciler(attending, m.registry, m.builder, c, false)
	m.reconciler.Store(r)
	var reconciling sync.WaitGroup
	reconciling.Go(r.run)
	defer func() {
		leave()
		reconciling.Wait()
		m.reconciler.Store(nil)
		err = errors.Join(err, m.builder.stores.Close())
	}()
	return work(ctx)
}

var errOtherSettings = refuse(codeChanged, "the process that has the job has loaded other settings than these, or other values for their variables; "+
	"reload or restart that process, or use its config and its environment")

// enqueueAsGuest stores an operation for each of the processes, or else for this one if no other has the job.
func (r *reconciler) enqueueAsGuest(ctx context.Context, processes []string, job target, kind string, request operationRequest) ([]string, error) {
	peers := r.cluster.peerReports()
	if peers.haveOtherSettings(job.def) {
		return nil, errOtherSettings
	}
	if !peers.haveJob(job.def.id) {
		processes = []string{r.cluster.id}
	}
	request.Guest = r.cluster.id
	request.Digest = job.def.digest()
	if err := r.endOrphans(ctx, job.def.id); err != nil {
		return nil, err
	}
	return r.storeOperations(ctx, processes, job, kind, request)
}

// endOrphans ends the operations that dead guests were running on a job.
func (r *reconciler) endOrphans(ctx context.Context, jobID string) error {
	queue := r.queue()
	for _, op := range queue.plan.desired.Operations {
		if op.JobID != jobID || !queue.isOrphan(op) {
			continue
		}
		if err := r.executor.abandon(ctx, op, errGuestLeft); err != nil && !errors.Is(err, store.ErrNotClaimed) {
			return err
		}
	}
	return nil
}

// settleOwnOperations hands a leaving guest's operations to the processes that have their jobs, and cancels the others.
func (r *reconciler) settleOwnOperations() {
	c := r.cluster
	if !c.guest.isAnnounced.Load() {
		return
	}
	ctx := context.WithoutCancel(r.ctx)
	c.tryRefresh(ctx)
	for _, op := range r.registry.current().desired.Operations {
		var err error
		switch {
		case guestOf(op) != c.id:
		case c.peerReports().haveJob(op.JobID):
			err = r.executor.requeue(ctx, op)
		default:
			err = r.executor.abandon(ctx, op, errGuestLeft)
		}
		if err != nil && !errors.Is(err, store.ErrNotClaimed) {
			c.log.WarnContext(ctx, "an operation could not be canceled or handed over", "operation", op.ID, "error", err)
		}
	}
}

// queue returns the operations as this process sees them now.
func (r *reconciler) queue() operationQueue {
	return r.queueOf(r.registry.current())
}

func (r *reconciler) queueOf(p *plan) operationQueue {
	c := r.cluster
	return operationQueue{plan: p, self: c.id, isGuest: c.isGuest(), peers: c.peerReports(), overview: r.overview, partOverview: r.partOverview}
}
