package couchflow

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// progressInterval is how often an idle job saves its progress, which shows that the job is alive.
const progressInterval = 5 * time.Second

// progressKeeperOf returns nil unless the sink keeps progress.
func progressKeeperOf(sink Sink) ProgressKeeper {
	if keeper, ok := optional.As[ProgressKeeper](sink); ok && keeper.KeepsProgress() {
		return keeper
	}
	return nil
}

// A progressWriter copies the positions that the committer has saved to a [ProgressKeeper].
type progressWriter struct {
	*runControl
	// sourceAnswered is closed once the checkpoint is known to belong to the source.
	sourceAnswered <-chan struct{}
	// position is nil until the run has saved a checkpoint.
	position atomic.Pointer[string]
	moved    flow.Signal
	// isFailing is set from a failed write until the next success, so that a failure is logged once.
	isFailing bool
}

// newProgressWriter returns nil if the run is to write no progress.
func newProgressWriter(control *runControl, sourceAnswered <-chan struct{}) *progressWriter {
	if control.cfg.progress == nil || control.cfg.env.DryRun || !control.mode.readsFeed() {
		return nil
	}
	return &progressWriter{runControl: control, sourceAnswered: sourceAnswered, moved: flow.NewSignal()}
}

// noteSaved notes the position of a checkpoint that is durable.
func (w *progressWriter) noteSaved(position string) {
	if old := w.position.Swap(&position); old != nil && *old != position {
		w.moved.Raise()
	}
}

// keepWriting writes each new position, and repeats it while the job is healthy. It
// writes a last time when done is closed.
func (w *progressWriter) keepWriting(ctx context.Context, done <-chan struct{}) error {
	for {
		select {
		case <-done:
			return w.write(ctx)
		case <-w.moved:
		case <-time.After(progressInterval):
			if state := w.monitor.snapshot().State; state != StateFollowing && state != StateCatchingUp {
				continue
			}
		}
		if err := w.write(ctx); err != nil {
			return err
		}
	}
}

// write makes one attempt, since a record that lags loses nothing. It returns only the errors that need a person.
func (w *progressWriter) write(ctx context.Context) error {
	position := w.position.Load()
	if position == nil || !flow.IsClosed(w.sourceAnswered) {
		return nil
	}
	cfg, status := w.cfg, w.monitor.snapshot()
	progress := FeedProgress{Sequence: cfg.sequencer.Sequence(*position)}
	if status.BacklogKnown {
		progress.Pending = status.Backlog + int64(status.Pending)
		progress.PendingKnown = true
	}
	err := cfg.policies[StageSink].attempt(ctx, func(ctx context.Context) error { return cfg.progress.SaveProgress(ctx, progress) })
	wasFailing := w.isFailing
	w.isFailing = err != nil
	switch {
	case err == nil:
		return nil
	case ClassOf(err) != ClassTransient && ctx.Err() == nil:
		return cfg.stageError(StageSink, err)
	case !wasFailing:
		cfg.env.Logger.WarnContext(ctx, "could not record the progress in the sink; will retry", "error", err)
	}
	w.monitor.noteError(ctx, cfg.stageError(StageSink, err), 1)
	return nil
}
