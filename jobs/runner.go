package jobs

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/reconcile"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// A runner tracks what one job, or one part of it, is doing in this process.
type runner struct {
	// hasFailed is for the job's gauge, which must not wait for the lock.
	hasFailed atomic.Bool
	stopGauge atomic.Pointer[func()]

	mu     sync.Mutex
	status runStatus
}

// A runStatus describes a job's latest run. A run lasts from the job's start to its
// stop, through the automatic restarts between.
type runStatus struct {
	state State
	since time.Time
	err   error
	// restartAt is set while the run waits to retry.
	restartAt time.Time
	restarts  int

	// def, part and restart are what the run was started with. def is nil before the first run.
	def     *definition
	part    part
	restart restartToken
	cancel  context.CancelFunc
	// pipeline is nil until the run has built it, and stays nil if that fails.
	pipeline *pipeline
	// scope is that of the pipeline's latest call of Run, or nil before the first.
	scope *runScope
	// unbuildable is the definition that the last attempt failed to build, or nil.
	unbuildable *definition

	isHeld           bool // see [reconcile.Job.IsHeld]
	isCanceled       bool
	isWaitingForLock bool
}

func newRunner() *runner {
	return &runner{status: runStatus{state: StateIdle, since: time.Now()}}
}

func (r *runner) snapshot() runStatus {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.status
}

// update changes the status under the lock.
func (r *runner) update(change func(*runStatus)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.status)
	r.hasFailed.Store(r.status.state == StateError && r.status.restartAt.IsZero())
}

// replaceGauge stops reporting the job's gauge, and keeps the function that stops its successor, which may be nil.
func (r *runner) replaceGauge(stop *func()) {
	if stopOld := r.stopGauge.Swap(stop); stopOld != nil {
		(*stopOld)()
	}
}

func (s *runStatus) setState(state State, err error) {
	s.state = state
	s.err = err
	s.since = time.Now()
	s.restartAt = time.Time{}
}

func (s *runStatus) cancelRun() {
	s.isCanceled = true
	s.cancel()
}

// isActive is true until the run has drained, and while it waits to retry.
func (s *runStatus) isActive() bool { return s.state == StateRunning || !s.restartAt.IsZero() }

// pipelineStatus returns the status of the run's pipeline, or an idle status if there is none.
func (s *runStatus) pipelineStatus(id string) couchflow.Status {
	status := couchflow.Status{Job: id, State: couchflow.StateIdle}
	if s.pipeline != nil {
		status = s.pipeline.Status()
	}
	if s.isWaitingForLock {
		status.State = couchflow.StateStandby
	}
	return status
}

// deliveringPipeline returns the run's pipeline if that has the job's lease and is not ending, or else nil.
func (s *runStatus) deliveringPipeline() *pipeline {
	if s.state != StateRunning || s.isCanceled || s.scope == nil {
		return nil
	}
	switch s.pipeline.Status().State {
	case couchflow.StateStarting, couchflow.StateCatchingUp, couchflow.StateFollowing, couchflow.StateRetrying:
		return s.pipeline
	}
	return nil
}

// isOutdated reports whether the run must give way to a new run of the job.
func (s *runStatus) isOutdated(job target) bool {
	switch {
	case s.def == nil:
		return false
	case s.isCanceled || s.restart != job.restart || s.part != job.part:
		return true
	case s.state == StateError:
		return !s.def.runsLike(job.def) // The new settings may be the cure.
	}
	// Other new settings wait for a restart. These decide whether the job needs a lease.
	return s.def.isDryRun != job.def.isDryRun || s.def.isShared != job.def.isShared
}

// facts returns what the reconciler's decision needs to know about the job.
func (t target) facts(needsEpoch bool) reconcile.Job {
	run := t.runner.snapshot()
	facts := reconcile.Job{
		ID:             t.name(),
		IsEnabled:      t.def.isEnabled && !t.isRemoved,
		SkipsDrain:     t.mode == store.ModeKilled,
		RunsEverywhere: t.def.runsEverywhere(),
		CannotBeBuilt:  t.def.err != nil || run.unbuildable == t.def || t.runners[0].snapshot().unbuildable == t.def,
		IsHeld:         run.isHeld,
		IsActive:       run.isActive(),
		IsBuilding:     run.isActive() && run.pipeline == nil,
		IsOutdated:     run.isOutdated(t),
	}
	if run.isHeld && needsEpoch {
		facts.Epoch = run.pipelineStatus(t.def.id).Epoch
	}
	return facts
}
