package object_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/object"
)

// A directory is a real store, with an account that may lack some rights.
type dirStore struct {
	*fileblob.Store
	// denied has some of the words list, stat, get and delete.
	denied    string
	beforePut func(key string) error
}

var errDenied = &blob.Error{Reason: blob.ReasonAccessDenied, Err: io.EOF}

func newDirStore(t *testing.T) *dirStore {
	store, err := fileblob.New(fileblob.Config{Root: t.TempDir()})
	require.NoError(t, err)
	return &dirStore{Store: store}
}

func (f *dirStore) Put(ctx context.Context, o blob.Object) error {
	if f.beforePut != nil {
		if err := f.beforePut(o.Key); err != nil {
			return err
		}
	}
	return f.Store.Put(ctx, o)
}

func (f *dirStore) List(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	if strings.Contains(f.denied, "list") {
		return func(yield func(blob.Entry, error) bool) { yield(blob.Entry{}, errDenied) }
	}
	return f.Store.List(ctx, prefix)
}

func (f *dirStore) Stat(ctx context.Context, key string) (blob.Info, error) {
	if strings.Contains(f.denied, "stat") {
		return blob.Info{}, errDenied
	}
	return f.Store.Stat(ctx, key)
}

func (f *dirStore) Get(ctx context.Context, key string) (io.ReadCloser, blob.Info, error) {
	if strings.Contains(f.denied, "get") {
		return nil, blob.Info{}, errDenied
	}
	return f.Store.Get(ctx, key)
}

func (f *dirStore) Delete(ctx context.Context, key string) error {
	if strings.Contains(f.denied, "delete") {
		return errDenied
	}
	return f.Store.Delete(ctx, key)
}

// documents returns the sorted keys, without the markers.
func (f *dirStore) documents(t *testing.T) []string {
	return slices.Sorted(slices.Values(slices.DeleteFunc(testblob.Keys(t, f.Store), testblob.IsMarker)))
}

// write stores one change, and returns its own error.
func write(t *testing.T, sink *object.Sink, c couchflow.Change) error {
	err := sink.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{c}})
	if failed, ok := errors.AsType[*couchflow.BatchError](err); ok {
		return failed.Failed[0]
	}
	return err
}

func upsert(origin, id string) couchflow.Change {
	return couchflow.Change{ID: id, Rev: "1-a", Origin: origin, Keyspace: couchflow.Keyspace{Database: origin}, Doc: []byte(`{}`)}
}

func unmatched(id string) couchflow.Change {
	c := upsert("db", id)
	c.Op, c.Unmatched, c.Rev = couchflow.Remove, true, "2-a"
	return c
}

func erase(t *testing.T, sink *object.Sink, docs ...couchflow.Change) (removed int, unreachable string) {
	t.Helper()
	erasure, err := sink.Erase(t.Context(), docs)
	require.NoError(t, err)
	return erasure.Objects, strings.Join(erasure.Unreachable, "\n")
}

func TestMirrors(t *testing.T) {
	for cfg, want := range map[object.Config]bool{
		{}: true, {OnDelete: object.Tombstone}: true, {Key: "{origin}/{doc_id}"}: true,
		{OnDelete: object.Ignore}: false, {Key: "{doc_id}/{rev}"}: false, {Key: "{doc.t}/{doc_id}"}: false, {Batch: &object.Batch{}}: false,
	} {
		require.Equal(t, want, newSink(t, newMemory(), cfg).Mirrors(), "%+v", cfg)
	}
}

func TestIsEmptyIgnoresOtherObjectsAndNeedsAListing(t *testing.T) {
	store := newDirStore(t)
	require.NoError(t, store.Put(t.Context(), blob.Object{Key: "attachments/a/photo.json"}))
	isEmpty, err := newSink(t, store, object.Config{}).IsEmpty(t.Context())
	require.NoError(t, err)
	require.True(t, isEmpty)

	store.denied = "list"
	for _, store := range []blob.Store{store, newMemory()} {
		_, err = newSink(t, store, object.Config{}).IsEmpty(t.Context())
		require.ErrorIs(t, err, errors.ErrUnsupported)
	}
}

func TestUnmatchedDocumentThatWasNeverStoredLeavesNoTrace(t *testing.T) {
	for _, tt := range []struct {
		cfg    object.Config
		denied string
		want   []string
	}{
		{object.Config{}, "", nil},
		{object.Config{OnDelete: object.Tombstone}, "", []string{"stored.json"}},
		{object.Config{OnDelete: object.Tombstone}, "stat list", nil},
		{object.Config{Key: "{doc_id}/{rev}"}, "", []string{"stored/1-a", "stored/2-a-removed"}},
	} {
		store := newDirStore(t)
		store.denied = tt.denied
		sink := newSink(t, store, tt.cfg)
		for _, c := range []couchflow.Change{upsert("db", "stored"), unmatched("stored"), unmatched("never")} {
			require.NoError(t, write(t, sink, c))
		}
		require.Equal(t, tt.want, store.documents(t), "%+v", tt)
		for _, key := range tt.want[max(len(tt.want)-1, 0):] {
			info, err := store.Stat(t.Context(), key)
			require.NoError(t, err)
			require.Greater(t, info.Size, int64(len("{}")), "it is not a tombstone")
		}
	}
}

