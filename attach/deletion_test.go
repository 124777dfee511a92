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

// A listingFolder is the rig's directory with the right to list.
type listingFolder struct {
	*folder
	listErr, deleteErr error
}

func (f *listingFolder) List(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	if f.listErr != nil {
		return func(yield func(blob.Entry, error) bool) { yield(blob.Entry{}, f.listErr) }
	}
	return f.Store.(blob.Lister).List(ctx, prefix)
}

func (f *listingFolder) Delete(ctx context.Context, key string) error {
	if f.deleteErr != nil {
		return f.deleteErr
	}
	return f.Store.Delete(ctx, key)
}

func (r *rig) allowListing() *listingFolder {
	store := &listingFolder{folder: r.store}
	r.cfg.Store = store
	return store
}

// holds requires the contents of the stored files.
func (r *rig) holds(want ...string) {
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
			r.settle()
			r.db.Put("a", with(files{"one": "new"}))
			r.settle()
			r.holds("new", "other")
			r.db.Put("a", `"no":"files"`)
			r.settle()
			r.holds("other")

			r.db.Put("a", with(files{"one": "stays"}))
			r.settle()
			r.db.Delete("a-1")
			r.settle()
			r.holds("stays")

			r.cfg.DeleteCopies = false
			r.db.Delete("a")
			r.settle()
			r.holds("stays")
		})
	}
}

func TestFileThatAFilterLeavesOutKeepsItsCopy(t *testing.T) {
	r := onFake(t)
	r.allowListing()
	r.db.Put("a", with(files{"one": "1", "two": "2"}))
	r.settle()
	r.cfg.DeleteCopies, r.cfg.Filter.Name = true, "none"
	r.db.Put("a", with(files{"one": kept}))
	r.settle()
	r.holds("1")
	r.counted(map[string]int{"copies_deleted": 1})
}

func TestMovedOutFilesAreNeverDeleted(t *testing.T) {
	for _, action := range []attach.Action{attach.DeleteAttachments, attach.DeleteDoc} {
		r := newRig(t, testenv.RealCouch(t))
		r.allowListing()
		r.cfg.Key, r.cfg.DeleteCopies = digestKey, true
		r.db.Put("a", with(files{"one": "copied first"}))
		r.settle()

		r.act(action)
		r.cfg.WriteBack.Deletes = attach.DeliverDeletes
		r.checkpoints = checkpoint.NewMemory()
		r.db.Put("b", with(files{"one": "moved at once"}))
		r.settle()
		require.False(t, r.doc("a").Get("_attachments").Exists())
		r.holds("copied first", "moved at once")

		// The same bytes come back and are copied over the object, and then all is deleted.
		r.act()
		r.cfg.Recopy = true
		r.db.Put("b", with(files{"one": "moved at once"}))
		r.db.Put("a", `"links":"dropped"`)
		r.settle()
		r.db.Delete("a")
		r.db.Delete("b")
		r.settle()
		r.holds("copied first", "moved at once")
	}
}

func TestUnmarkedFileStaysUntilItIsCopiedAgain(t *testing.T) {
	r := onFake(t)
	r.allowListing()
	r.db.Put("a", with(files{"one": "a"}))
	r.db.Put("b", with(files{"one": "b"}))
	r.settle()
	for _, id := range []string{"a", "b"} {
		key := "attachments/" + id + "/one"
		info, err := r.store.Stat(t.Context(), key)
		require.NoError(t, err)
		delete(info.Metadata, "couchflowcopy")
		require.NoError(t, r.store.Put(t.Context(), blob.Object{Key: key, Body: strings.NewReader(id), Metadata: info.Metadata}))
	}
	r.cfg.DeleteCopies, r.checkpoints = true, checkpoint.NewMemory()
	r.db.Delete("a")
	r.settle()
	r.db.Delete("b")
	r.settle()
	r.holds("a")
}

