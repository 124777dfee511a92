package object_test

import (
	"context"
	"fmt"
	"iter"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/sink/object"
)

func TestKeysThatWouldMixOriginsAreRefused(t *testing.T) {
	store := newDirStore(t)
	for _, cfg := range []object.Config{{}, {Key: "{database}/{doc_id}"}} {
		require.ErrorContains(t, newSink(t, store, cfg).CheckManyOrigins(t.Context()), "put {origin} in the Key")
	}
	for _, cfg := range []object.Config{{Key: "{origin}/{doc_id}"}, {AllowMixedOrigins: true}, {Batch: &object.Batch{}}} {
		require.NoError(t, newSink(t, store, cfg).CheckManyOrigins(t.Context()))
	}
	sink, _ := startJob(t, store, object.Config{Key: "{doc_id}/{origin}"}, couchflow.Env{Job: "j", ManyOrigins: true})
	require.Len(t, sink.Warnings(), 1, "one origin cannot be listed alone")
}

// listCounter counts the listings of a store.
type listCounter struct {
	*dirStore
	listings atomic.Int64
}

func (s *listCounter) List(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	s.listings.Add(1)
	return s.dirStore.List(ctx, prefix)
}

func TestManyOriginsCostOneMarker(t *testing.T) {
	store := &listCounter{dirStore: newDirStore(t)}
	sink := newSink(t, store, object.Config{Key: "{origin}/{doc_id}"})
	var b couchflow.Batch
	for i := range 100 {
		b.Changes = append(b.Changes, upsert(fmt.Sprint("a/", i), "profile"))
	}
	require.NoError(t, sink.Write(couchflow.ContextWithEnv(t.Context(), couchflow.Env{Job: "j", ManyOrigins: true}), b))
	require.EqualValues(t, 2, store.listings.Load())
	require.Len(t, testblob.Keys(t, store), 101)
}

func TestAJobWithManyOriginsLeavesOtherJobsObjects(t *testing.T) {
	skipped := &couchflow.BatchError{Failed: map[int]error{0: couchflow.ErrSkip}}
	for _, cfg := range []object.Config{{Key: "{origin}/{doc_id}"}, {AllowMixedOrigins: true}} {
		synctest.Test(t, func(t *testing.T) {
			store := newDirStore(t)
			_, replaced := startJob(t, store, cfg, couchflow.Env{Job: "all", Origin: "db"})
			require.NoError(t, replaced(upsert("db", "order")))
			_, all := startJob(t, store, cfg, couchflow.Env{Job: "all", ManyOrigins: true})
			require.NoError(t, all(unmatched("order")), "the job's own earlier marker does not count")
			require.Empty(t, store.documents(t))

			sink, single := startJob(t, store, cfg, couchflow.Env{Job: "single", Origin: "db"})
			require.Len(t, sink.Warnings(), 1)
			require.NoError(t, single(upsert("db", "order")))
			require.Equal(t, skipped, all(unmatched("order")))

			elsewhere := unmatched("note")
			elsewhere.Origin = "other"
			require.NoError(t, all(upsert("other", "note")))
			require.NoError(t, all(elsewhere))
			require.Len(t, store.documents(t), 1)

			_, late := startJob(t, store, cfg, couchflow.Env{Job: "late", Origin: "third"})
			removal := unmatched("note")
			removal.Origin = "third"
			require.Equal(t, skipped, late(removal), "the job with many origins may have stored it")

			_, filtered := startJob(t, store, cfg, couchflow.Env{Job: "filtered", ManyOrigins: true})
			require.NoError(t, filtered(upsert("other", "note")))
			require.Equal(t, skipped, all(elsewhere))
		})
	}
}
