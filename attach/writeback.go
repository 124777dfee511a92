package attach

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/errs"
)

// A writeBack changes the source's document once the sink has revision rev. It
// keeps no body, and starts each attempt from the source's present one.
type writeBack struct {
	*job
	rev   string
	files []*file
	// mayHaveDeleted is set if a delete or purge was sent, and its answer lost.
	mayHaveDeleted bool
}

// prepareWriteBack returns nil if the change itself shows that there is nothing to
// do, as it does for our own writes.
func (j *job) prepareWriteBack() (func(context.Context) error, error) {
	light := *j
	light.change, light.doc = couchflow.Change{ID: j.change.ID}, nil
	w := &writeBack{job: &light, rev: j.doc.rev, files: only(j.doc.files, stored, missing)}
	for _, f := range w.files {
		f.inline = nil
		f.texts = nil
	}
	p, err := w.plan(attachsource.Revision{}, j.doc)
	if _, isOwn := j.doc.ownWrite(); err != nil || p.isEmpty() && (isOwn || p.held == "") {
		return nil, err
	}
	return w.run, nil
}

func (w *writeBack) run(ctx context.Context) error {
	err := w.attempt(ctx)
	for range w.cfg.WriteBack.ConflictRetries {
		if !errors.Is(err, attachsource.ErrConflict) {
			break
		}
		count(ctx, conflictRetries, 1)
		err = w.attempt(ctx)
	}
	if err != nil {
		countFailure(ctx, writeBackErrors)
		return fmt.Errorf("attach: write back: %w", err)
	}
	return nil
}

// attempt reads just before it writes, since CouchDB lets a write bring back a
// document that was purged.
func (w *writeBack) attempt(ctx context.Context) error {
	current, err := readDocument(ctx, w.cfg.Source, w.change.ID, w.rev)
	if err != nil {
		return err
	} else if current.Doc == nil {
		return w.documentIsGone(ctx)
	}
	d, err := w.parse(current.Doc)
	if err != nil {
		return err
	}
	p, err := w.plan(current, d)
	switch {
	case err != nil:
	case p.purge:
		err = w.cfg.WriteBack.Admin.Purge(errs.WithinField(ctx, "WriteBack.Admin"), current)
	case p.write.Doc != nil:
		writer, _ := optional.As[Writer](w.cfg.Source) // New has checked.
		err = writer.WriteDocument(ctx, p.write)
	}
	if err != nil {
		w.mayHaveDeleted = w.mayHaveDeleted || w.cfg.WriteBack.has(DeleteDoc, Purge) && !errors.Is(err, attachsource.ErrConflict)
		return err
	}
	if p.isEmpty() {
		count(ctx, writeBacksSkipped, 1)
	} else {
		w.countDone(ctx)
	}
	if p.held != "" {
		w.census.update(func(r *Report) { r.Held++ })
		w.warn(ctx, "a document keeps its files", "reason", p.held)
	}
	w.dropStale(ctx, d, p.stale)
	return nil
}

func (w *writeBack) countDone(ctx context.Context) {
	count(ctx, writeBacks, 1)
	w.census.update(func(r *Report) { r.WrittenBack++ })
}

func (w *writeBack) documentIsGone(ctx context.Context) error {
	if w.mayHaveDeleted {
		w.countDone(ctx)
		return nil
	}
	count(ctx, orphanedUploads, len(only(w.files, stored)))
	if w.cfg.WriteBack.FailIfGone {
		return couchflow.Reject(errors.New("the document is gone"))
	}
	count(ctx, writeBacksSkipped, 1)
	for _, f := range only(w.files, stored) {
		w.warn(ctx, "the document was gone before its write-back; its file stays in the store", "attachment", f.Name)
	}
	return nil
}

func (w *writeBack) dropStale(ctx context.Context, d *document, stale []*file) {
	count(ctx, staleFiles, len(stale))
	count(ctx, orphanedUploads, len(stale))
	for _, f := range stale {
		w.warn(ctx, "an attachment was removed or replaced before its write-back", "attachment", f.Name)
	}
	if !w.cfg.WriteBack.CleanUp {
		return
	}
	// A file that the document has now may be stored under the same key.
	w.discard(ctx, d, slices.DeleteFunc(stale, func(f *file) bool {
		return slices.ContainsFunc(d.files, func(now *file) bool {
			return (now.Name == f.Name || !w.key.Has("attachment_name")) && (now.Digest == f.Digest || !hasDigest(w.key))
		})
	}))
}
