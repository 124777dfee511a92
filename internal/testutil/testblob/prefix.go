package testblob

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/blobtest"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/object"
)

// IsMarker reports whether a key is that of an owner marker.
func IsMarker(key string) bool { return strings.Contains(key, ".couchflow^owner/") }

// Keys lists a whole store, markers included.
func Keys(t testing.TB, store blob.Lister) (keys []string) {
	t.Helper()
	for entry, err := range store.List(t.Context(), "") {
		require.NoError(t, err)
		keys = append(keys, entry.Key)
	}
	return keys
}

// ownerAndErasure runs on a store all that the object sink does by listing.
func ownerAndErasure(t *testing.T, target blobtest.Target) {
	if _, lists := target.Store.(blob.Lister); !lists {
		t.Skip("the store cannot list")
	}
	newSink := func() *object.Sink {
		sink, err := object.New(object.Config{Store: target.Store, Prefix: "in", Key: "{doc_id}/{rev}"})
		require.NoError(t, err)
		return sink
	}
	isEmpty := func() bool {
		isEmpty, err := newSink().IsEmpty(t.Context())
		require.NoError(t, err)
		return isEmpty
	}
	require.True(t, isEmpty())
	batch := testsql.Batch(`{"_id":"a é"}`, `{"_id":"a é/b"}`)
	require.NoError(t, newSink().Write(t.Context(), batch))
	require.False(t, isEmpty())

	other := testsql.Batch(`{"_id":"c"}`)
	other.Changes[0].Origin = "other"
	require.ErrorContains(t, newSink().Write(t.Context(), other), `belong to the origin "db"`)

	for i := range batch.Changes {
		erasure, err := newSink().Erase(t.Context(), batch.Changes[i:i+1])
		require.NoError(t, err)
		require.Equal(t, 1, erasure.Objects)
		require.Len(t, erasure.Unreachable, 1, "only an earlier template is out of reach")
	}
	require.True(t, isEmpty())
}
