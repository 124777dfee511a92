package couchflow

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/couchflow/couchflow/internal/unwrap"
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

// CatchUp is like [Pipeline.Run], but returns once the source has nothing more
// to send and all that it sent is done. If ctx ends before that, it drains and
// returns the context's error.
func (p *Pipeline) CatchUp(ctx context.Context) error { return p.execute(ctx, true) }

func (p *Pipeline) execute(ctx context.Context, untilCaughtUp bool) error {
	p.mu.Lock()
	if p.current != nil {
		p.mu.Unlock()
		return p.wrap(ErrRunning)
	}
	r := newRun(p, untilCaughtUp)
	p.current = r
	p.mu.Unlock()

	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.current = nil
	}()
	return r.execute(ctx)
}

// SkipDrain takes the drain timeout from the present run, if there is one: once its
// context has ended, it gives up what it has not delivered. The next run repeats that.
func (p *Pipeline) SkipDrain() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current != nil && !isClosed(p.current.noDrain) {
		close(p.current.noDrain)
	}
}

// Check tests every part that is a [Checker], once, and returns all their
// failures, or else that the checkpoint is another source's. It writes nothing,
// and may be called while the pipeline runs.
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
	identifier, ok := unwrap.As[Identifier](p.cfg.source)
	if !ok || p.cfg.startOver {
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
	return StageSource, p.cfg.policies[StageSource].attempt(ctx, func(ctx context.Context) error {
		identity, err := identifier.Identify(ctx)
		if err != nil {
			return err
		}
		return saved.fits(identity)
	})
}

// Replay delivers the dead letters with the given keys again, or all of the
// job's if there are no keys, and waits for the outcome. Keys without an entry
// are ignored. It returns [ErrNotRunning] unless the pipeline is running.
//
// If ctx ends, Replay returns, but what it has queued is still delivered.
func (p *Pipeline) Replay(ctx context.Context, keys ...DocKey) (ReplayResult, error) {
	if !p.cfg.usesDLQ() {
		return ReplayResult{}, p.wrap(errors.New("replay needs a DLQ, and no dry run"))
	}
	p.mu.Lock()
	r := p.current
	p.mu.Unlock()
	if r == nil {
		return ReplayResult{}, p.wrap(ErrNotRunning)
	}
	return r.replayAndWait(ContextWithEnv(ctx, p.cfg.env), keys)
}

// Status returns a snapshot of the pipeline.
func (p *Pipeline) Status() Status { return p.monitor.snapshot() }

func (p *Pipeline) wrap(err error) error {
	return fmt.Errorf("couchflow: job %q: %w", p.cfg.env.Job, err)
}
