package couchflow

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A Pipeline carries the changes of one source to one sink. Its methods are
// safe for concurrent use, but it runs only once at a time.
type Pipeline struct {
	cfg     *config
	monitor *monitor
	epochs  epochClock
	slot    runSlot

	verifying, backfilling *turn
}

// New returns a pipeline for the job with the given id, which keys its checkpoint and
// dead letters and labels its logs and metrics. It does no I/O. It reports all invalid
// options together, each as a [*FieldError].
func New(job string, opts ...Option) (*Pipeline, error) {
	cfg, err := newConfig(job, opts)
	if err != nil {
		return nil, err
	}
	p := &Pipeline{cfg: cfg, monitor: newMonitor(cfg), verifying: newTurn(), backfilling: newTurn()}
	if cfg.maintainer == nil {
		cfg.maintainer = p
	}
	return p, nil
}

// Run follows the feed until ctx ends. It then stops reading, delivers what it
// has read, saves the checkpoint and returns nil, or [ErrDrainTimeout] if that
// took too long. If the pipeline halts first, Run returns an [*Error].
//
// Nothing that the pipeline started is still running when Run returns. Run
// closes no driver, and may be called again to resume.
func (p *Pipeline) Run(ctx context.Context) error { return p.execute(ctx, modeFollow) }

// CatchUp is like [Pipeline.Run], but returns once the source has sent all that it
// had at the start, and all of that is done. If ctx ends before that, it drains and
// returns the context's error. It returns [ErrAllRejected] if the feed ended with a
// long series of rejected documents. If origins of a [MultiSource] are failing, it delivers
// the others, and then returns an [*Error] that names them.
//
// CatchUp also finishes a backfill or a verification that is due, and follows the feed meanwhile.
func (p *Pipeline) CatchUp(ctx context.Context) error { return p.execute(ctx, modeCatchUp) }

// execute performs one run, and further runs after a lost lease, a hand-over, a reset, or a
// restart of the checkpoint store.
func (p *Pipeline) execute(ctx context.Context, mode runMode) error {
	ctx = ContextWithEnv(ctx, p.cfg.env)
	if !p.slot.reserve() {
		return p.cfg.jobError(ErrRunning)
	}
	defer p.slot.vacate(mode)
	r, runCtx := newRun(ctx, p, mode)
	p.slot.put(r)
	noteEnd := p.monitor.noteStart(ctx)
	for {
		isComplete, err := r.execute(runCtx)
		r.stop()
		isFenced := r.lease != nil && r.lease.held.Epoch != 0 && errors.Is(err, ErrFenced)
		isStoreRestarted := errors.Is(err, errStoreRestarted)
		needsAnotherRun := isFenced || isStoreRestarted || r.mustRestart.Load()
		if isComplete && err == nil || ctx.Err() != nil || !needsAnotherRun {
			r.reader.closeFeed(context.WithoutCancel(ctx))
			if err == nil || ClassOf(err) != ClassTransient { // A caller that retries goes on with the same grace period.
				p.cfg.contact.renewGrace()
			}
			noteEnd(err)
			r.result = err
			if err == nil && mode == modeCatchUp && !isComplete {
				return p.cfg.jobError(fmt.Errorf("stopped before catching up: %w", ctx.Err()))
			}
			return err
		}
		switch {
		case isStoreRestarted:
			p.cfg.env.Logger.WarnContext(ctx, "resuming from the stored checkpoint", "cause", err)
		case r.lastWork.Load() != nil && err == nil: // A reset has ended the run, and says so itself.
		default:
			p.monitor.noteHandOver(ctx, err, isFenced)
		}
		if isFenced {
			flow.Sleep(ctx, p.cfg.leaseDuration/10, nil)
		}
		feed := r.reader.feed
		r, runCtx = newRun(ctx, p, mode)
		r.reader.feed = feed
		p.slot.put(r)
	}
}

// handOver serves [OpenRequest.HandOver].
func (p *Pipeline) handOver(grace time.Duration) {
	if r := p.slot.currentRun(); r != nil {
		r.restart()
		flow.Sleep(context.Background(), grace, r.ended)
		r.skipDrain()
		<-r.ended
	}
}

// SkipDrain makes the present run, if there is one, give up its undelivered changes as soon
// as its context has ended, instead of draining. The next run delivers those changes.
func (p *Pipeline) SkipDrain() {
	if r := p.slot.currentRun(); r != nil {
		r.skipDrain()
	}
}

