package jobs

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/jobs/internal/reconcile"
	"github.com/couchflow/couchflow/metrics"
)

var stateSizeGauge = metrics.Gauge{Name: "state_size_bytes", Help: "The size of the checkpoints, dead letters and job documents."}

// A reconciler makes this process run what the plan says, for one call of Run, CatchUp or Attend.
// Only its own goroutine starts and stops jobs, and that goroutine does no I/O.
type reconciler struct {
	ctx        context.Context // its end drains all jobs
	registry   *registry
	cluster    *cluster
	supervisor *supervisor
	executor   *executor
	history    history
	failures   failureLog

	latest   atomic.Pointer[outcome]
	isReady  atomic.Bool // it has started the jobs, and published its first report
	hasEnded atomic.Bool
}

// An outcome is the result of one step of the reconciler: a decision, with the plan behind it.
type outcome struct {
	plan *plan
	reconcile.Decision
}

func newReconciler(ctx context.Context, registry *registry, builder *builder, cluster *cluster, untilCaughtUp bool) *reconciler {
	executor := newExecutor(ctx, builder, cluster)
	r := &reconciler{
		ctx:        ctx,
		registry:   registry,
		cluster:    cluster,
		supervisor: &supervisor{builder: builder, registry: registry, executor: executor, untilCaughtUp: untilCaughtUp},
		executor:   executor,
		failures:   failureLog{builder: builder, registry: registry},
	}
	r.latest.Store(&outcome{plan: &plan{}})
	return r
}

// isRunning is true from when the reconciler is ready until it begins to shut down. r may be nil.
func (r *reconciler) isRunning() bool {
	return r != nil && r.isReady.Load() && r.ctx.Err() == nil && !r.hasEnded.Load()
}

// isReplica reports whether the jobs are spread over this process and its peers.
func (r *reconciler) isReplica() bool {
	return !r.cluster.store.IsSQLite() && !r.supervisor.untilCaughtUp && !r.cluster.isGuest()
}

// run reconciles until the context has ended and all jobs have drained, or until they have caught up.
func (r *reconciler) run() {
	isIdle := r.step()
	if !r.cluster.isGuest() {
		r.logPausedJobs()
		_ = r.cluster.sync(r.ctx, r.report) // The sync loop tries again, and logs a failure.
	}
	r.isReady.Store(true)
	r.registry.changed.Raise()
	stopBackground := r.startBackground()
	stopWaking := context.AfterFunc(r.ctx, r.registry.changed.Raise)
	defer stopWaking()

	for !isIdle || r.ctx.Err() == nil && !r.supervisor.untilCaughtUp {
		<-r.registry.changed
		isIdle = r.step()
	}

	r.hasEnded.Store(true)
	r.supervisor.runs.Wait()
	r.executor.stop()
	if r.cluster.isGuest() {
		r.settleOwnOperations()
	}
	stopBackground()
	r.cluster.leave(r.ctx)
	for _, job := range r.registry.current().targets {
		for _, runner := range job.runners {
			runner.update(func(run *runStatus) { run.isHeld = false })
			runner.replaceGauge(nil)
		}
	}
}

// startBackground starts the work beside the reconciler's loop. It goes on through the
// shutdown, so that peers see the drain and can cut it short.
func (r *reconciler) startBackground() (stop func()) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(r.ctx))
	var syncing sync.WaitGroup
	syncing.Go(func() { r.cluster.syncLoop(ctx, r.report) })
	stopSyncing := func() {
		cancel()
		syncing.Wait()
	}
	if r.cluster.isGuest() {
		return stopSyncing
	}
	stopSavingFailures := r.failures.keepSaving(ctx)
	stopSampling := every(ctx, sampleInterval, func(context.Context) { r.sampleHistory() })
	stopPruning := every(ctx, time.Hour, r.executor.deleteOldOperations)
	stopGauge := r.supervisor.builder.env.Metrics.Watch(stateSizeGauge, func() (float64, bool) {
		ctx, cancel := context.WithTimeout(ctx, readTimeout)
		defer cancel()
		size, err := r.cluster.store.Size(ctx)
		return float64(size), err == nil
	})
	return func() {
		stopGauge()
		stopPruning()
		stopSampling()
		stopSavingFailures()
		stopSyncing()
	}
}

