package couchflow

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A Pipeline carries the changes of one source to one sink. Its methods are
// safe for concurrent use, but it runs only once at a time.
type Pipeline struct {
	cfg     *config
	monitor *monitor

	mu      sync.Mutex
	current *run // nil between runs

	lastEpoch int64 // owned by the current run
}

// New returns a pipeline for the job with the given id, which keys its
// checkpoint and dead letters and labels its logs and metrics. It does no I/O,
// and reports all the mistakes in its options together.
func New(job string, opts ...Option) (*Pipeline, error) {
	cfg, err := newConfig(job, opts)
	if err != nil {
		return nil, err
	}
	return &Pipeline{cfg: cfg, monitor: newMonitor(cfg)}, nil
}

// Run follows the feed until ctx ends. It then stops reading, delivers what it
// has read, saves the checkpoint and returns nil, or [ErrDrainTimeout] if that
// took too long. If the pipeline halts first, Run returns an [*Error].
//
// Nothing that the pipeline started is still running when Run returns. It
// closes no driver, and may be called again to resume.
func (p *Pipeline) Run(ctx context.Context) error { return p.execute(ctx, false) }

// CatchUp is like [Pipeline.Run], but returns once the source has sent all that it
// had at the start, and all of that is done. If ctx ends before that, it drains and
// returns the context's error. It returns [ErrAllRejected] if the feed ended with a
// long series of rejected documents.
func (p *Pipeline) CatchUp(ctx context.Context) error { return p.execute(ctx, true) }

func (p *Pipeline) execute(ctx context.Context, untilCaughtUp bool) error {
	ctx = ContextWithEnv(ctx, p.cfg.env)
	r, running := p.follow(ctx, nil, untilCaughtUp)
	if r == nil {
		return p.wrap(ErrRunning)
	}
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.current = nil
	}()
	finish := p.monitor.begin(ctx)
	for {
		complete, err := r.execute(running)
		r.stop()
		isFenced := r.tenure != nil && errors.Is(err, ErrFenced)
		isStoreRestarted := errors.Is(err, errStoreRestarted)
		isDone := complete && err == nil
		goesOn := isFenced || isStoreRestarted || r.hasYielded.Load()
		if isDone || ctx.Err() != nil || !goesOn {
			r.closeFeed(context.WithoutCancel(ctx))
			if err == nil || ClassOf(err) != ClassTransient { // A caller that retries goes on with the same grace.
				p.cfg.contact.renewGrace()
			}
			if finish(err); err == nil && untilCaughtUp && !complete {
				return p.wrap(fmt.Errorf("stopped before catching up: %w", ctx.Err()))
			}
			return err
		}
		if isStoreRestarted {
			p.cfg.env.Logger.WarnContext(ctx, "resuming from the stored checkpoint", "cause", err)
		} else {
			p.monitor.handedOver(ctx, err, isFenced)
		}
		if isFenced {
			sleep(ctx, p.cfg.leaseDuration/10, nil)
		}
		r, running = p.follow(ctx, r, untilCaughtUp)
	}
}

// follow begins the run after last, which is nil for the first. It returns none if
// another is under way.
func (p *Pipeline) follow(ctx context.Context, last *run, untilCaughtUp bool) (*run, context.Context) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current != last {
		return nil, nil
	}
	ctx, stop := context.WithCancel(ctx)
	if p.current = newRun(p, untilCaughtUp, stop); last != nil {
		p.current.feed = last.feed
	}
	return p.current, ctx
}

func (p *Pipeline) currentRun() *run {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.current
}

// handOver serves [OpenRequest.HandOver].
func (p *Pipeline) handOver(grace time.Duration) {
	if r := p.currentRun(); r != nil {
		r.yield()
		sleep(context.Background(), grace, r.ended)
		r.skipDrain()
		<-r.ended
	}
}

// nextEpoch goes by the clock, which keeps it rising when the stored one is lost.
func (p *Pipeline) nextEpoch() int64 { return max(time.Now().UnixMicro(), p.lastEpoch+1) }

// SkipDrain makes the present run, if there is one, give up what it has not delivered as
// soon as its context has ended, in place of draining. The next run repeats that.
func (p *Pipeline) SkipDrain() {
	if r := p.currentRun(); r != nil {
		r.skipDrain()
	}
}

// Check tests every part that is a [Checker], once, and returns all their
// failures, or else that the checkpoint is another source's or destination's. It
// writes nothing, and may be called while the pipeline runs.
func (p *Pipeline) Check(ctx context.Context) error {
	env := p.cfg.env
	env.DryRun = true
	ctx = ContextWithEnv(ctx, env)

	var errs []error
	for _, part := range p.cfg.parts() {
		if part.checker == nil {
			continue
		}
		if err := p.cfg.policies[part.stage].attempt(ctx, part.checker.Check); err != nil {
			errs = append(errs, &Error{Job: env.Job, Stage: part.stage, Attempts: 1, Err: err})
		}
	}
	if len(errs) == 0 {
		if stage, err := p.checkResumable(ctx); err != nil {
			return &Error{Job: env.Job, Stage: stage, Attempts: 1, Err: err}
		}
	}
	return errors.Join(errs...)
}

func (p *Pipeline) checkResumable(ctx context.Context) (Stage, error) {
	_, isIdentified := optional.As[Identifier](p.cfg.source)
	checksSource := isIdentified && !p.cfg.startOver
	destination := destinationOf(p.cfg.sink)
	if !checksSource && destination.Instance == "" {
		return "", nil
	}
	var saved Checkpoint
	err := p.cfg.policies[StageCheckpoint].attempt(ctx, func(ctx context.Context) (err error) {
		if saved, err = p.cfg.checkpoints.Load(ctx, p.cfg.env.Job); errors.Is(err, ErrNoCheckpoint) {
			saved, err = Checkpoint{}, nil
		}
		return err
	})
	if err != nil || saved.Position == "" {
		return StageCheckpoint, err
	}
	if err := saved.checkDestination(destination); err != nil || !checksSource {
		return StageSink, err
	}
	return StageSource, p.cfg.policies[StageSource].attempt(ctx, func(ctx context.Context) error {
		return p.cfg.checkSource(ctx, saved)
	})
}

// Replay delivers the dead letters with the given keys again, or all of the
// job's if there are no keys, and waits for the outcome. Keys without an entry
// are ignored. It returns [ErrNotRunning] unless the pipeline is running, and
// has its lease if it needs one; [Pipeline.Status] shows when it has left [StateIdle].
//
// If ctx ends, Replay returns, but what it has queued is still delivered.
func (p *Pipeline) Replay(ctx context.Context, keys ...DocKey) (ReplayResult, error) {
	if !p.cfg.usesDLQ() {
		return ReplayResult{}, p.wrap(errors.New("replay needs a DLQ, and no dry run"))
	}
	r := p.currentRun()
	if r == nil || p.monitor.phase() == StateStandby {
		return ReplayResult{}, p.wrap(ErrNotRunning)
	}
	return r.replayAndWait(ContextWithEnv(ctx, p.cfg.env), keys)
}

// Status returns a snapshot of the pipeline.
func (p *Pipeline) Status() Status { return p.monitor.snapshot() }

func (p *Pipeline) wrap(err error) error {
	return fmt.Errorf("couchflow: job %q: %w", p.cfg.env.Job, err)
}