// Check tests every component that is a [Checker], once, and returns all their failures.
// If there are none, it checks that the checkpoint belongs to this source and destination.
// It writes nothing, and may be called while the pipeline runs.
func (p *Pipeline) Check(ctx context.Context) error {
	env := p.cfg.env
	env.DryRun = true
	env.Lease.Duration = p.cfg.leaseDuration
	ctx = ContextWithEnv(ctx, env)
	if err := p.cfg.checkManyOrigins(ctx); err != nil {
		return err
	}

	// They run side by side, so that a server that does not answer leaves time for the others. The
	// stores and the sink take turns, since they may share a SQLite handle. If one of them had to wait
	// for it, package sql would connect without the caller's context, and create the file.
	components := p.cfg.components()
	failures := make([]error, len(components))
	var checks sync.WaitGroup
	for i, c := range components {
		check := func() { failures[i] = p.attempt(ctx, c.stage, c.checker.Check) }
		if c.stage == StageCheckpoint || c.stage == StageDLQ {
			check()
		} else {
			checks.Go(check)
		}
	}
	checks.Wait()
	if err := errors.Join(failures...); err != nil {
		return err
	}
	return p.checkResumable(ctx)
}

// checkResumable returns an error if the checkpoint was made for another source or destination.
func (p *Pipeline) checkResumable(ctx context.Context) error {
	_, isIdentified := optional.As[Identifier](p.cfg.source)
	checksSource := isIdentified && !p.cfg.startOver
	destination := as[DestinationIdentifier](p.cfg.sink).Destination()
	if !checksSource && destination.Instance == "" && p.cfg.multi == nil {
		return nil
	}
	var saved Checkpoint
	err := p.attempt(ctx, StageCheckpoint, func(ctx context.Context) (err error) {
		saved, err = p.cfg.loadCheckpoint(ctx)
		return err
	})
	if err != nil || saved.Position == "" {
		return err
	}
	if err := p.cfg.checkKindOfCheckpoint(saved); err != nil {
		return p.cfg.stageError(StageSource, err)
	}
	if err := saved.checkDestination(destination); err != nil || !checksSource {
		return p.cfg.stageError(StageSink, err)
	}
	return p.attempt(ctx, StageSource, func(ctx context.Context) error { return saved.checkSource(ctx, p.cfg) })
}

// attempt calls a driver once, outside any run, and returns its failure as an [*Error].
func (p *Pipeline) attempt(ctx context.Context, stage Stage, call func(context.Context) error) error {
	return p.cfg.stageError(stage, p.cfg.policies[stage].attempt(ctx, call))
}

// Replay delivers the dead letters with the given keys again, or all of the
// job's if there are no keys, and waits for the outcome. Keys without an entry
// are ignored.
//
// Like [Pipeline.Backfill], it works whether or not the pipeline is running. It returns
// [ErrNotRunning] on a standby, if the run ends meanwhile, and for a [SharedSource] that is not running.
// Without a run it also refuses a source that was reset, with [ErrSourceReset].
//
// The dead letters of an origin of a [MultiSource] that is failing, deleted or reset stay as they
// are, and count as failed.
//
// If ctx ends, Replay returns, but what it has queued is still delivered.
func (p *Pipeline) Replay(ctx context.Context, keys ...DocKey) (ReplayResult, error) {
	for _, key := range keys {
		if key.Origin == "" && p.cfg.multi != nil {
			return ReplayResult{}, p.cfg.jobError(Fatal(errNoOrigin(key)))
		}
	}
	return p.replay(ctx, "", keys)
}

func (p *Pipeline) replay(ctx context.Context, origin string, keys []DocKey) (ReplayResult, error) {
	if !p.cfg.usesDLQ() {
		return ReplayResult{}, p.cfg.jobError(errors.New("replay needs a DLQ, and no dry run"))
	}
	r := p.slot.currentRun()
	hasFeed := r != nil && r.mode.readsFeed()
	switch {
	case hasFeed && p.monitor.phase() != StateStandby:
		return r.replayer.replayAndWait(ContextWithEnv(ctx, p.cfg.env), origin, keys)
	case hasFeed || p.cfg.shared != nil:
		return ReplayResult{}, p.cfg.jobError(ErrNotRunning)
	}
	var total ReplayResult
	err := p.perform(ctx, "replay", modeWrite, func(ctx context.Context, r *run) error {
		if err := r.checkSource(ctx); err != nil { // A restored source would replace a dead letter with an older revision.
			return err
		}
		result, err := r.replayer.replayAndWait(ctx, origin, keys)
		total = ReplayResult{Resolved: total.Resolved + result.Resolved, Failed: result.Failed}
		return err
	})
	return total, err
}

// Status returns a snapshot of the pipeline.
func (p *Pipeline) Status() Status { return p.monitor.snapshot() }

// A ReplayResult is the outcome of [Pipeline.Replay].
type ReplayResult struct {
	// Resolved is the number of entries that left the DLQ.
	Resolved int
	// Failed is the number of entries that failed again, and are still there.
	Failed int
}