func (r *reconciler) logPausedJobs() {
	p := r.registry.current()
	for _, job := range p.sorted() {
		if job.def.isEnabled && job.mode.IsStopped() {
			r.supervisor.builder.logger(job.def).WarnContext(r.ctx, "the job was stopped through the API, and stays so until it is started there")
		}
	}
	if p.desired.IsOffline {
		r.cluster.log.WarnContext(r.ctx, "all jobs were taken offline through the API, and stay so until /api/_online is posted to")
	}
}

// step makes one decision, and carries it out. It reports whether no job has a run, or is about to.
func (r *reconciler) step() (isIdle bool) {
	p := r.registry.current()
	input := reconcile.Input{
		Self:           r.cluster.id,
		Jobs:           make([]reconcile.Job, 0, len(p.targets)),
		IsStarted:      p.isStarted,
		SharesJobs:     r.isReplica(),
		IsCutOff:       r.cluster.isCutOff(),
		IsShuttingDown: r.ctx.Err() != nil,
	}
	if r.cluster.isGuest() {
		input.IsStarted = func(string) bool { return false }
	}
	for id, peer := range r.cluster.peerReports().withoutGuests() {
		input.Peers = append(input.Peers, peer.process(id))
	}
	isIdle = true
	for _, job := range p.targets {
		runsLater := job.isWanted() && p.awaitsOperation(job.def.id) && !input.IsShuttingDown
		for _, part := range job.parts() {
			facts := part.facts(input.SharesJobs)
			input.Jobs = append(input.Jobs, facts)
			isIdle = isIdle && !facts.IsActive && !runsLater
		}
	}

	decision := reconcile.Decide(input)
	r.apply(p, decision)
	next := &outcome{plan: p, Decision: decision}
	if next.differsFrom(r.latest.Swap(next)) {
		r.cluster.reportChanged.Raise()
	}
	r.executor.step(r.queueOf(p), r.isRunning())
	return isIdle && len(decision.Pending) == 0
}

func (r *reconciler) apply(p *plan, decision reconcile.Decision) {
	var drained []string
	for id, job := range p.targets {
		isGone := job.isRemoved
		for _, part := range job.parts() {
			action := decision.Actions[part.name()]
			r.act(part, action)
			isGone = isGone && action == reconcile.Release
		}
		if isGone {
			drained = append(drained, id)
		}
	}
	if len(drained) > 0 {
		r.registry.forget(drained)
	}
}

func (r *reconciler) act(job target, action reconcile.Action) {
	switch action {
	case reconcile.Start:
		r.supervisor.start(r.ctx, job)
	case reconcile.Drain:
		r.supervisor.drain(job)
	case reconcile.Stop:
		r.supervisor.stop(job)
	case reconcile.Kill:
		r.supervisor.kill(job)
	case reconcile.Release:
		r.supervisor.release(job)
	}
}

// differsFrom reports whether peers should hear of this outcome before the next regular report.
func (o *outcome) differsFrom(old *outcome) bool {
	return o.plan.version != old.plan.version || !maps.Equal(o.Pending, old.Pending) ||
		!maps.Equal(o.Self.CanRun, old.Self.CanRun) || !maps.Equal(o.Self.Holds, old.Self.Holds)
}

// awaitLocal waits until this process has started or stopped the given jobs as the present plan says.
func (r *reconciler) awaitLocal(ids []string) {
	version := r.registry.current().version
	_ = poll(context.Background(), func() (bool, error) { // This poll cannot fail.
		latest := r.latest.Load()
		isPending := slices.ContainsFunc(ids, func(id string) bool { return latest.Pending[id] })
		return r.hasEnded.Load() || latest.plan.version >= version && !isPending, nil
	})
}
