package couchflow

import (
	"cmp"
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

// A runMode says what a run is for.
type runMode uint8

const (
	modeFollow  runMode = iota // Run
	modeCatchUp                // CatchUp
	modeWrite                  // a backfill, a repair or a replay while the pipeline is not running
	modeInspect                // a verification that only reports; it is a dry run
	modeReset                  // a reset while the pipeline is not running; it has only its lastWork
)

func (m runMode) readsFeed() bool { return m == modeFollow || m == modeCatchUp }

// A run is one call of Run or CatchUp, or the part of that call under one lease or with one
// share of a source. A verification or a backfill gets a run of its own, without a feed, while
// there is no other. A run builds the pieces of the engine, and starts and stops them in order.
type run struct {
	*runControl
	lease     *leaseKeeper // nil if the run needs no lease
	parts     *partKeeper  // nil unless the run has a lease, and uses many origins
	committer *committer
	notebook  *notebook
	intake    *intake
	processor *processor
	dlq       *dlqUpdater
	replayer  *replayer
	reader    *reader
	upkeep    *upkeep
	guests    *guestList
	origins   *originBook // nil unless the source has many origins
	origin    *origin     // set only in a view of one origin; see [run.withOrigin]

	operation operation // what a run without a feed does
	env       Env       // of the run's calls to drivers; set before the source has answered
	// lastWork, if it is set in time, is called after the last checkpoint, while the run still has its lease.
	lastWork atomic.Pointer[func(*run)]
	result   error // what Run or CatchUp returned, if this was its last run
	// originsFailure names the failing origins that CatchUp has not waited for.
	originsFailure error
}

// newRun returns a run, and the context that its execute method must be given.
func newRun(ctx context.Context, p *Pipeline, mode runMode) (*run, context.Context) {
	cfg := p.cfg
	if mode == modeInspect {
		cfg = new(*cfg)
		cfg.env.DryRun = true
	}
	ctx, stop := context.WithCancel(ContextWithEnv(ctx, cfg.env))
	control := newRunControl(mode, cfg, p.monitor, stop)
	r := &run{runControl: control, intake: newIntake(cfg.env.MemoryBudget), guests: newGuestList(ctx)}
	if cfg.leaser != nil && !cfg.env.DryRun {
		r.lease = &leaseKeeper{runControl: control, epochs: &p.epochs, end: &control.leaseEnd, answered: make(chan struct{})}
		if cfg.multi != nil && mode != modeReset {
			r.parts = &partKeeper{runControl: control, own: r.lease}
		}
	}
	r.committer = &committer{runControl: control, epochs: &p.epochs, moved: flow.NewSignal(), saveLock: make(chan struct{}, 1)}
	r.committer.progress = newProgressWriter(control, r.intake.sourceAnswered)
	r.notebook = &notebook{cfg: cfg, monitor: p.monitor, committer: r.committer}
	r.processor = &processor{cfg: cfg, chain: newTransformerChain(cfg), sharesDestination: flow.SharingCheckFrom(ctx)}
	r.dlq = &dlqUpdater{runControl: control, committer: r.committer, changed: flow.NewSignal()}
	r.replayer = &replayer{runControl: control, committer: r.committer, notebook: r.notebook, intake: r.intake, dlq: r.dlq}
	r.reader = &reader{runControl: control, committer: r.committer, notebook: r.notebook, intake: r.intake, handOver: p.handOver}
	r.upkeep = &upkeep{runControl: control, pipeline: p, notebook: r.notebook, writeFailed: flow.NewSignal()}
	if cfg.multi != nil {
		r.intake.budget.divideAmongOrigins()
		r.origins = newOriginBook(r)
		r.committer.origins = r.origins
		r.reader.origins = r.origins
		r.replayer.run = r
		r.upkeep.run = r
	}
	return r, ctx
}

// execute performs the run, and reports whether it has caught up, or finished its operation.
func (r *run) execute(ctx context.Context) (isComplete bool, err error) {
	defer close(r.ended)
	defer r.monitor.update(func(s *Status) { s.Epoch = 0 })
	r.setPhase(StateStarting)
	r.env = r.cfg.env
	if r.lease != nil {
		take := r.lease.take
		if r.parts != nil {
			take = r.parts.take
		}
		if err := r.lease.acquire(ctx, take); err != nil {
			return false, unlessStopped(ctx, err)
		}
		r.env.Lease = r.lease.held
		ctx = ContextWithEnv(ctx, r.env)
		release := r.lease.keepRenewing(ctx)
		defer release()
	}
	defer r.doLastWork()
	if r.parts != nil {
		stop := r.parts.start(ctx)
		defer stop()
	}
	defer r.monitor.showOrigins(nil)
	if r.mode == modeReset {
		return true, nil
	}
	if err := r.setUp(ctx); err != nil {
		return false, unlessStopped(ctx, err)
	}
	r.env.Resumed = r.committer.current().Position != ""
	return r.moveChanges(ContextWithEnv(ctx, r.env))
}

func (r *run) doLastWork() {
	if work := r.lastWork.Load(); work != nil {
		(*work)(r)
	}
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
	if err := cfg.checkManyOrigins(ctx); err != nil {
		return err
	}
	for _, c := range cfg.components() {
		if c.stage == StageDLQ && !cfg.usesDLQ() {
			continue
		}
		start := func(ctx context.Context) error { return r.startComponent(ctx, c) }
		if err := r.retry(ctx, cfg.policies[c.stage], start); err != nil {
			return err
		}
	}
	if err := r.changeOverIfDue(ctx); err != nil {
		return err
	}
	saved, err := r.committer.load(ctx, EnvFrom(ctx).Lease.Epoch)
	if err != nil {
		return err
	}
	if err := r.checkLayout(ctx, saved); err != nil {
		return cfg.stageError(StageCheckpoint, err)
	}
	if err := r.notebook.open(saved); err != nil {
		return cfg.stageError(StageCheckpoint, err)
	}
	if r.lease != nil {
		if err := r.committer.claim(ctx); err != nil {
			return err
		}
	}
	if r.origins != nil {
		if err := r.origins.load(ctx, saved); err != nil {
			return err
		}
		r.monitor.showOrigins(r.origins)
	}
	if err := r.retry(ctx, cfg.policies[StageSink], r.upkeep.checkSinkServer); err != nil {
		return err
	}
	if saved.Position != "" {
		if err := r.retry(ctx, cfg.policies[StageSink], r.upkeep.checkSinkEmptied); err != nil {
			return err
		}
	}
	if saved.Position == "" && r.upkeep.beginsAfresh(ctx) {
		r.notebook.edit(func(n *notes) { n.SettledLineage = r.committer.current().Lineage })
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

// moveChanges works until the run stops, and reports whether its main work is complete.
// Stopping has three phases, each with a longer-lived context: reading ends at once,
// delivery after the drain, and saving a little later.
func (r *run) moveChanges(reading context.Context) (isComplete bool, err error) {
	cfg := r.cfg
	delivering, stopDelivering := flow.WithGrace(reading, cfg.drainTimeout, r.drainSkipped)
	defer stopDelivering()
	saving, stopSaving := flow.WithGrace(delivering, lastSaveTimeout, nil)
	defer stopSaving()

	var producers, background sync.WaitGroup
	producers.Go(func() { isComplete = r.produce(reading, r.mainWork) })
	// Another process may make dead letters for this share until it has handed the share over.
	mayHaveDeadLetters := r.dlq.hasEntries.Load() || cfg.shared != nil && cfg.usesDLQ()
	hasReplayed := true
	if mayHaveDeadLetters && r.mode.readsFeed() && !cfg.dlqOptions.NoReplayAtStart {
		producers.Go(func() { hasReplayed = r.produce(reading, r.replayer.replayAtStart) })
	}
	producersDone, schedulerDone := make(chan struct{}), make(chan struct{})
	background.Go(func() {
		producers.Wait()
		r.guests.dismiss()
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
	<-producersDone
	close(schedulerDone)
	background.Wait()
	if cfg.shared == nil {
		r.reader.closeFeed(saving)
	}

	isComplete = isComplete && hasReplayed && !s.hasCanceledRequests
	switch {
	case r.failure != nil:
		err = r.failure
	case s.pending > 0:
		err = r.drainTimeoutError(s.pending, s.oldestFailure())
	case isComplete && r.mode.readsFeed():
		err = cmp.Or(r.origins.failure(), r.originsFailure, s.steps.longestRejectionStreak().err())
	}
	if saveErr != nil && !errors.Is(err, saveErr) {
		err = errors.Join(err, saveErr)
	}
	return isComplete, err
}

// mainWork reads the feed and keeps up the copy, or else performs the run's operation.
func (r *run) mainWork(ctx context.Context) error {
	if !r.mode.readsFeed() {
		if err := r.reader.greet(ctx); err != nil {
			return err
		}
		return r.operation(ctx, r)
	}
	if r.origins != nil {
		return r.readOrigins(ctx)
	}
	if r.mode == modeCatchUp {
		err := r.reader.read(ctx, true)
		if err != nil || !r.upkeep.hasDueWork() {
			return err
		}
	}

	following, stopFollowing := context.WithCancel(ctx)
	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer stopFollowing()
	helpers.Go(func() { r.produce(following, r.reader.follow) })
	if err := flow.Await(ctx, r.intake.sourceAnswered); err != nil {
		return err
	}
	helpers.Go(func() { r.upkeep.watchSinkServer(following) })
	return r.upkeep.work(ctx)
}

func (r *run) newScheduler() *scheduler {
	steps := r.newSteps()
	s := &scheduler{
		runControl: r.runControl, committer: r.committer, notebook: r.notebook, intake: r.intake, processor: r.processor,
		failures: &failureHandler{runControl: r.runControl, dlq: r.dlq, steps: steps},
		steps:    steps, results: make(chan *task, 64), docs: map[DocKey]*docQueue{},
	}
	if r.origins != nil {
		s.origins = newOriginScheduler(s, r.origins.pool)
		s.failures.origins = s.origins
	}
	return s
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

// catchUp returns once the scheduler has every change that the source had at the time of
// the call, except those of failing origins. It returns at once if the run has no feed.
func (r *run) catchUp(ctx context.Context) error {
	switch {
	case !r.mode.readsFeed():
		return nil
	case r.origin != nil:
		return r.origin.book.pool.catchUp(ctx, r.origin.record)
	}
	if err := r.reader.barrier.await(ctx); err != nil || r.origins == nil {
		return err
	}
	_, err := r.origins.pool.awaitAll(ctx, goalRead)
	return err
}

// checkSource returns an error if the run's checkpoint was made for another source.
func (r *run) checkSource(ctx context.Context) error {
	return r.retry(ctx, r.cfg.policies[StageSource], func(ctx context.Context) error { return r.committer.current().checkSource(ctx, r.cfg) })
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
