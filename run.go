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

// lastSaveTimeout is what the last checkpoint gets beyond the drain timeout.
const lastSaveTimeout = 5 * time.Second

// A run is one call of Run or CatchUp, or the part of it under one lease or with one
// share of a source. Its reader and its replays submit pages, its scheduler takes their
// changes through the stages, and its committer saves the positions that it releases.
type run struct {
	*config
	pipeline      *Pipeline
	monitor       *monitor
	untilCaughtUp bool

	epoch       int64
	batches     atomic.Int64
	holds       map[Stage]*hold
	budget      *budget
	committer   *committer
	tenure      *tenure // nil without a lease
	isFirstLoad bool    // the sink held no document when the run began
	// sharesDestination is nil unless the caller knows of other jobs.
	sharesDestination flow.SharingCheck
	feed              Feed // the reader's; that of a shared source is passed on to the next run

	pages         chan *page
	replayPages   chan *page
	barriers      chan chan struct{} // each is closed once all submitted pages are done
	documentWaits chan *documentWait
	dlqChanged    signal
	sourceKnown   chan struct{} // closed once the source has answered from the checkpoint
	halted        chan struct{} // closed when no further work may begin
	noDrain       chan struct{} // closed by SkipDrain
	ended         chan struct{}

	stop        context.CancelFunc
	hasYielded  atomic.Bool
	noDrainOnce sync.Once
	stopReading context.CancelFunc
	haltOnce    sync.Once
	failOnce    sync.Once
	failure     error
}

func newRun(p *Pipeline, untilCaughtUp bool, stop context.CancelFunc) *run {
	return &run{
		config:        p.cfg,
		pipeline:      p,
		monitor:       p.monitor,
		untilCaughtUp: untilCaughtUp,
		stop:          stop,
		budget:        newBudget(p.cfg.memoryBudget),
		holds:         newHolds(),
		pages:         make(chan *page),
		replayPages:   make(chan *page),
		barriers:      make(chan chan struct{}),
		documentWaits: make(chan *documentWait),
		dlqChanged:    newSignal(),
		sourceKnown:   make(chan struct{}),
		halted:        make(chan struct{}),
		noDrain:       make(chan struct{}),
		ended:         make(chan struct{}),
	}
}

// execute reports whether the feed was read to its end. ctx must end when stop is called.
func (r *run) execute(ctx context.Context) (complete bool, err error) {
	defer close(r.ended)
	defer r.monitor.update(func(s *Status) { s.Epoch = 0 })
	var deadLetters int
	if r.monitor.setPhase(StateStarting); r.leaser != nil && !r.env.DryRun {
		if err = r.standBy(ctx); err == nil {
			env := r.env
			env.Lease = r.tenure.Lease
			ctx = ContextWithEnv(ctx, env)
			defer r.keepLease(ctx)()
		}
	}
	if err == nil {
		deadLetters, err = r.setUp(ctx)
	}
	if err == nil {
		env := EnvFrom(ctx)
		env.Resumed = r.committer.current().Position != ""
		return r.flow(ContextWithEnv(ctx, env), deadLetters)
	} else if ctx.Err() != nil {
		return false, nil
	}
	return false, err
}

// yield ends the run, to be followed by another.
func (r *run) yield() {
	r.hasYielded.Store(true)
	r.stop()
}

func (r *run) skipDrain() { r.noDrainOnce.Do(func() { close(r.noDrain) }) }

// setUp starts the drivers, loads the checkpoint and counts the dead letters.
func (r *run) setUp(ctx context.Context) (deadLetters int, err error) {
	for _, part := range r.parts() {
		if part.starter == nil || part.stage == StageDLQ && !r.usesDLQ() {
			continue
		}
		start := func(ctx context.Context) error { return r.start(ctx, part) }
		if err := r.retry(ctx, r.policies[part.stage], start); err != nil {
			return 0, err
		}
	}
	r.sharesDestination = flow.SharingCheckFrom(ctx)
	if r.committer, err = loadCheckpoint(ctx, r); err != nil {
		return 0, err
	}
	r.monitor.setSinkWarnings(ctx, slices.Concat(warningsOf(r.sink), r.committer.loaded.layoutWarnings(destinationOf(r.sink))))
	if r.isFirstLoad, err = r.checkFirstLoad(ctx, r.committer.loaded); err != nil || !r.usesDLQ() {
		return 0, err
	}
	err = r.retry(ctx, r.policies[StageDLQ], func(ctx context.Context) (err error) {
		deadLetters, err = r.countDeadLetters(ctx)
		return err
	})
	r.isFirstLoad = r.isFirstLoad && deadLetters == 0 // Replays deliver documents ahead of the feed.
	return deadLetters, err
}

