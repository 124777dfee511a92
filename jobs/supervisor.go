package jobs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/jobs/internal/store"
	"github.com/couchflow/couchflow/metrics"
)

// After a transient failure, a job waits for a delay that doubles from the first to the
// longest. A job that has run for longer than the longest delay begins at the first again.
const (
	firstRestartDelay   = time.Second
	longestRestartDelay = time.Minute
)

// lockRetryInterval is how often a job asks for a lock that another process holds.
const lockRetryInterval = 250 * time.Millisecond

var restartsCounter = metrics.Counter{
	Name: "job_restarts_total", Unit: "{restart}", Help: "Times that a job was started again after a transient failure.",
}

var failedGauge = metrics.Gauge{
	Name: "job_failed", Unit: "{job}", Help: "1 if a job is halted by a failure that no retry can cure, else 0.",
}

// A supervisor starts and ends the runs of jobs, and restarts a pipeline after a transient failure.
type supervisor struct {
	builder       *builder
	registry      *registry
	executor      *executor
	untilCaughtUp bool
	runs          sync.WaitGroup
}

// start begins a run of a job that has none. The run ends at the latest when ctx does.
func (s *supervisor) start(ctx context.Context, job target) {
	ctx, cancel := context.WithCancel(ctx)
	job.runner.update(func(run *runStatus) {
		*run = runStatus{def: job.def, part: job.part, restart: job.restart, cancel: cancel, isHeld: true, unbuildable: run.unbuildable}
		run.setState(StateRunning, nil)
	})
	s.watch(ctx, job)
	s.runs.Go(func() {
		defer cancel()
		state, err := s.run(ctx, job)
		s.update(job, func(run *runStatus) { run.setState(state, err) })
	})
}

// drain ends a job's run, and does not wait. The process keeps the job, and starts it again afterwards.
func (s *supervisor) drain(job target) {
	job.runner.update((*runStatus).cancelRun)
}

// stop is drain, but gives the job up.
func (s *supervisor) stop(job target) {
	job.runner.update(func(run *runStatus) {
		run.isHeld = false
		run.cancelRun()
	})
}

// kill is stop without the drain.
func (s *supervisor) kill(job target) {
	s.stop(job)
	if built := job.runner.snapshot().pipeline; built != nil {
		built.SkipDrain()
	}
}

// release gives up a job that has no run.
func (s *supervisor) release(job target) {
	job.runner.update(func(run *runStatus) {
		run.isHeld = false
		if run.state == StateError {
			run.setState(StateStopped, run.err)
		}
	})
	if job.isWanted() || job.isRemoved { // Alerts should go by the process that has the job now.
		job.runner.replaceGauge(nil)
	}
}

// update changes a job's status, and wakes the reconciler.
func (s *supervisor) update(job target, change func(*runStatus)) {
	job.runner.update(change)
	s.registry.changed.Raise()
}

// watch reports the job's gauge under its name. Unlike the pipeline's own series,
// this one ends with the job or the name, so alerts can tell which jobs still count.
func (s *supervisor) watch(ctx context.Context, job target) {
	recorder := s.builder.recorder(job)
	recorder.Add(ctx, restartsCounter, 0)
	job.runner.replaceGauge(nil)
	stop := recorder.Watch(failedGauge, func() (value float64, known bool) {
		if job.runner.hasFailed.Load() {
			return 1, true
		}
		return 0, true
	})
	job.runner.replaceGauge(&stop)
}

// run builds the job's pipeline, runs it to its end, and returns the job's final state.
func (s *supervisor) run(ctx context.Context, job target) (State, error) {
	log := s.builder.logger(job.def)
	built, err := s.build(job)
	if err != nil {
		log.ErrorContext(ctx, "the job cannot be started", "error", err)
		s.update(job, func(run *runStatus) { run.unbuildable = job.def })
		return StateError, couchflow.Fatal(err)
	}
	defer func() {
		if files := built.components.Attachments; files != nil && job.def.isDryRun {
			log.InfoContext(ctx, "the dry run's attachments", "report", files.Report().String())
		}
		if err := built.components.Close(); err != nil {
			log.WarnContext(ctx, "a component of the job could not be closed", "error", err)
		}
	}()
	s.update(job, func(run *runStatus) {
		run.pipeline = built
		run.unbuildable = nil
	})
	if s.builder.hasPrivateDLQ(job.def) {
		log.WarnContext(ctx, "the state is not in PostgreSQL, so dead letters are not replayed at the start, "+
			"unless the job's code asks for it; with other workers, a replay could undo a later change")
	}
	if job.def.parts > 1 && s.builder.state.IsSQLite() {
		log.WarnContext(ctx, partsIgnoredWarning)
	}
	if job.part.index == 0 { // The parts share their dead letters.
		stopExpiring := s.builder.expireDeadLetters(ctx, job.def)
		defer stopExpiring()
	}
	return s.runWithRestarts(s.builder.withSharingCheck(ctx, s.registry, job.def), job, built)
}

// build returns the pipeline for a run. Unless the run only catches up, the work that the
// pipeline begins unasked shows as operations.
func (s *supervisor) build(job target) (*pipeline, error) {
	if s.untilCaughtUp {
		return s.builder.buildPart(job.def, job.part)
	}
	m := &maintainer{executor: s.executor, def: job.def, part: job.part}
	built, err := s.builder.buildPart(job.def, job.part, couchflow.WithMaintainer(m))
	m.pipeline = built
	return built, err
}