func TestAccountThatMayNotDeleteHaltsOnlyForAStaleObject(t *testing.T) {
	store := newDirStore(t)
	sink := newSink(t, store, object.Config{})
	require.NoError(t, write(t, sink, upsert("db", "stored")))
	store.denied = "delete"
	require.NoError(t, write(t, sink, unmatched("never")))
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(write(t, sink, unmatched("stored"))))
	store.denied = "delete stat list"
	require.ErrorIs(t, write(t, sink, unmatched("never")), couchflow.ErrSkip)
}

func TestEraseTakesAllObjectsOfADocumentAndNoOthers(t *testing.T) {
	long := strings.Repeat("x", 300)
	ids := []string{"a", "a/b", "a-1", "a_1-a", "b-a", "a.json", "a.", "A", long, long + "y"}
	for _, key := range []string{
		"{doc_id}.json", "{doc_id}/{rev}", "{doc_id}_{rev}.json", "{doc_id}-{seq}", "{seq}-{doc_id}", "{year}/{month}/{doc_id}", "{year}{doc_id}",
		"{doc.t}-{doc_id}", "{doc_id}-{doc.t}", "{job_id}/{origin}/{doc.t}/{doc_id}/{rev}", "{database}/{doc_id}", "{doc_id}/{doc_id}_{rev}",
	} {
		t.Run(key, func(t *testing.T) {
			store := newDirStore(t)
			cfg := object.Config{Prefix: "in", Key: key, OnDelete: object.Tombstone}
			sink := newSink(t, store, cfg)
			keysByID := map[string][]string{}
			for _, id := range ids {
				before := store.documents(t)
				for i, op := range []couchflow.Op{couchflow.Upsert, couchflow.Upsert, couchflow.Delete} {
					c := upsert("db", id)
					c.Op, c.Rev, c.Seq, c.Doc = op, fmt.Sprint(i+1, "-a"), fmt.Sprint(i, "-a"), fmt.Appendf(nil, `{"t":"a-%d"}`, i)
					require.NoError(t, write(t, sink, c))
				}
				keysByID[id] = slices.DeleteFunc(store.documents(t), func(key string) bool { return slices.Contains(before, key) })
			}
			for _, id := range ids {
				own := keysByID[id]
				want := slices.DeleteFunc(store.documents(t), func(key string) bool { return slices.Contains(own, key) })
				removed, unreachable := erase(t, newSink(t, store, cfg), upsert("db", id))
				require.ElementsMatch(t, want, store.documents(t))
				require.Len(t, own, removed)
				require.Regexp(t, `^only the keys of in/.* earlier key template.*$`, unreachable)
			}
			require.Empty(t, store.documents(t))
		})
	}
}

func TestEraseTellsSanitizedIDsApart(t *testing.T) {
	store := newDirStore(t)
	sink := newSink(t, store, object.Config{Key: "{doc_id}/{rev}", Sanitize: true})
	twin := upsert("db", "a_b")
	twin.Rev = "1-b"
	require.NoError(t, sink.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{upsert("db", "a:b"), twin}}))
	require.NoError(t, store.Put(t.Context(), blob.Object{Key: "a_b/1-unmarked"}))
	removed, unreachable := erase(t, sink, upsert("db", "a:b"))
	require.Equal(t, 1, removed)
	require.Equal(t, []string{"a_b/1-b", "a_b/1-unmarked"}, store.documents(t))
	require.Contains(t, unreachable, "could be those of other documents")
}

func TestEraseWithoutAKeyspaceGoesByTheOwner(t *testing.T) {
	store := newDirStore(t)
	sink := newSink(t, store, object.Config{Key: "{database}/{doc_id}"})
	require.NoError(t, sink.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{upsert("one", "a"), upsert("two", "a"), upsert("one", "b")}}))
	removed, _ := erase(t, sink, couchflow.Change{Origin: "one", ID: "a"}, couchflow.Change{Origin: "one", ID: "b"})
	require.Equal(t, 2, removed)
	require.Equal(t, []string{"two/a"}, store.documents(t))
}

func TestEraseLeavesThePrefixOfAnotherJob(t *testing.T) {
	store := newDirStore(t)
	require.NoError(t, write(t, newSink(t, store, object.Config{Prefix: "orders"}), upsert("shop", "a")))
	removed, _ := erase(t, newSink(t, store, object.Config{Key: "{doc_id}/{rev}"}), upsert("db", "orders"))
	require.Zero(t, removed)
	erasure, err := newSink(t, store, object.Config{Prefix: "orders"}).Erase(t.Context(), []couchflow.Change{upsert("db", "a")})
	require.NoError(t, err)
	require.Contains(t, erasure.Unreachable[0], "belong to another database")
	require.Equal(t, []string{"orders/a.json"}, store.documents(t))
}

func TestEraseReportsWhatItCannotReach(t *testing.T) {
	store := newDirStore(t)
	withoutListing := struct{ blob.Store }{store}
	_, unreachable := erase(t, newSink(t, store, object.Config{Batch: &object.Batch{}}), upsert("db", "a"))
	require.Contains(t, unreachable, "the batches at")
	_, unreachable = erase(t, newSink(t, withoutListing, object.Config{Key: "{doc_id}/{rev}"}), upsert("db", "a"))
	require.Contains(t, unreachable, "the store cannot list")

	sink := newSink(t, withoutListing, object.Config{})
	require.NoError(t, sink.Write(t.Context(), testsql.Batch(`{"_id":"a"}`)))
	removed, unreachable := erase(t, sink, upsert("db", "a"))
	require.Equal(t, 1, removed, "a single key needs no listing")
	require.NotContains(t, unreachable, "cannot list")
}
