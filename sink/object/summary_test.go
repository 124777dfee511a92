package object_test

import (
	"context"
	"crypto/md5"
	"io"
	"iter"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/sink/object"
)

// A listingStore is a directory that lists the given entries, and may refuse metadata.
type listingStore struct {
	*dirStore
	entries []blob.Entry
	refusal error
	refused int
}

func (s *listingStore) Put(ctx context.Context, o blob.Object) error {
	if s.refusal != nil && len(o.Metadata) > 0 {
		s.refused++
		return s.refusal
	}
	return s.dirStore.Put(ctx, o)
}

func (s *listingStore) ListWithMetadata(context.Context, string) iter.Seq2[blob.Entry, error] {
	return func(yield func(blob.Entry, error) bool) {
		for _, entry := range s.entries {
			if !yield(entry, nil) {
				return
			}
		}
	}
}

func storedMetadata(t *testing.T, store blob.Store, key string) map[string]string {
	info, err := store.Stat(t.Context(), key)
	require.NoError(t, err)
	return info.Metadata
}

func TestASummaryCountsOnlyForTheContentThatItDescribes(t *testing.T) {
	store := &listingStore{dirStore: newDirStore(t)}
	job := newVerifiedJob(t, store, "job", "db", object.Config{})
	job.upsert("a")
	metadata := storedMetadata(t, store, "a.json")
	require.Equal(t, map[string]string{"couchflowsummary": "id=a&md5=c4318c9508986be015ceb3bff8c5dff2&rev=1-a&size=24"}, metadata)

	store.plant(t, "a.json", `{"_id":"a","_rev":"2-b"}`, nil) // This revision shows that the object was read.
	sum := md5.Sum([]byte(bodyOf("a")))
	for _, tt := range []struct {
		entry blob.Entry
		want  string
	}{
		{blob.Entry{Size: 24, MD5: sum[:], Metadata: metadata}, "a@1-a"},
		{blob.Entry{Size: 0, MD5: sum[:], Metadata: metadata}, "a@2-b"},
		{blob.Entry{Size: 24, MD5: make([]byte, md5.Size), Metadata: metadata}, "a@2-b"},
		{blob.Entry{Size: 24, Metadata: metadata}, "a@2-b"},
		{blob.Entry{Size: 24, MD5: sum[:]}, "a@2-b"},
		{blob.Entry{Size: 24, Metadata: map[string]string{"couchflowsummary": "size=24"}}, "a@2-b"},
	} {
		tt.entry.Key = "a.json"
		store.entries = []blob.Entry{tt.entry}
		require.Equal(t, []string{tt.want}, job.listed(), tt.entry)
	}
}

func TestNoSummaryIsStoredWhereNoListingCouldUseIt(t *testing.T) {
	files := newDirStore(t)
	newVerifiedJob(t, files, "job", "db", object.Config{}).upsert("a")
	require.Empty(t, storedMetadata(t, files, "a.json"))

	history := &listingStore{dirStore: newDirStore(t)}
	newVerifiedJob(t, history, "job", "db", object.Config{Key: "{doc_id}/{rev}"}).upsert("a")
	require.Empty(t, storedMetadata(t, history, "a/1-a"))
}

func TestAStoreThatRefusesSummariesGetsItsObjects(t *testing.T) {
	for _, reason := range []blob.Reason{blob.ReasonClientError, blob.ReasonAuth, blob.ReasonAccessDenied} {
		store := &listingStore{dirStore: newDirStore(t), refusal: &blob.Error{Reason: reason, Err: io.EOF}}
		job := newVerifiedJob(t, store, "job", "db", object.Config{})
		job.upsert("a", "b")
		require.Equal(t, 1, store.refused)
		require.Equal(t, couchflow.VerdictSame, job.verdict(couchflow.DepthContents, job.change(couchflow.Upsert, "a")))
	}
}

func TestOtherFailuresDoNotEndTheSummaries(t *testing.T) {
	store := &listingStore{dirStore: newDirStore(t)}
	job := newVerifiedJob(t, store, "job", "db", object.Config{})
	job.upsert("first")
	batch := couchflow.Batch{Changes: []couchflow.Change{job.change(couchflow.Upsert, "a")}}

	store.refusal = &blob.Error{Reason: blob.ReasonRateLimit, Err: io.EOF}
	require.Error(t, job.sink.Write(job.ctx, batch))
	store.refusal = nil
	store.beforePut = func(string) error { return errDenied }
	require.Error(t, job.sink.Write(job.ctx, batch))

	store.beforePut = nil
	job.upsert("a")
	require.NotEmpty(t, storedMetadata(t, store, "a.json"))
}
