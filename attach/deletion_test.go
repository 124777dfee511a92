package attach_test

import (
	"context"
	"errors"
	"io"
	"iter"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

const digestKey = "{doc_id}/{digest_hex}/{attachment_name}"

// A listingStore is the rig's directory with the right to list.
type listingStore struct {
	*countingStore
	listErr, deleteErr error
}

func (f *listingStore) List(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	if f.listErr != nil {
		return func(yield func(blob.Entry, error) bool) { yield(blob.Entry{}, f.listErr) }
	}
	return f.Store.(blob.Lister).List(ctx, prefix)
}

func (f *listingStore) Delete(ctx context.Context, key string) error {
	if f.deleteErr != nil {
		return f.deleteErr
	}
	return f.Store.Delete(ctx, key)
}

func (r *rig) allowListing() *listingStore {
	store := &listingStore{countingStore: r.store}
	r.cfg.Store = store
	return store
}

// requireStored requires the contents of the stored files.
func (r *rig) requireStored(want ...string) {
	r.t.Helper()
	objects := r.objects()
	maps.DeleteFunc(objects, func(key, _ string) bool { return testblob.IsMarker(key) })
	require.ElementsMatch(r.t, want, slices.Collect(maps.Values(objects)))
}

// repeat hands a change to the handler, and runs its write-back.
func (r *rig) repeat(c couchflow.Change) {
	r.t.Helper()
	handled, err := r.handler.Handle(r.t.Context(), couchflow.AttachmentRequest{Change: c, SourceDoc: c.Doc, SourceOp: c.Op})
	require.NoError(r.t, err)
	if handled.WriteBack != nil {
		require.NoError(r.t, handled.WriteBack(r.t.Context()))
	}
}

func TestCopiesAreDeletedOnlyOnRequest(t *testing.T) {
	for _, key := range []string{"", digestKey, "{doc_id}/{digest_hex}", "{doc_id}_{rev}/{attachment_name}"} {
		onBoth(t, func(_ *testing.T, r *rig) {
			r.allowListing()
			r.cfg.Key, r.cfg.DeleteCopies = key, true
			r.db.Put("a", with(files{"one": "1", "two": "2", "three": "3"}))
			r.db.Put("a-1", with(files{"one": "other"}))
			r.runUntilIdle()
			r.db.Put("a", with(files{"one": "new"}))
			r.runUntilIdle()
			r.requireStored("new", "other")
			r.db.Put("a", `"no":"files"`)
			r.runUntilIdle()
			r.requireStored("other")

			r.db.Put("a", with(files{"one": "stays"}))
			r.runUntilIdle()
			r.db.Delete("a-1")
			r.runUntilIdle()
			r.requireStored("stays")

			r.cfg.DeleteCopies = false
			r.db.Delete("a")
			r.runUntilIdle()
			r.requireStored("stays")
		})
	}
}

func TestFileThatAFilterLeavesOutKeepsItsCopy(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.allowListing()
	r.db.Put("a", with(files{"one": "1", "two": "2"}))
	r.runUntilIdle()
	r.cfg.DeleteCopies, r.cfg.Filter.Name = true, "none"
	r.db.Put("a", with(files{"one": kept}))
	r.runUntilIdle()
	r.requireStored("1")
	r.requireCounts(map[string]int{"copies_deleted": 1})
}

func TestMovedOutFilesAreNeverDeleted(t *testing.T) {
	t.Parallel()
	for _, action := range []attach.Action{attach.DeleteAttachments, attach.DeleteDoc} {
		r := newRig(t, testenv.RealCouch(t))
		r.allowListing()
		r.cfg.Key, r.cfg.DeleteCopies = digestKey, true
		r.db.Put("a", with(files{"one": "copied first"}))
		r.runUntilIdle()

		r.setActions(action)
		r.cfg.WriteBack.Deletes = attach.DeliverDeletes
		r.checkpoints = checkpoint.NewMemory()
		r.db.Put("b", with(files{"one": "moved at once"}))
		r.runUntilIdle()
		require.False(t, r.doc("a").Get("_attachments").Exists())
		r.requireStored("copied first", "moved at once")

		// The same bytes come back and are copied over the object, and then all is deleted.
		r.setActions()
		r.cfg.Recopy = true
		r.db.Put("b", with(files{"one": "moved at once"}))
		r.db.Put("a", `"links":"dropped"`)
		r.runUntilIdle()
		r.db.Delete("a")
		r.db.Delete("b")
		r.runUntilIdle()
		r.requireStored("copied first", "moved at once")
	}
}

func TestUnmarkedFileStaysUntilItIsCopiedAgain(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.allowListing()
	r.db.Put("a", with(files{"one": "a"}))
	r.db.Put("b", with(files{"one": "b"}))
	r.runUntilIdle()
	for _, id := range []string{"a", "b"} {
		key := "attachments/" + id + "/one"
		info, err := r.store.Stat(t.Context(), key)
		require.NoError(t, err)
		delete(info.Metadata, "couchflowcopy")
		require.NoError(t, r.store.Put(t.Context(), blob.Object{Key: key, Body: strings.NewReader(id), Metadata: info.Metadata}))
	}
	r.cfg.DeleteCopies, r.checkpoints = true, checkpoint.NewMemory()
	r.db.Delete("a")
	r.runUntilIdle()
	r.db.Delete("b")
	r.runUntilIdle()
	r.requireStored("a")
}

func TestOldChangesAndRemovalsDeleteNothing(t *testing.T) {
	onBoth(t, func(_ *testing.T, r *rig) {
		r.allowListing()
		r.cfg.DeleteCopies = true
		r.db.Put("a", `"n":1`)
		r.db.Put("a", `"n":2`)
		r.runUntilIdle()
		withoutFiles := r.sink.Last("a")
		r.db.Delete("a")
		r.runUntilIdle()
		deleted := r.sink.Last("a")
		r.db.Put("a", with(files{"one": "1"}))
		r.runUntilIdle()

		r.repeat(withoutFiles)
		r.repeat(deleted)
		r.requireStored("1")

		r.db.Delete("a")
		removal := deleted
		removal.Op = couchflow.Remove
		r.repeat(removal)
		removal.Unmatched = true
		r.repeat(removal)
		r.requireStored("1")
	})
}

func TestCopyIsDeletedAfterTheSinkAndDespiteAnInterruption(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	store := r.allowListing()
	r.cfg.DeleteCopies = true
	r.db.Put("a", with(files{"one": "1"}))
	r.runUntilIdle()
	r.db.Delete("a")

	r.beforeSink = func(couchflow.Change) error { return couchflow.Fatal(errors.New("the sink is broken")) }
	require.ErrorContains(t, r.run(), "the sink is broken")
	r.requireStored("1")

	r.beforeSink, store.deleteErr = nil, couchflow.Fatal(errors.New("the run ends"))
	require.ErrorContains(t, r.run(), "the run ends")
	require.Equal(t, couchflow.Delete, r.sink.Last("a").Op)
	store.deleteErr = nil
	r.runUntilIdle()
	r.requireStored()
}

func TestDeleteCopiesNeedsACheapListing(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	_, err := attach.New(attach.Config{Source: r.source(r.url), Store: r.store, DeleteCopies: true, Key: "{year}/{doc_id}/{attachment_name}"})
	require.ErrorContains(t, err, "needs a store that can list")
	require.ErrorContains(t, err, "needs a Key with {doc_id} before")

	r.allowListing().listErr = &blob.Error{Reason: blob.ReasonAccessDenied, Status: http.StatusForbidden, Err: io.EOF}
	r.db.Put("a", with(files{"one": "1"}))
	r.runUntilIdle()
	r.requireStored("1")
	r.cfg.DeleteCopies = true
	require.ErrorContains(t, r.run(), "DeleteCopies needs to list the store")
}

func TestSecondDatabaseIsRefusedBeforeAnyIDCollides(t *testing.T) {
	t.Parallel()
	first, second := onFake(t), onFake(t)
	first.origin, second.origin = "one", "two"
	second.cfg.Store = first.allowListing()
	first.db.Put("a", with(files{"one": "first"}))
	second.db.Put("b", with(files{"one": "second"}))
	require.NoError(t, first.run())
	require.ErrorContains(t, second.run(), `belong to the origin "one", and those of "two"`)
	first.requireStored("first")
	second.cfg.AllowMixedOrigins = true
	require.NoError(t, second.run())
	first.requireStored("first", "second")
}

func TestEraseTakesEveryFileOfADocument(t *testing.T) {
	t.Parallel()
	r := newRig(t, testenv.RealCouch(t))
	r.allowListing()
	r.cfg.Key = "{doc.tenant}/{year}/" + digestKey
	r.cfg.Spool.Always, r.cfg.Spool.Threshold = true, 1
	r.db.Put("jane", `"tenant":"x",`+with(files{"detached": "long ago"}))
	r.db.Put("jane-1", with(files{"one": "another's"}))
	r.runUntilIdle()
	r.setActions(attach.DeleteAttachments)
	r.db.Put("jane", `"tenant":"y",`+with(files{"moved": "the only copy"}))
	r.runUntilIdle()
	r.store.refuse("spooled", couchflow.Reject(errors.New("refused")))
	r.db.Put("jane", with(files{"spooled": "jane's"}))
	r.db.Put("jane-1", with(files{"spooled": "another's"}))
	r.runUntilIdle()
	r.db.Delete("jane")

	erasure, err := r.pipeline().Erase(t.Context(), couchflow.DocKey{ID: "jane", Origin: r.db.Name})
	require.NoError(t, err)
	require.Equal(t, 3, erasure.Files)
	r.requireStored("another's")
	require.NoDirExists(t, filepath.Join(r.root, "attachments", "y"))
	notes, err := filepath.Glob(filepath.Join(r.root, ".couchflow-meta", "*", "*"))
	require.NoError(t, err)
	require.Len(t, notes, 1)
	spooled, err := os.ReadDir(r.cfg.Spool.Dir)
	require.NoError(t, err)
	require.Len(t, spooled, 1)
}