// runWithRestarts runs the pipeline until it is stopped, has caught up or fails for good.
func (s *supervisor) runWithRestarts(ctx context.Context, job target, built *pipeline) (State, error) {
	for failures := 1; ; failures++ {
		began := time.Now()
		err := s.runOnce(ctx, job, built)
		_, hasHalted := errors.AsType[*couchflow.Error](err)
		switch {
		case !hasHalted:
			return StateStopped, nil // The pipeline has logged a drain that timed out.
		case ctx.Err() != nil:
			return StateStopped, err
		case !s.isWorthRestarting(err):
			return StateError, err
		case time.Since(began) > longestRestartDelay:
			failures = 1
		}

		delay := flow.Backoff(failures, firstRestartDelay, longestRestartDelay)
		s.builder.logger(job.def).WarnContext(ctx, "the job will be restarted", "delay", delay.Round(time.Millisecond))
		s.update(job, func(run *runStatus) {
			run.setState(StateError, err)
			run.restartAt = run.since.Add(delay)
		})
		if !flow.Sleep(ctx, delay, nil) {
			return StateStopped, err
		}
		s.builder.recorder(job).Add(ctx, restartsCounter, 1)
		s.update(job, func(run *runStatus) {
			run.setState(StateRunning, nil)
			run.restarts++
		})
	}
}

// isWorthRestarting reports whether a failure may pass by itself. That includes
// a locked file of dead letters, which a guest holds for as long as it looks at them.
func (s *supervisor) isWorthRestarting(err error) bool {
	isDLQInUse := errors.Is(err, couchflow.ErrStateLocked) && failureOf(err).Stage == couchflow.StageDLQ
	return couchflow.ClassOf(err) == couchflow.ClassTransient || isDLQInUse && !s.untilCaughtUp
}

func (s *supervisor) runOnce(ctx context.Context, job target, built *pipeline) error {
	def := job.def
	unlock, err := s.lock(ctx, job)
	if err == nil {
		defer unlock()
		err = s.builder.saveLocations(ctx, def)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if err != nil {
		s.builder.logger(def).ErrorContext(ctx, "the job cannot be started", "error", err)
		return def.checkpointError(err)
	}

	scope := newRunScope(ctx)
	defer scope.close()
	job.runner.update(func(run *runStatus) { run.scope = scope })
	if s.untilCaughtUp {
		err = built.CatchUp(def.withKeys(ctx))
	} else {
		err = built.Run(def.withKeys(ctx))
	}
	if hint := def.hint(err); hint != "" {
		s.builder.logger(def).WarnContext(ctx, hint) // The pipeline has logged the failure itself.
	}
	return def.addHints(err)
}

// lock keeps other processes on a SQLite state from running the job. On PostgreSQL, the pipeline's lease does that.
func (s *supervisor) lock(ctx context.Context, job target) (unlock func(), err error) {
	state := s.builder.state
	if !state.IsSQLite() || job.def.runsEverywhere() {
		return func() {}, nil
	}
	unlock, err = state.LockCheckpoint(job.def.checkpointName())
	if !errors.Is(err, couchflow.ErrLeaseHeld) {
		return unlock, err
	}
	if s.untilCaughtUp && !s.hasGuestAtWork(job.def.id) {
		return nil, couchflow.Fatal(fmt.Errorf("%w, and goes on delivering it; stop that process to run the job here", err))
	}

	s.builder.logger(job.def).InfoContext(ctx, "waiting, since another process on this state is running the job, or an operation on it")
	s.update(job, func(run *runStatus) { run.isWaitingForLock = true })
	defer s.update(job, func(run *runStatus) { run.isWaitingForLock = false })
	for errors.Is(err, couchflow.ErrLeaseHeld) && flow.Sleep(ctx, lockRetryInterval, nil) {
		unlock, err = state.LockCheckpoint(job.def.checkpointName())
	}
	return unlock, err
}

// hasGuestAtWork reports whether a guest is running an operation on a job. It will soon end that, or hand it over.
func (s *supervisor) hasGuestAtWork(jobID string) bool {
	peers := s.executor.cluster.peerReports()
	return slices.ContainsFunc(s.registry.current().desired.Operations, func(op store.Operation) bool {
		return op.JobID == jobID && peers[op.Process].IsGuest
	})
}

// withSharingCheck returns the context for a run or an operation, under which the job keeps its unmatched
// documents whenever another job may have stored them.
func (b *builder) withSharingCheck(ctx context.Context, registry *registry, def *definition) context.Context {
	if def.config == nil {
		return ctx
	}
	var logOnce sync.Once
	return flow.WithSharingCheck(ctx, func() bool {
		others := jobsSharingWith(registry.current(), def)
		if len(others) == 0 {
			return false
		}
		logOnce.Do(func() {
			b.logger(def).WarnContext(ctx, "documents that stop matching stay in the destination, since other jobs write the same database there",
				"other_jobs", others, "remedy", "give each job its own destination, or set processing.on_unmatched")
		})
		return true
	})
}

// jobsSharingWith returns the names of the other jobs that may write def's documents to
// def's destination. A stopped job counts, since its documents are still there.
func jobsSharingWith(p *plan, def *definition) []string {
	var names []string
	for _, job := range p.targets {
		other := job.def
		isWriter := other.config != nil && other.isEnabled && !other.isDryRun
		if isWriter && other.id != def.id && other.config.SharesDocumentsWith(def.config) {
			names = append(names, other.name)
		}
	}
	slices.Sort(names)
	return names
}
