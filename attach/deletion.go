package attach

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
)

// A copyDeletion implements Config.DeleteCopies. Once the sink has a change, it deletes the copies
// that the document does not need any more. It lists the store, and does not compare revisions,
// since the feed leaves revisions out.
//
// It deletes only objects with the metadata metaCopy, and a write-back never removes a file from
// the source whose object has that mark. So an object that has lost its metadata, or is older
// than the mark, stays.
type copyDeletion struct {
	*components
	// change has no body.
	change couchflow.Change
	// files are the files of the change's revision, whether or not they were copied.
	files []fileID
	// linkedKeys are the keys that the sink's copy has just been given.
	linkedKeys []string
}

// withCopyDeletion adds a deletion to the write-back of a change that may have lost files. The
// checkpoint waits for a write-back, so a deletion that a crash interrupts is made again.
func (h *Handler) withCopyDeletion(ctx context.Context, req couchflow.AttachmentRequest, handled couchflow.Handled) (couchflow.Handled, error) {
	c := req.Change
	isDelete := req.SourceOp == couchflow.Delete && c.Op != couchflow.Remove
	isUpdate := req.SourceOp == couchflow.Upsert && c.Op == couchflow.Upsert && !c.IsNew
	if !h.cfg.DeleteCopies || couchflow.EnvFrom(ctx).DryRun || !isDelete && !isUpdate {
		return handled, nil
	}
	d := &copyDeletion{components: h.components}
	d.change = couchflow.Change{ID: c.ID, Rev: c.Rev, Op: req.SourceOp, Origin: c.Origin, Keyspace: c.Keyspace}
	if isUpdate && h.format.mayHaveFiles(req) {
		files, err := d.filesIn(req.SourceDoc)
		if err != nil {
			return handled, err
		}
		d.files = files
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

func (d *copyDeletion) filesIn(body []byte) ([]fileID, error) {
	doc, err := d.format.parse(body)
	if err != nil {
		return nil, err
	}
	return slices.Collect(maps.Keys(indexByID(doc.files))), nil
}

func (d *copyDeletion) run(ctx context.Context) error {
	keys, err := d.unlinkedKeys(ctx)
	if err != nil || len(keys) == 0 {
		return err
	}
	// The source is read before the metadata. If a file has left the source through a write-back,
	// its object had lost the mark by then.
	current, isKnown, err := d.currentFiles(ctx)
	if err != nil || !isKnown {
		return err
	}
	if err := d.store.claimPrefix(ctx, &d.change); err != nil {
		return err
	}
	needed := slices.Concat(d.files, current)
	for _, key := range keys {
		if err := d.deleteUnlessNeeded(ctx, key, needed); err != nil {
			return err
		}
	}
	return nil
}

// unlinkedKeys lists the document's objects, except those that the change links to.
func (d *copyDeletion) unlinkedKeys(ctx context.Context) ([]string, error) {
	var keys []string
	err := d.store.call(ctx, d.store.key.String(), func(ctx context.Context) error {
		for key, err := range d.store.prefix.KeysOf(ctx, &d.change) {
			switch {
			case errors.Is(err, errors.ErrUnsupported):
				warn(ctx, d.change.ID, "some of a document's files could not be listed, and stay in the store", "error", err)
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

// currentFiles returns the files of the document's current revision, since the change may be old.
// They are unknown if the document is gone, but the change is not certainly its delete.
func (d *copyDeletion) currentFiles(ctx context.Context) (files []fileID, isKnown bool, err error) {
	source, err := sourceFor(d.cfg.Source, d.change.Origin)
	if err != nil {
		return nil, false, err
	}
	current, err := readDocument(ctx, source, d.change.ID, d.change.Rev)
	if err != nil {
		return nil, false, err
	}
	if current.Doc != nil {
		files, err = d.filesIn(current.Doc)
		return files, err == nil, err
	}
	rereader, canReread := optional.As[couchflow.Rereader](source)
	if d.change.Op != couchflow.Delete || !canReread {
		return nil, d.change.Op == couchflow.Delete, nil
	}
	// The document may have been created again, out of the account's view.
	latest, err := rereader.Reread(ctx, d.change)
	return nil, err == nil && latest.Op == couchflow.Delete, err
}

func (d *copyDeletion) deleteUnlessNeeded(ctx context.Context, key string, needed []fileID) error {
	info, err := d.store.stat(ctx, key)
	if errors.Is(err, blob.ErrNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	env := couchflow.EnvFrom(ctx)
	digest := info.Metadata[metaDigest]
	isNeeded := slices.ContainsFunc(needed, func(f fileID) bool {
		values := &blobkey.Values{Change: &d.change, Job: env.Job, File: &couchflow.Attachment{Name: f.name}}
		return (digest == f.digest || digest == "") && d.store.key.Matches(key, values)
	})
	if isNeeded || info.Metadata[metaOwner] != blobprefix.OwnerOf(d.change.Key()) {
		return nil
	}
	if !isMarkedAsCopy(info) {
		if !d.cfg.WriteBack.removes() {
			env.Logger.InfoContext(ctx, "a file stays in the store, since it may have been moved out of the source", "doc_id", d.change.ID)
		}
		return nil
	}
	if err := d.store.delete(ctx, key); err != nil {
		return err
	}
	count(ctx, copiesDeleted, 1)
	return nil
}
