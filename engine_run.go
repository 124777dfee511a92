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
	cfg     *config
	monitor *monitor

	control   *runControl
	retrier   *retrier
	lease     *leaseKeeper // nil if the run needs no lease
	committer *committer
	intake    *intake
	unmatched *unmatchedRules
	dlq       *dlqUpdater
	replayer  *replayer
	reader    *reader
}

// newRun returns a run, and the context that its execute method must be given.
func newRun(ctx context.Context, p *Pipeline, untilCaughtUp bool) (*run, context.Context) {
	ctx, stop := context.WithCancel(ctx)
	cfg := p.cfg
	r := &run{cfg: cfg, monitor: p.monitor}
	r.control = newRunControl(stop)
	r.retrier = newRetrier(cfg.env.Job, r.monitor, r.control.halted)
	if cfg.leaser != nil && !cfg.env.DryRun {
		r.lease = &leaseKeeper{cfg: cfg, monitor: r.monitor, retrier: r.retrier, control: r.control, epochs: &p.epochs}
	}
	r.committer = newCommitter(cfg, r.monitor, r.retrier, &p.epochs)
	r.intake = newIntake(cfg.memoryBudget)
	r.unmatched = &unmatchedRules{cfg: cfg, sharesDestination: flow.SharingCheckFrom(ctx)}
	r.dlq = &dlqUpdater{
		cfg: cfg, monitor: r.monitor, retrier: r.retrier, control: r.control, committer: r.committer,
		checkMayWrite: r.checkMayWrite, changed: flow.NewSignal(),
	}
	r.replayer = &replayer{
		cfg: cfg, retrier: r.retrier, control: r.control, committer: r.committer,
		intake: r.intake, unmatched: r.unmatched, dlq: r.dlq,
	}
	r.reader = &reader{
		cfg: cfg, monitor: r.monitor, retrier: r.retrier, committer: r.committer,
		intake: r.intake, handOver: p.handOver, untilCaughtUp: untilCaughtUp,
	}
	return r, ctx
}

// execute performs the run, and reports whether the feed was read to its end.
func (r *run) execute(ctx context.Context) (isComplete bool, err error) {
	defer close(r.control.ended)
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
	deadLetters, err := r.setUp(ctx)
	if err != nil {
		return false, unlessStopped(ctx, err)
	}
	env.Resumed = r.committer.current().Position != ""
	return r.moveChanges(ContextWithEnv(ctx, env), deadLetters)
}

// unlessStopped returns err, or nil if ctx has ended.
func unlessStopped(ctx context.Context, err error) error {
	if ctx.Err() == nil {
		return err
	}
	return nil
}