// start starts one part. A part that asks the source, as the attachment handler does,
// may meet an outage of it before the checkpoint is loaded. The checkpoint is then
// read early, since it tells whether this is the job's first run.
func (r *run) start(ctx context.Context, part part) error {
	err := part.starter.Start(ctx, EnvFrom(ctx))
	storeHasStarted := part.stage != StageSource && part.stage != StageCheckpoint
	if !storeHasStarted || !dependsOnContact(err) {
		return err
	}
	saved, loadErr := r.checkpoints.Load(ctx, r.env.Job)
	if loadErr == nil {
		r.contact.noteCheckpoint(saved)
	}
	return err
}

// flow moves changes until the run stops, and reports whether the feed was read
// to its end. Stopping takes three steps, each with a longer-lived context:
// reading ends at once, delivery after the drain, and saving a little later.
func (r *run) flow(ctx context.Context, deadLetters int) (complete bool, err error) {
	reading, stopReading := context.WithCancel(ctx)
	defer stopReading()
	r.stopReading = stopReading
	delivering, stopDelivering := outlive(reading, r.drainTimeout, r.noDrain)
	defer stopDelivering()
	saving, stopSaving := outlive(delivering, lastSaveTimeout, nil)
	defer stopSaving()

	replayed := true
	var producers, helpers sync.WaitGroup
	producers.Go(func() { complete = r.produce(reading, newReader(r).read) })
	// Another process may make letters for this share until it has handed that over.
	mayHaveLetters := deadLetters > 0 || r.shared != nil && r.usesDLQ()
	if mayHaveLetters && !r.dlqOptions.NoReplayAtStart {
		producers.Go(func() { replayed = r.produce(reading, r.replayAtStart) })
	}
	intakeDone, scheduled := make(chan struct{}), make(chan struct{})
	helpers.Go(func() { producers.Wait(); close(intakeDone) })
	var saveErr error
	helpers.Go(func() {
		if saveErr = r.committer.keepSaving(saving, scheduled); saveErr != nil {
			r.halt(saveErr)
		}
	})
	if r.usesDLQ() {
		helpers.Go(func() { r.keepCounting(delivering, scheduled) })
	}

	s := newScheduler(r)
	s.schedule(delivering, reading.Done(), intakeDone)
	close(scheduled)
	helpers.Wait()
	if r.shared == nil {
		r.closeFeed(saving)
	}

	complete = complete && replayed && !s.replayWasCanceled
	switch {
	case r.failure != nil:
		err = r.failure
	case s.pending > 0:
		err = r.drainTimeoutError(s.pending, s.firstCause())
	case complete:
		err = s.longestRejectionStreak().err()
	}
	if saveErr != nil && !errors.Is(err, saveErr) {
		err = errors.Join(err, saveErr)
	}
	return complete, err
}

// drainTimeoutError reports a drain that left changes undelivered. cause is what held
// them up, or nil if none had failed.
func (r *run) drainTimeoutError(undelivered int, cause error) error {
	waited := r.drainTimeout
	if isClosed(r.noDrain) {
		waited = 0
	}
	err := fmt.Errorf("%w after %v, with %d changes left for the next run", ErrDrainTimeout, waited, undelivered)
	if cause != nil {
		err = Transient(fmt.Errorf("%w; the oldest failure: %w", err, cause))
	}
	return r.pipeline.wrap(err)
}

// produce runs something that submits pages, and reports whether it finished.
// If it fails, the run drains what was submitted and ends with that failure.
func (r *run) produce(ctx context.Context, producer func(context.Context) error) bool {
	err := producer(ctx)
	if err != nil && ctx.Err() == nil {
		r.fail(err)
	}
	return err == nil
}

// fail stops reading, and makes err the result of the run unless it has one.
func (r *run) fail(err error) {
	r.failOnce.Do(func() { r.failure = err })
	r.stopReading()
}

// halt is like fail, but lets only the calls that are under way finish.
func (r *run) halt(err error) {
	r.haltOnce.Do(func() { close(r.halted) })
	r.fail(err)
}

// submit hands a page to the scheduler, and charges it to the budget.
func (r *run) submit(ctx context.Context, to chan<- *page, p *page) error {
	r.budget.charge(p.size)
	if err := send(ctx, to, p); err != nil {
		r.budget.release(p.size)
		return err
	}
	return nil
}

// quiesce returns once every submitted page is done and the checkpoint saved.
func (r *run) quiesce(ctx context.Context) error {
	barrier := make(chan struct{})
	if err := send(ctx, r.barriers, barrier); err != nil {
		return err
	}
	if err := await(ctx, barrier); err != nil {
		return err
	}
	return r.committer.save(ctx)
}
