package couchflow

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

// lastSaveTimeout is the time that saving the last checkpoint gets beyond the drain timeout.
const lastSaveTimeout = 5 * time.Second

// A run is one call of Run or CatchUp, or the part of that call under one lease or with one
// share of a source. It builds the pieces of the engine, and starts and stops them in order.
type run struct {
	*runControl
	lease     *leaseKeeper // nil if the run needs no lease
	committer *committer
	intake    *intake
	processor *processor
	dlq       *dlqUpdater
	replayer  *replayer
	reader    *reader
}

// newRun returns a run, and the context that its execute method must be given.
func newRun(ctx context.Context, p *Pipeline, untilCaughtUp bool) (*run, context.Context) {
	ctx, stop := context.WithCancel(ctx)
	control := newRunControl(p.cfg, p.monitor, stop)
	r := &run{runControl: control, intake: newIntake(p.cfg.env.MemoryBudget)}
	if r.cfg.leaser != nil && !r.cfg.env.DryRun {
		r.lease = &leaseKeeper{runControl: control, epochs: &p.epochs}
	}
	r.committer = &committer{runControl: control, epochs: &p.epochs, moved: flow.NewSignal(), saveLock: make(chan struct{}, 1)}
	r.processor = &processor{cfg: r.cfg, sharesDestination: flow.SharingCheckFrom(ctx)}
	r.dlq = &dlqUpdater{runControl: control, committer: r.committer, changed: flow.NewSignal()}
	r.replayer = &replayer{runControl: control, committer: r.committer, intake: r.intake, processor: r.processor, dlq: r.dlq}
	r.reader = &reader{runControl: control, committer: r.committer, intake: r.intake, handOver: p.handOver, untilCaughtUp: untilCaughtUp}
	return r, ctx
}

// execute performs the run, and reports whether the feed was read to its end.
func (r *run) execute(ctx context.Context) (isComplete bool, err error) {
	defer close(r.ended)
	defer r.monitor.update(func(s *Status) { s.Epoch = 0 })
	r.monitor.setPhase(StateStarting)
	env := r.cfg.env
	if r.lease != nil {
		if err := r.lease.acquire(ctx); err != nil {
			return false, unlessStopped(ctx, err)
		}
		env.Lease = r.lease.held
		ctx = ContextWithEnv(ctx, env)
		release := r.lease.keepRenewing(ctx)
		defer release()
	}
	if err := r.setUp(ctx); err != nil {
		return false, unlessStopped(ctx, err)
	}
	env.Resumed = r.committer.current().Position != ""
	return r.moveChanges(ContextWithEnv(ctx, env))
}

// unlessStopped returns err, or nil if ctx has ended.
func unlessStopped(ctx context.Context, err error) error {
	if ctx.Err() == nil {
		return err
	}
	return nil
}

// setUp starts the drivers, loads the checkpoint, counts the dead letters, and points the reader at the checkpoint.
func (r *run) setUp(ctx context.Context) error {
	cfg := r.cfg
	for _, c := range cfg.components() {
		if c.stage == StageDLQ && !cfg.usesDLQ() {
			continue
		}
		start := func(ctx context.Context) error { return r.startComponent(ctx, c) }
		if err := r.retry(ctx, cfg.policies[c.stage], start); err != nil {
			return err
		}
	}
	saved, err := r.committer.load(ctx, EnvFrom(ctx).Lease.Epoch)
	if err != nil {
		return err
	}
	layoutWarnings := saved.layoutWarnings(as[DestinationIdentifier](cfg.sink).Destination())
	r.monitor.setSinkWarnings(ctx, slices.Concat(as[Warner](cfg.sink).Warnings(), layoutWarnings))
	isFirstLoad, err := r.checkFirstLoad(ctx, saved)
	if err == nil && cfg.usesDLQ() {
		err = r.retry(ctx, cfg.policies[StageDLQ], r.dlq.count)
	}
	r.reader.prepare(isFirstLoad && !r.dlq.hasEntries.Load()) // Replays deliver documents ahead of the feed.
	return err
}