// setUp starts the drivers, loads the checkpoint, points the reader at it, and counts the dead letters.
func (r *run) setUp(ctx context.Context) (deadLetters int, err error) {
	cfg := r.cfg
	for _, c := range cfg.components() {
		if c.starter == nil || c.stage == StageDLQ && !cfg.usesDLQ() {
			continue
		}
		start := func(ctx context.Context) error { return r.startComponent(ctx, c) }
		if err := r.retrier.retry(ctx, cfg.policies[c.stage], start); err != nil {
			return 0, err
		}
	}
	saved, err := r.committer.load(ctx, EnvFrom(ctx).Lease.Epoch)
	if err != nil {
		return 0, err
	}
	r.monitor.setSinkWarnings(ctx, slices.Concat(warningsOf(cfg.sink), saved.layoutWarnings(destinationOf(cfg.sink))))
	isFirstLoad, err := r.checkFirstLoad(ctx, saved)
	if err != nil {
		return 0, err
	}
	if cfg.usesDLQ() {
		err = r.retrier.retry(ctx, cfg.policies[StageDLQ], func(ctx context.Context) (err error) {
			deadLetters, err = r.dlq.count(ctx)
			return err
		})
	}
	r.reader.prepare(isFirstLoad && deadLetters == 0) // Replays deliver documents ahead of the feed.
	return deadLetters, err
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
	err = r.retrier.retry(ctx, cfg.policies[StageSink], func(ctx context.Context) (err error) {
		isFirst, err = isEmpty(ctx, cfg.sink)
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
func (r *run) moveChanges(reading context.Context, deadLetters int) (isComplete bool, err error) {
	cfg := r.cfg
	delivering, stopDelivering := flow.WithGrace(reading, cfg.drainTimeout, r.control.drainSkipped)
	defer stopDelivering()
	saving, stopSaving := flow.WithGrace(delivering, lastSaveTimeout, nil)
	defer stopSaving()

	var producers, background sync.WaitGroup
	producers.Go(func() { isComplete = r.produce(reading, r.reader.read) })
	// Another process may make dead letters for this share until it has handed the share over.
	mayHaveDeadLetters := deadLetters > 0 || cfg.shared != nil && cfg.usesDLQ()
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
			r.control.halt(saveErr)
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
	case r.control.failure != nil:
		err = r.control.failure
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
	cfg := r.cfg
	processor := &processor{cfg: cfg, unmatched: r.unmatched}
	writer := &sinkWriter{cfg: cfg, monitor: r.monitor, retrier: r.retrier, committer: r.committer, checkMayWrite: r.checkMayWrite}
	steps := newSteps(cfg, r.retrier.pauses, r.intake.budget.outputLimit, [stepCount]stepWork{
		stepReread:      eachItem(r.replayer.reread),
		stepTransform:   eachItem(processor.transform),
		stepAttachments: eachItem(processor.handleAttachments),
		stepSink:        writer.writeTask,
		stepWriteBack:   eachItem(func(ctx context.Context, it *item) error { return it.writeBack(ctx) }),
		stepAfterWrite:  eachItem(func(ctx context.Context, it *item) error { return cfg.afterWrite(ctx, *it.change) }),
		stepUpdateDLQ:   r.dlq.update,
	})
	deferred := &deferredDocs{}
	return &scheduler{
		cfg: cfg, monitor: r.monitor, control: r.control, committer: r.committer, intake: r.intake, unmatched: r.unmatched,
		steps: steps, deferred: deferred, results: make(chan *task, 64), docs: map[DocKey]*docQueue{},
		failures: &failureHandler{job: cfg.env.Job, monitor: r.monitor, control: r.control, dlq: r.dlq, steps: steps, deferred: deferred},
	}
}

// produce calls a function that submits pages, and reports whether the function finished.
// If it fails, the run drains what was submitted and ends with that failure.
func (r *run) produce(ctx context.Context, producer func(context.Context) error) bool {
	err := producer(ctx)
	if err != nil && ctx.Err() == nil {
		r.control.fail(err)
	}
	return err == nil
}

// checkMayWrite returns an error if another process may have taken over the job. It protects
// a process that has just woken from a freeze, and whose timers have yet to fire.
func (r *run) checkMayWrite() error {
	if r.lease != nil && r.lease.timeLeft() <= 0 {
		return fmt.Errorf("the lease has run out: %w", ErrFenced)
	}
	if r.cfg.shareChecker != nil {
		return Transient(r.cfg.shareChecker.CheckShare())
	}
	return nil
}

// drainTimeoutError reports a drain that left changes undelivered. The cause is what held
// them up, or nil if none had failed.
func (r *run) drainTimeoutError(undelivered int, cause error) error {
	waited := r.cfg.drainTimeout
	if flow.IsClosed(r.control.drainSkipped) {
		waited = 0
	}
	err := fmt.Errorf("%w after %v, with %d changes left for the next run", ErrDrainTimeout, waited, undelivered)
	if cause != nil {
		err = Transient(fmt.Errorf("%w; the oldest failure: %w", err, cause))
	}
	return r.cfg.jobError(err)
}

// A runControl has the ways to end a run. It is safe for concurrent use.
type runControl struct {
	stop         context.CancelFunc // ends reading, after which the run drains
	halted       chan struct{}      // closed when no further work may begin
	drainSkipped chan struct{}      // closed by skipDrain
	ended        chan struct{}      // closed when the run is over
	mustRestart  atomic.Bool
	failure      error // may be read once the run's goroutines have ended

	failOnce, haltOnce, skipDrainOnce sync.Once
}

func newRunControl(stop context.CancelFunc) *runControl {
	return &runControl{stop: stop, halted: make(chan struct{}), drainSkipped: make(chan struct{}), ended: make(chan struct{})}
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
