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

// A writeBack changes the source's document once the sink has revision rev. It keeps no
// body, and starts each try from the source's current revision.
type writeBack struct {
	*components
	servers
	docID, rev string
	// files are the stored and the missing files of revision rev.
	files             []*file
	withholdsMovedOut bool // as in removals
	// mayHaveDeleted is set if a delete or purge was sent, and its reply was lost.
	mayHaveDeleted bool
}

// run makes the write-back, and repeats it after a conflict.
func (w *writeBack) run(ctx context.Context) error {
	err := w.try(ctx)
	for range w.cfg.WriteBack.ConflictRetries {
		if !errors.Is(err, attachsource.ErrConflict) {
			break
		}
		count(ctx, conflictRetries, 1)
		err = w.try(ctx)
	}
	if err != nil {
		countFailure(ctx, writeBackErrors)
		return fmt.Errorf("attach: write back: %w", err)
	}
	return nil
}

// try reads the document just before it writes, since CouchDB lets a write bring back a
// document that was purged.
func (w *writeBack) try(ctx context.Context) error {
	current, err := readDocument(ctx, w.source, w.docID, w.rev)
	if err != nil {
		return err
	}
	if current.Doc == nil {
		return w.handleDocumentGone(ctx)
	}
	doc, err := w.format.parse(current.Doc)
	if err != nil {
		return err
	}
	p, err := w.plan(current, doc)
	if err == nil {
		err = w.apply(ctx, p, current)
	}
	if err != nil {
		if w.cfg.WriteBack.has(DeleteDoc, Purge) && !errors.Is(err, attachsource.ErrConflict) {
			w.mayHaveDeleted = true
		}
		return err
	}
	if p.isEmpty() {
		count(ctx, writeBacksSkipped, 1)
	} else {
		w.countDone(ctx)
	}
	if p.holdReason != "" {
		w.reporter.update(func(r *Report) { r.Held++ })
		warn(ctx, w.docID, "a document keeps its files", "reason", p.holdReason)
	}
	w.handleStale(ctx, doc, p.stale)
	return nil
}

func (w *writeBack) apply(ctx context.Context, p plan, current attachsource.Revision) error {
	switch {
	case p.purge:
		return w.admin.Purge(errs.WithinField(ctx, "WriteBack.Admin"), current)
	case p.write.Doc != nil:
		writer, _ := optional.As[Writer](w.source) // New has checked.
		return writer.WriteDocument(ctx, p.write)
	}
	return nil
}

func (w *writeBack) countDone(ctx context.Context) {
	count(ctx, writeBacks, 1)
	w.reporter.update(func(r *Report) { r.WrittenBack++ })
}

func (w *writeBack) handleDocumentGone(ctx context.Context) error {
	if w.mayHaveDeleted {
		w.countDone(ctx)
		return nil
	}
	orphans := inState(w.files, stored)
	count(ctx, orphanedUploads, len(orphans))
	if w.cfg.WriteBack.FailIfGone {
		return couchflow.Reject(errors.New("the document is gone"))
	}
	count(ctx, writeBacksSkipped, 1)
	for _, f := range orphans {
		warn(ctx, w.docID, "the document was gone before its write-back; its file stays in the store", "attachment", f.Name)
	}
	return nil
}

// handleStale reports the stored files that doc has lost, and with CleanUp deletes their objects.
func (w *writeBack) handleStale(ctx context.Context, doc *document, stale []*file) {
	count(ctx, staleFiles, len(stale))
	count(ctx, orphanedUploads, len(stale))
	for _, f := range stale {
		warn(ctx, w.docID, "an attachment was removed or replaced before its write-back", "attachment", f.Name)
	}
	if !w.cfg.WriteBack.CleanUp {
		return
	}
	keyHasName := w.store.key.Has("attachment_name")
	keyHasDigest := hasDigest(w.store.key)
	mayShareKeyWithCurrentFile := func(f *file) bool {
		return slices.ContainsFunc(doc.files, func(current *file) bool {
			return (current.Name == f.Name || !keyHasName) && (current.Digest == f.Digest || !keyHasDigest)
		})
	}
	w.store.deleteCreated(ctx, w.docID, doc, slices.DeleteFunc(stale, mayShareKeyWithCurrentFile))
}