func TestOldChangesAndRemovalsDeleteNothing(t *testing.T) {
	onBoth(t, func(_ *testing.T, r *rig) {
		r.allowListing()
		r.cfg.DeleteCopies = true
		r.db.Put("a", `"n":1`)
		r.db.Put("a", `"n":2`)
		r.settle()
		withoutFiles := r.sink.Last("a")
		r.db.Delete("a")
		r.settle()
		deleted := r.sink.Last("a")
		r.db.Put("a", with(files{"one": "1"}))
		r.settle()

		r.repeat(withoutFiles)
		r.repeat(deleted)
		r.holds("1")

		r.db.Delete("a")
		removal := deleted
		removal.Op = couchflow.Remove
		r.repeat(removal)
		removal.Unmatched = true
		r.repeat(removal)
		r.holds("1")
	})
}

func TestCopyIsDeletedAfterTheSinkAndDespiteAnInterruption(t *testing.T) {
	r := onFake(t)
	store := r.allowListing()
	r.cfg.DeleteCopies = true
	r.db.Put("a", with(files{"one": "1"}))
	r.settle()
	r.db.Delete("a")

	r.beforeSink = func(couchflow.Change) error { return couchflow.Fatal(errors.New("the sink is broken")) }
	require.ErrorContains(t, r.run(), "the sink is broken")
	r.holds("1")

	r.beforeSink, store.deleteErr = nil, couchflow.Fatal(errors.New("the run ends"))
	require.ErrorContains(t, r.run(), "the run ends")
	require.Equal(t, couchflow.Delete, r.sink.Last("a").Op)
	store.deleteErr = nil
	r.settle()
	r.holds()
}

func TestDeleteCopiesNeedsACheapListing(t *testing.T) {
	r := onFake(t)
	_, err := attach.New(attach.Config{Source: r.source(r.url), Store: r.store, DeleteCopies: true, Key: "{year}/{doc_id}/{attachment_name}"})
	require.ErrorContains(t, err, "needs a store that can list")
	require.ErrorContains(t, err, "needs a Key with {doc_id} before")

	r.allowListing().listErr = &blob.Error{Reason: blob.ReasonAccessDenied, Status: http.StatusForbidden, Err: io.EOF}
	r.db.Put("a", with(files{"one": "1"}))
	r.settle()
	r.holds("1")
	r.cfg.DeleteCopies = true
	require.ErrorContains(t, r.run(), "DeleteCopies needs to list the store")
}

func TestSecondDatabaseIsRefusedBeforeAnyIDCollides(t *testing.T) {
	first, second := onFake(t), onFake(t)
	first.origin, second.origin = "one", "two"
	second.cfg.Store = first.allowListing()
	first.db.Put("a", with(files{"one": "first"}))
	second.db.Put("b", with(files{"one": "second"}))
	require.NoError(t, first.run())
	require.ErrorContains(t, second.run(), `belong to the origin "one", and those of "two"`)
	first.holds("first")
	second.cfg.AllowMixedOrigins = true
	require.NoError(t, second.run())
	first.holds("first", "second")
}

func TestEraseTakesEveryFileOfADocument(t *testing.T) {
	r := newRig(t, testenv.RealCouch(t))
	r.allowListing()
	r.cfg.Key = "{doc.tenant}/{year}/" + digestKey
	r.cfg.Spool.Always, r.cfg.Spool.Threshold = true, 1
	r.db.Put("jane", `"tenant":"x",`+with(files{"detached": "long ago"}))
	r.db.Put("jane-1", with(files{"one": "another's"}))
	r.settle()
	r.act(attach.DeleteAttachments)
	r.db.Put("jane", `"tenant":"y",`+with(files{"moved": "the only copy"}))
	r.settle()
	r.store.refuse("spooled", couchflow.Reject(errors.New("refused")))
	r.db.Put("jane", with(files{"spooled": "jane's"}))
	r.db.Put("jane-1", with(files{"spooled": "another's"}))
	r.settle()
	r.db.Delete("jane")

	erasure, err := r.pipeline().Erase(t.Context(), couchflow.DocKey{ID: "jane", Origin: r.db.Name})
	require.NoError(t, err)
	require.Equal(t, 3, erasure.Files)
	r.holds("another's")
	require.NoDirExists(t, filepath.Join(r.root, "attachments", "y"))
	notes, err := filepath.Glob(filepath.Join(r.root, ".couchflow-meta", "*", "*"))
	require.NoError(t, err)
	require.Len(t, notes, 1)
	spooled, err := os.ReadDir(r.cfg.Spool.Dir)
	require.NoError(t, err)
	require.Len(t, spooled, 1)
}
