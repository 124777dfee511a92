package jobs

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/jobs/internal/reconcile"
	"github.com/couchflow/couchflow/jobs/internal/store"
)

// A failureLog keeps each job's last error in the state, so that it can be shown after the
// process has ended. It deletes the error once the job works.
type failureLog struct {
	builder  *builder
	registry *registry
	// saved has what this process has last stored for each part of a job. It writes only its own news, so
	// that it does not undo those of a process to which the job has moved.
	saved map[string]store.Failure
}

// keepSaving saves the changes each second, and a last time when stop is called.
func (l *failureLog) keepSaving(ctx context.Context) (stop func()) {
	l.saved = map[string]store.Failure{}
	stopSaving := every(ctx, time.Second, func(ctx context.Context) { _ = l.save(ctx) }) // The next turn tries again.
	return func() {
		stopSaving()
		if err := l.save(ctx); err != nil {
			l.builder.env.Logger.WarnContext(ctx, "the jobs' last errors could not be stored", "error", err)
		}
	}
}

func (l *failureLog) save(ctx context.Context) error {
	news := map[string]store.Failure{}
	for _, job := range l.registry.current().targets {
		for _, part := range job.parts() {
			latest, isKnown := latestFailure(localSnapshot(part))
			old, wasSaved := l.saved[part.name()]
			if isKnown && !part.def.isDryRun && !part.isRemoved && (!wasSaved || old != latest) {
				news[part.name()] = latest
			}
		}
	}
	if len(news) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	stored, err := l.builder.state.Failures(ctx) // Most jobs have nothing to delete.
	if err != nil {
		return err
	}
	for id, latest := range news {
		if stored[id] != latest {
			if err := l.builder.state.SaveFailure(ctx, id, latest); err != nil {
				return err
			}
		}
		l.saved[id] = latest
	}
	return nil
}

// latestFailure returns what ails a job, which is zero if the job works. That is not known
// before the job has either failed or made progress.
func latestFailure(s snapshot) (latest store.Failure, isKnown bool) {
	p := s.Pipeline
	isFailing := p.State == couchflow.StateRetrying || p.LastErrorAt.After(p.LastProgress)
	switch {
	case errors.Is(s.Err, couchflow.ErrLeaseHeld): // The job runs in another process, which knows better.
		return store.Failure{}, false
	case s.Err != nil:
		return storedFailure(s.Err, s.Since), true
	case isFailing && p.LastError != nil:
		return storedFailure(p.LastError, p.LastErrorAt), true
	}
	return store.Failure{}, !p.LastProgress.IsZero()
}

func storedFailure(err error, at time.Time) store.Failure {
	return store.Failure{Error: mustEncode(failureOf(err)), At: at}
}

// lastFailure returns the latest stored error of a job's parts, which is zero if there is none.
func (b *builder) lastFailure(ctx context.Context, job target) (last store.Failure, err error) {
	stored, err := b.state.FailuresOf(ctx, job.def.id)
	for name, failure := range stored {
		if reconcile.IndexOf(name) < job.part.count && failure.At.After(last.At) {
			last = failure
		}
	}
	return last, err
}

// eraseFailure deletes those of a job's stored errors that are about one of the documents.
func (b *builder) eraseFailure(ctx context.Context, jobID string, keys []couchflow.DocKey) error {
	stored, err := b.state.FailuresOf(ctx, jobID)
	for name, failure := range stored {
		docID := gjson.Get(failure.Error, "doc_id").Str
		if slices.ContainsFunc(keys, func(key couchflow.DocKey) bool { return key.ID == docID }) {
			err = errors.Join(err, b.state.SaveFailure(ctx, name, store.Failure{}))
		}
	}
	return err
}
