package couchflow

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
)

// An originsBackfill is the work of a backfill within one run of a job with many origins. It
// backfills each origin by itself, and adds up the results.
type originsBackfill struct {
	*backfill
	run      *run
	scope    walkScope
	byOrigin map[string][]Change // nil for all documents
}

func (o *originsBackfill) coversWholeJob() bool { return o.byOrigin == nil && o.scope.isWholeJob() }

func (b *backfill) performOnOrigins(ctx context.Context, r *run, opts BackfillOptions) (err error) {
	o := &originsBackfill{backfill: b, run: r, scope: walkScope{opts.Origin, opts.Reason}}
	var origins []string
	if len(opts.Keys) > 0 {
		o.byOrigin = groupByOrigin(b.docs)
		origins = slices.Sorted(maps.Keys(o.byOrigin))
	} else if origins, err = r.originsIn(ctx, o.scope, choreBackfill); err != nil {
		return err
	}
	basis := shortHash(r.notebook.basis(), opts.Origin, fmt.Sprint(b.reason != "", o.scope.isForNotes(), len(b.docs)))
	if b.saved.Basis != basis || b.saved.Walk == nil {
		b.saved = backfillState{Basis: basis, ResetID: time.Now().UnixMicro(), Walk: &walkState{}}
		if o.coversWholeJob() {
			r.notebook.edit((*notes).clearDrift)
		}
	}
	b.logStart(ctx, r)
	w := newWalk(r, o, b.saved.Walk, opts.Concurrency)
	if err := w.visit(ctx, origins); err != nil {
		return err
	}
	if o.scope.origin != "" && w.firstErr != nil {
		return w.firstErr
	}
	b.saved.Result.Unfinished = b.saved.Walk.Failed.String()
	if o.coversWholeJob() {
		r.notebook.edit(b.settle) // The origins that failed have taken over what the notes call for.
	}
	return b.finish(ctx, r)
}

func groupByOrigin(docs []Change) map[string][]Change {
	groups := map[string][]Change{}
	for _, doc := range docs {
		groups[doc.Origin] = append(groups[doc.Origin], doc)
	}
	return groups
}

func (o *originsBackfill) perform(ctx context.Context, origin, resume string, onProgress func(Progress)) (func(), error) {
	b := &backfill{docs: o.byOrigin[origin], reason: o.reason, progress: &progressReporter{onProgress: onProgress}, keepsDrift: !o.coversWholeJob()}
	if err := readResume(resume, &b.saved); err != nil {
		return nil, err
	}
	addUp := func() { o.saved.Result.add(b.saved.Result) }
	if !o.run.cfg.selects(origin) {
		b.saved.Result.NotFound = int64(len(b.docs))
		return addUp, o.handOver(ctx, origin) // It may be selected again.
	}
	if err := o.run.checkOriginExists(ctx, origin); err != nil {
		return nil, err
	}
	return addUp, o.run.workOnOrigin(ctx, origin, func(ctx context.Context, view *run) error {
		err := view.greetOrigin(ctx, false)
		if err == nil {
			err = b.perform(ctx, view)
		}
		if !errors.Is(err, ErrOriginDeleted) {
			return err
		}
		b.saved.Result.NotFound += max(int64(len(b.docs))-b.saved.Result.total(), 0)
		view.notebook.edit(func(n *notes) { n.Backfill = nil })
		return nil
	})
}

func (o *originsBackfill) postpone(ctx context.Context, origin string) error {
	if !o.scope.isForNotes() {
		return o.handOver(ctx, origin)
	}
	o.run.origins.agenda.backOff(choreBackfill, origin)
	return nil
}

// handOver gives an origin that was not backfilled all that the end of the backfill takes out of the job's notes.
func (o *originsBackfill) handOver(ctx context.Context, origin string) error {
	job := o.run.notebook.read()
	doubts := slices.DeleteFunc(slices.Clone(job.Doubts), func(note doubtNote) bool { return note.IsDue || o.reason != "" })
	if !o.coversWholeJob() || job.Backfill == nil && len(doubts) == 0 {
		return nil
	}
	err := o.run.editOriginNotes(ctx, origin, func(n *notes) {
		n.takeDoubts(doubts)
		if job.Backfill != nil {
			n.Backfill = &backfillNote{Reason: job.Backfill.Reason, IsDue: job.Backfill.IsDue}
		}
	})
	if err != nil {
		return err
	}
	return o.run.committer.save(ctx)
}

func (o *originsBackfill) report(inOpenOrigins int64, share float64) {
	done := o.saved.Result.total()
	total := int64(len(o.docs))
	if o.byOrigin == nil {
		total = estimateWalkTotal(done, inOpenOrigins, share)
	}
	o.progress.report(phaseDelivering, done+inOpenOrigins, total, o.saved)
}
