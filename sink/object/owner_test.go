package object_test

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/sink/object"
)

// Buckets hold this name for good.
const shopsMarker = "in/.couchflow^owner/_1fdb74d432ad0208-shop"

func TestSecondOriginIsRefusedUntilThePrefixIsHandedOver(t *testing.T) {
	store, cfg := newDirStore(t), object.Config{Prefix: "in"}
	require.NoError(t, store.Put(t.Context(), blob.Object{Key: "in/earlier.json"}))
	first, second := newSink(t, store, cfg), newSink(t, store, cfg)
	require.NoError(t, write(t, first, upsert("shop", "a")))

	deletion := upsert("clinic", "a")
	deletion.Op = couchflow.Delete
	err := write(t, second, deletion)
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	require.Regexp(t, `"shop".*"clinic".*\{origin\}.*AllowMixedOrigins`, err)
	require.ErrorContains(t, err, shopsMarker)
	require.ErrorContains(t, second.Check(couchflow.ContextWithEnv(t.Context(), couchflow.Env{Origin: "clinic"})), shopsMarker)
	require.NoError(t, first.Check(couchflow.ContextWithEnv(t.Context(), couchflow.Env{Origin: "shop"})))
	require.ElementsMatch(t, []string{shopsMarker, "in/a.json", "in/earlier.json"}, testblob.Keys(t, store))

	require.NoError(t, store.Delete(t.Context(), shopsMarker))
	require.NoError(t, write(t, second, deletion))
	require.NoError(t, first.Start(t.Context(), couchflow.Env{}))
	require.ErrorContains(t, write(t, first, upsert("shop", "a")), `belong to the origin "clinic"`)
}

func TestOriginsThatCannotCollideShareAPrefix(t *testing.T) {
	for _, configs := range [][2]object.Config{
		{{Key: "{origin}/{doc_id}"}, {Key: "{origin}/{doc_id}"}},
		{{Key: "{doc_id}.{database}"}, {Key: "{doc_id}.{database}"}},
		{{Key: "one-{doc_id}"}, {Key: "two-{doc_id}"}},
		{{Batch: &object.Batch{}}, {Batch: &object.Batch{}}},
		{{}, {AllowMixedOrigins: true}},
	} {
		store := newDirStore(t)
		require.NoError(t, write(t, newSink(t, store, configs[0]), upsert("one", "a")))
		require.NoError(t, write(t, newSink(t, store, configs[1]), upsert("two", "b")))
		require.Len(t, store.documents(t), 2)
	}
}

func TestJobsThatClaimAtOnceDoNotBothPass(t *testing.T) {
	for _, denied := range []string{"", "delete"} {
		synctest.Test(t, func(t *testing.T) {
			store := newDirStore(t)
			store.denied = denied
			slow, fast := newSink(t, store, object.Config{}), newSink(t, store.Store, object.Config{})
			store.beforePut = func(string) error { // The slow job has just seen no owner.
				store.beforePut = nil
				return write(t, fast, upsert("two", "a"))
			}
			require.ErrorContains(t, write(t, slow, upsert("one", "b")), "at the same moment")
			require.Equal(t, []string{"a.json"}, store.documents(t))

			<-time.After(time.Minute)
			errs := []error{write(t, slow, upsert("one", "b")), write(t, fast, upsert("two", "a"))}
			errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
			require.Len(t, errs, 1)
			require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(errs[0]))
		})
	}
}

func TestExpiredMarkerIsRestored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newDirStore(t)
		sink := newSink(t, store, object.Config{Prefix: "in"})
		require.NoError(t, write(t, sink, upsert("shop", "a")))
		require.NoError(t, store.Delete(t.Context(), shopsMarker))
		<-time.After(time.Minute)
		require.NoError(t, write(t, sink, upsert("shop", "a")))
		require.Contains(t, testblob.Keys(t, store), shopsMarker)
	})
}

func TestAccountWithoutRightsOnTheMarkerKeepsWorking(t *testing.T) {
	for denied, warnings := range map[string]int{"list": 1, "": 0} {
		store := newDirStore(t)
		store.denied = denied
		store.beforePut = func(key string) error {
			if testblob.IsMarker(key) {
				return errDenied
			}
			return nil
		}
		sink := newSink(t, store, object.Config{})
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
		require.Len(t, sink.Warnings(), warnings)
		require.NoError(t, write(t, sink, upsert("one", "a")))
		require.ErrorContains(t, write(t, sink, upsert("two", "a")), "would overwrite each other")
		require.Equal(t, []string{"a.json"}, testblob.Keys(t, store.Store))
	}
}
