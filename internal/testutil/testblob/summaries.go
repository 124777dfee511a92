package testblob

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/blobtest"
	"github.com/couchflow/couchflow/internal/objects/blobprefix"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/object"
)

// Summaries tests that objects are verified from the listing of a [blob.MetadataLister].
// newTarget is as in [Faults].
func Summaries(t *testing.T, newTarget func(*testing.T, *Gate) blobtest.Target) {
	for name, test := range map[string]func(*testing.T, *Gate, blob.Store){
		"a true copy costs no request for each object": verifiesFromListing,
		"a listing tells what reading would":           listsAsReadingWould,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			gate := &Gate{}
			test(t, gate, newTarget(t, gate).Store)
		})
	}
}

func verifiesFromListing(t *testing.T, gate *Gate, store blob.Store) {
	const total = 30
	source := testenv.FakeCouch(t)
	source.Fill("doc", total)
	sink, err := object.New(object.Config{Store: store, OnDelete: object.Tombstone})
	require.NoError(t, err)
	p, _ := testsql.MemoryPipeline(t, source.URL, sink)
	require.NoError(t, p.CatchUp(t.Context()))
	source.Delete("doc0")
	require.NoError(t, p.CatchUp(t.Context()))
	// objectRequests verifies the copy, and returns how many of its requests named an object.
	objectRequests := func() int64 {
		var requests atomic.Int64
		gate.set(func(_ int64, r *http.Request) int {
			if strings.HasSuffix(r.URL.Path, ".json") {
				requests.Add(1)
			}
			return 0
		})
		v, err := p.Verify(t.Context(), couchflow.VerifyOptions{})
		require.NoError(t, err)
		require.True(t, v.IsClean())
		require.Equal(t, [3]int64{total, 1, 0}, [3]int64{v.Checked, v.Intended.SoftDeleted, v.WithoutRevision})
		return requests.Load()
	}
	require.Zero(t, objectRequests())
	require.Less(t, gate.requests.Load(), int64(total/3))

	// The first release stored no metadata.
	plant(t, store, "doc1.json", source.Docs()["doc1"].Body, nil)
	require.EqualValues(t, 1, objectRequests())
	_, err = p.Backfill(t.Context(), couchflow.BackfillOptions{})
	require.NoError(t, err)
	require.Zero(t, objectRequests())
}

func plant(t *testing.T, store blob.Store, key, content string, metadata map[string]string) {
	require.NoError(t, store.Put(t.Context(), blob.Object{Key: key, Body: strings.NewReader(content), Metadata: metadata}))
}

// A plainStore has only the methods that a verification cannot do without.
type plainStore struct {
	blob.Store
	blob.Lister
	blob.Getter
}

// A readRecorder notes the keys that are read from a store.
type readRecorder struct {
	blob.Store
	mu   sync.Mutex
	keys []string
}

func (r *readRecorder) Unwrap() blob.Store { return r.Store }

func (r *readRecorder) Get(ctx context.Context, key string) (io.ReadCloser, blob.Info, error) {
	r.mu.Lock()
	r.keys = append(r.keys, key)
	r.mu.Unlock()
	return r.Store.(blob.Getter).Get(ctx, key)
}

func listsAsReadingWould(t *testing.T, _ *Gate, store blob.Store) {
	newSink := func(store blob.Store) *object.Sink {
		sink, err := object.New(object.Config{Store: store, OnDelete: object.Tombstone, AllowMixedOrigins: true, Sanitize: true})
		require.NoError(t, err)
		return sink
	}
	recorder := &readRecorder{Store: store}
	sink := newSink(recorder)
	write := func(origin string, op couchflow.Op, id, body string) {
		change := couchflow.Change{ID: id, Rev: "1-a", Origin: origin, Op: op, Doc: []byte(body)}
		require.NoError(t, sink.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{change}}))
	}
	bodyOf := func(id, rev string) string { return fmt.Sprintf(`{"_id":%q,"_rev":%q}`, id, rev) }
	metadataOf := func(key string) map[string]string {
		info, err := store.Stat(t.Context(), key)
		require.NoError(t, err)
		return info.Metadata
	}

	for _, id := range []string{"same", "a:b", "é +&=", "edited", "emptied", "replaced"} {
		write("db", couchflow.Upsert, id, bodyOf(id, "1-a"))
	}
	const oddRev = " 2-é\r\n&rev=3 "
	longRev := strings.Repeat("9", 3000)
	write("db", couchflow.Upsert, "odd", bodyOf("odd", oddRev))
	write("db", couchflow.Upsert, "long", bodyOf("long", longRev))
	write("db", couchflow.Upsert, "bare", `{"n":1}`)
	write("db", couchflow.Upsert, "text", "no JSON")
	write("db", couchflow.Delete, "deleted", "")
	write("other", couchflow.Upsert, "theirs", bodyOf("theirs", "1-a"))
	plant(t, store, "edited.json", bodyOf("edited", "2-b"), metadataOf("edited.json"))
	plant(t, store, "emptied.json", "", metadataOf("emptied.json"))
	plant(t, store, "replaced.json", bodyOf("replaced", "3-c"), nil)
	plant(t, store, "copy.json", bodyOf("same", "1-a"), metadataOf("same.json"))
	plant(t, store, "file.json", "{}", map[string]string{blobprefix.MetaUploadedAt: ReleasedTime})

	list := func(sink *object.Sink) (docs []string) {
		ctx := couchflow.ContextWithEnv(t.Context(), couchflow.Env{Origin: "db"})
		for doc, err := range sink.List(ctx, couchflow.DepthRevisions) {
			require.NoError(t, err)
			docs = append(docs, fmt.Sprintf("%s@%s %t", doc.Key.ID, doc.Rev, doc.IsSoftDeleted))
		}
		return docs
	}
	listed := list(sink)
	require.ElementsMatch(t, list(newSink(plainStore{store, store.(blob.Lister), store.(blob.Getter)})), listed)
	require.Subset(t, listed, []string{
		"same@1-a false", "a:b@1-a false", "odd@" + oddRev + " false", "bare@ false", "deleted@1-a true", "edited@2-b false", "emptied@malformed false",
	})
	slices.Sort(recorder.keys)
	require.Equal(t, []string{"edited.json", "emptied.json", "long.json", "replaced.json", "text.json"}, recorder.keys)
}