// startComponent starts one component. A component that asks the source, as the attachment
// handler does, may meet an outage of the source before the checkpoint is loaded. The
// checkpoint is then read early, since it tells whether this is the job's first run.
func (r *run) startComponent(ctx context.Context, c component) error {
	err := c.starter.Start(ctx, EnvFrom(ctx))
	storeHasStarted := c.stage != StageSource && c.stage != StageCheckpoint
	if storeHasStarted && isSourceAbsent(err) {
		if saved, loadErr := r.cfg.loadCheckpoint(ctx); loadErr == nil {
			r.cfg.contact.noteCheckpoint(saved)
		}
	}
	return err
}

// checkFirstLoad reports whether the run starts the feed with a sink that has none of its
// documents. Where the sink cannot tell, the answer is whether the job has never run.
func (r *run) checkFirstLoad(ctx context.Context, saved Checkpoint) (isFirst bool, err error) {
	cfg := r.cfg
	switch {
	case !cfg.removesUnmatched || saved.Position != "" || cfg.shared != nil:
		return false, nil
	case cfg.env.DryRun:
		return true, nil
	}
	err = r.retry(ctx, cfg.policies[StageSink], func(ctx context.Context) (err error) {
		isFirst, err = as[EmptyChecker](cfg.sink).IsEmpty(ctx)
		if errors.Is(err, errors.ErrUnsupported) {
			isFirst = saved == Checkpoint{} && cfg.hasCheckpointStore()
			return nil
		}
		return err
	})
	return isFirst, err
}

// moveChanges works until the run stops, and reports whether the feed was read to its end.
// Stopping has three phases, each with a longer-lived context: reading ends at once,
// delivery after the drain, and saving a little later.
func (r *run) moveChanges(reading context.Context) (isComplete bool, err error) {
	cfg := r.cfg
	delivering, stopDelivering := flow.WithGrace(reading, cfg.drainTimeout, r.drainSkipped)
	defer stopDelivering()
	saving, stopSaving := flow.WithGrace(delivering, lastSaveTimeout, nil)
	defer stopSaving()

	var producers, background sync.WaitGroup
	producers.Go(func() { isComplete = r.produce(reading, r.reader.read) })
	// Another process may make dead letters for this share until it has handed the share over.
	mayHaveDeadLetters := r.dlq.hasEntries.Load() || cfg.shared != nil && cfg.usesDLQ()
	hasReplayed := true
	if mayHaveDeadLetters && !cfg.dlqOptions.NoReplayAtStart {
		producers.Go(func() { hasReplayed = r.produce(reading, r.replayer.replayAtStart) })
	}
	producersDone, schedulerDone := make(chan struct{}), make(chan struct{})
	background.Go(func() {
		producers.Wait()
		close(producersDone)
	})
	var saveErr error
	background.Go(func() {
		if saveErr = r.committer.keepSaving(saving, schedulerDone); saveErr != nil {
			r.halt(saveErr)
		}
	})
	if cfg.usesDLQ() {
		background.Go(func() { r.dlq.keepCounting(delivering, schedulerDone) })
	}

	s := r.newScheduler()
	s.schedule(delivering, reading.Done(), producersDone)
	close(schedulerDone)
	background.Wait()
	if cfg.shared == nil {
		r.reader.closeFeed(saving)
	}

	isComplete = isComplete && hasReplayed && !s.hasCanceledReplays
	switch {
	case r.failure != nil:
		err = r.failure
	case s.pending > 0:
		err = r.drainTimeoutError(s.pending, s.oldestFailure())
	case isComplete:
		err = s.steps.longestRejectionStreak().err()
	}
	if saveErr != nil && !errors.Is(err, saveErr) {
		err = errors.Join(err, saveErr)
	}
	return isComplete, err
}

func (r *run) newScheduler() *scheduler {
	steps := r.newSteps()
	return &scheduler{
		runControl: r.runControl, committer: r.committer, intake: r.intake, processor: r.processor,
		failures: &failureHandler{runControl: r.runControl, dlq: r.dlq, steps: steps},
		steps:    steps, results: make(chan *task, 64), docs: map[DocKey]*docQueue{},
	}
}

