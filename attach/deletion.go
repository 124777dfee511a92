package attach

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

// This file implements Config.DeleteCopies. It deletes only objects with the metadata metaCopy,
// and a write-back never removes a file from the source whose object has it. So an object that
// has lost its metadata, or is older than the mark, stays.

// marksAsCopy reports whether the object that is about to be uploaded for f gets metaCopy.
func (j *job) marksAsCopy(f *file) bool {
	switch {
	case j.cfg.WriteBack.removes():
		return false
	case !hasDigest(j.key): // No action that removes anything can use such a key.
		return true
	}
	// The mark costs another upload if the file is moved out later, so it is made only on request.
	// An unmarked object that is being replaced may have been moved out, and stays unmarked.
	return j.cfg.DeleteCopies && (f.wasAbsent || f.wasCopy)
}

// hasWrongMark reports whether an object must be uploaded again to lose metaCopy, or to gain it.
func (j *job) hasWrongMark(info blob.Info) bool {
	if isCopy(info) {
		return j.cfg.WriteBack.removes()
	}
	return j.cfg.DeleteCopies && !hasDigest(j.key)
}

func isCopy(info blob.Info) bool { return info.Metadata[metaCopy] != "" }

// checkListing fails if DeleteCopies is set, and the account may not list.
func (h *Handler) checkListing(ctx context.Context) error {
	if !h.cfg.DeleteCopies {
		return nil
	}
	if err := h.prefix.TryListing(errs.WithinField(ctx, "Store")); err != nil {
		return fmt.Errorf("attach: %s needs to list the store: %w", errs.SettingName(ctx, "DeleteCopies"), blobkit.Classify(err))
	}
	return nil
}

// claimPrefix fails if the keys of the change's files are in another origin's place.
func (h *Handler) claimPrefix(ctx context.Context, c *couchflow.Change) error {
	err := h.callStore(ctx, h.key.String(), func(ctx context.Context, _ *patience) error { return h.prefix.Claim(ctx, c) })
	if err != nil {
		return fmt.Errorf("attach: %w", err)
	}
	return nil
}

// A deletion deletes the copies that a document no longer needs, once the sink has one of its
// changes. It goes by a listing and not by what changed, since the feed leaves revisions out.
type deletion struct {
	*Handler
	// change has no body.
	change couchflow.Change
	// files are those of the change's revision, whether or not they were copied.
	files []identity
	// linkedKeys are those that the sink's copy has just been given.
	linkedKeys []string
}

// withDeletion adds a deletion to the write-back of a change, where one may be due. The
// checkpoint waits for a write-back, so a deletion that a crash interrupts is made again.
func (h *Handler) withDeletion(ctx context.Context, req couchflow.AttachmentRequest, handled couchflow.Handled) (couchflow.Handled, error) {
	c := req.Change
	isDelete := req.SourceOp == couchflow.Delete && c.Op != couchflow.Remove
	isUpdate := req.SourceOp == couchflow.Upsert && c.Op == couchflow.Upsert && !c.IsNew
	if !h.cfg.DeleteCopies || couchflow.EnvFrom(ctx).DryRun || !isDelete && !isUpdate {
		return handled, nil
	}
	d := &deletion{Handler: h, change: couchflow.Change{ID: c.ID, Rev: c.Rev, Op: req.SourceOp, Origin: c.Origin, Keyspace: c.Keyspace}}
	if isUpdate && h.mayHaveFiles(req) {
		doc, err := h.parse(req.SourceDoc)
		if err != nil {
			return handled, err
		}
		d.files = identitiesOf(doc)
	}
	for _, a := range handled.Change.Attachments {
		d.linkedKeys = append(d.linkedKeys, a.Key)
	}
	writeBack := handled.WriteBack
	handled.WriteBack = func(ctx context.Context) error {
		if err := d.run(ctx); err != nil {
			return fmt.Errorf("attach: delete copies: %w", err)
		}
		if writeBack == nil {
			return nil
		}
		return writeBack(ctx)
	}
	return handled, nil
}

func identitiesOf(doc *document) (files []identity) {
	for _, f := range doc.files {
		files = append(files, f.identity())
	}
	return files
}

func (d *deletion) run(ctx context.Context) error {
	keys, err := d.unlinkedKeys(ctx)
	if err != nil || len(keys) == 0 {
		return err
	}
	// The source is read before the metadata. If a file has left the source through a write-back,
	// its object had lost the mark by then.
	present, isKnown, err := d.presentFiles(ctx)
	if err != nil || !isKnown {
		return err
	}
	if err := d.claimPrefix(ctx, &d.change); err != nil {
		return err
	}
	needed := slices.Concat(d.files, present)
	for _, key := range keys {
		if err := d.deleteUnlessNeeded(ctx, key, needed); err != nil {
			return err
		}
	}
	return nil
}

// unlinkedKeys lists the document's objects, except those that the change links to.
func (d *deletion) unlinkedKeys(ctx context.Context) (keys []string, _ error) {
	err := d.callStore(ctx, d.key.String(), func(ctx context.Context, _ *patience) error {
		for key, err := range d.prefix.KeysOf(ctx, &d.change) {
			switch {
			case errors.Is(err, errors.ErrUnsupported):
				couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "some of a document's files could not be listed, and stay in the store", "doc_id", d.change.ID, "error", err)
			case err != nil:
				return err
			case !slices.Contains(d.linkedKeys, key):
				keys = append(keys, key)
			}
		}
		return nil
	})
	return keys, err
}

// presentFiles returns the files that the document has now, since the change may be an old one.
// They are unknown if the document is gone, and this is not sure to be its delete.
func (d *deletion) presentFiles(ctx context.Context) (_ []identity, isKnown bool, _ error) {
	current, err := readDocument(ctx, d.cfg.Source, d.change.ID, d.change.Rev)
	if err != nil {
		return nil, false, err
	}
	if current.Doc != nil {
		doc, err := d.parse(current.Doc)
		if err != nil {
			return nil, false, err
		}
		return identitiesOf(doc), true, nil
	}
	rereader, canReread := optional.As[couchflow.Rereader](d.cfg.Source)
	if d.change.Op != couchflow.Delete || !canReread {
		return nil, d.change.Op == couchflow.Delete, nil
	}
	// The document may have been created again, out of the account's view.
	latest, err := rereader.Reread(ctx, d.change)
	return nil, err == nil && latest.Op == couchflow.Delete, err
}

func (d *deletion) deleteUnlessNeeded(ctx context.Context, key string, needed []identity) error {
	info, err := d.stat(ctx, key)
	if errors.Is(err, blob.ErrNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	values := &blobkey.Values{Change: &d.change, Job: couchflow.EnvFrom(ctx).Job}
	isNeeded := slices.ContainsFunc(needed, func(f identity) bool {
		values.File = &couchflow.Attachment{Name: f.name}
		digest := info.Metadata[metaDigest]
		return (digest == f.digest || digest == "") && d.key.Matches(key, values)
	})
	if isNeeded || info.Metadata[metaOwner] != blobprefix.OwnerOf(d.change.Key()) {
		return nil
	}
	if !isCopy(info) {
		if !d.cfg.WriteBack.removes() {
			couchflow.EnvFrom(ctx).Logger.InfoContext(ctx, "a file stays in the store, since it may have been moved out of the source", "doc_id", d.change.ID)
		}
		return nil
	}
	err = d.callStore(ctx, key, func(ctx context.Context, _ *patience) error { return d.cfg.Store.Delete(ctx, key) })
	if err == nil {
		count(ctx, copiesDeleted, 1)
	}
	return err
}