// produce calls a function that submits pages, and reports whether the function finished.
// If it fails, the run drains what was submitted and ends with that failure.
func (r *run) produce(ctx context.Context, producer func(context.Context) error) bool {
	err := producer(ctx)
	if err != nil && ctx.Err() == nil {
		r.fail(err)
	}
	return err == nil
}

// awaitDocuments returns once the changes of the documents that the run has read are done, or the run is over.
func (r *run) awaitDocuments(ctx context.Context, docs []Change) error {
	if !flow.IsClosed(r.intake.sourceAnswered) {
		return nil // The run has read nothing, and may wait long for its lease.
	}
	ctx, cancel := r.untilEnded(ctx)
	defer cancel(nil)
	w := &wait{}
	for _, doc := range docs {
		w.keys = append(w.keys, doc.Key())
	}
	if err := r.intake.await(ctx, w); err != nil && !flow.IsClosed(r.ended) {
		return err
	}
	return nil
}

// drainTimeoutError reports a drain that left changes undelivered. The cause is what held
// them up, or nil if none had failed.
func (r *run) drainTimeoutError(undelivered int, cause error) error {
	waited := r.cfg.drainTimeout
	if flow.IsClosed(r.drainSkipped) {
		waited = 0
	}
	err := fmt.Errorf("%w after %v, with %d changes left for the next run", ErrDrainTimeout, waited, undelivered)
	if cause != nil {
		err = Transient(fmt.Errorf("%w; the oldest failure: %w", err, cause))
	}
	return r.cfg.jobError(err)
}

// A runControl is what all the pieces of a run share: the settings, the monitor, retrying,
// and the ways to end the run. It is safe for concurrent use.
type runControl struct {
	cfg     *config
	monitor *monitor
	pauses  stagePauses
	// leaseEnd is when the run must stop writing unless its lease is renewed. It is nil without a lease.
	leaseEnd atomic.Pointer[time.Time]

	stop         context.CancelFunc // ends reading, after which the run drains
	halted       chan struct{}      // closed when no further work may begin
	drainSkipped chan struct{}      // closed by skipDrain
	ended        chan struct{}      // closed when the run is over
	mustRestart  atomic.Bool
	failure      error // may be read once the run's goroutines have ended

	failOnce, haltOnce, skipDrainOnce sync.Once
}

func newRunControl(cfg *config, m *monitor, stop context.CancelFunc) *runControl {
	return &runControl{
		cfg: cfg, monitor: m, pauses: stagePauses{ends: map[Stage]time.Time{}},
		stop: stop, halted: make(chan struct{}), drainSkipped: make(chan struct{}), ended: make(chan struct{}),
	}
}

// untilEnded returns a context that also ends with the run, for the cause [ErrNotRunning].
func (c *runControl) untilEnded(ctx context.Context) (context.Context, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		if flow.Await(ctx, c.ended) == nil {
			cancel(ErrNotRunning)
		}
	}()
	return ctx, cancel
}

// checkMayWrite returns an error if another process may have taken over the job. It protects
// a process that has just woken from a freeze, and whose timers have yet to fire.
func (c *runControl) checkMayWrite() error {
	if end := c.leaseEnd.Load(); end != nil && time.Until(*end) <= 0 {
		return fmt.Errorf("the lease has run out: %w", ErrFenced)
	}
	if err := c.cfg.shareChecker.CheckShare(); err != nil {
		return Transient(err)
	}
	return nil
}

// restart stops the run, and asks the pipeline to follow it with another.
func (c *runControl) restart() {
	c.mustRestart.Store(true)
	c.stop()
}

// skipDrain makes the run give up its undelivered changes as soon as it is stopped.
func (c *runControl) skipDrain() { c.skipDrainOnce.Do(func() { close(c.drainSkipped) }) }

// fail stops the run, and makes err its result unless it has failed before.
func (c *runControl) fail(err error) {
	c.failOnce.Do(func() { c.failure = err })
	c.stop()
}

// halt is like fail, but does not drain: only the calls that are under way finish.
func (c *runControl) halt(err error) {
	c.haltOnce.Do(func() { close(c.halted) })
	c.fail(err)
}
