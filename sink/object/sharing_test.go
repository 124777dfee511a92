package object_test

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/sink/object"
)

// startJob starts a sink of its own for a job, as a process would. send stores one change.
func startJob(t *testing.T, store *dirStore, cfg object.Config, env couchflow.Env) (sink *object.Sink, send func(couchflow.Change) error) {
	sink = newSink(t, store, cfg)
	require.NoError(t, sink.Start(t.Context(), env))
	return sink, func(c couchflow.Change) error {
		return sink.Write(couchflow.ContextWithEnv(t.Context(), env), couchflow.Batch{Changes: []couchflow.Change{c}})
	}
}

func TestJobsWithDifferentFiltersLeaveEachOthersObjects(t *testing.T) {
	skipped := &couchflow.BatchError{Failed: map[int]error{0: couchflow.ErrSkip}}
	for _, cfg := range []object.Config{{}, {Key: "{origin}/{doc_id}"}, {AllowMixedOrigins: true}} {
		synctest.Test(t, func(t *testing.T) {
			var logs testenv.Buffer
			store := newDirStore(t)
			env := couchflow.Env{Job: "quotes", Origin: "db", Logger: slog.New(slog.NewTextHandler(&logs, nil))}
			sink, quotes := startJob(t, store, cfg, env)
			require.Empty(t, sink.Warnings())
			require.NoError(t, quotes(unmatched("order")))

			_, orders := startJob(t, store, cfg, couchflow.Env{Job: "orders", Origin: "db"})
			require.NoError(t, orders(upsert("db", "order")))
			require.Equal(t, skipped, quotes(unmatched("order")))
			require.Equal(t, skipped, quotes(unmatched("order")))
			require.Len(t, store.documents(t), 1)
			require.Equal(t, 1, strings.Count(logs.String(), "other jobs write"))

			restarted, _ := startJob(t, store, cfg, env)
			require.Len(t, restarted.Warnings(), 1)

			env.Unmatched = couchflow.RemoveUnmatched
			restarted, insisting := startJob(t, store, cfg, env)
			require.Empty(t, restarted.Warnings())
			require.NoError(t, insisting(unmatched("order")))
			require.Empty(t, store.documents(t))

			require.NoError(t, orders(upsert("db", "order")))
			for _, key := range testblob.Keys(t, store) {
				if strings.Contains(logs.String(), key) {
					require.NoError(t, store.Delete(t.Context(), key))
				}
			}
			<-time.After(time.Second)
			require.NoError(t, quotes(unmatched("order")), "the marker that the log names was deleted")
			require.Empty(t, store.documents(t))
		})
	}
}

func TestJobOfAnotherPlaceOrOriginDoesNotKeepUnmatchedObjects(t *testing.T) {
	for origin, cfg := range map[string]object.Config{"db": {Key: "{job_id}-{doc_id}"}, "other": {AllowMixedOrigins: true}} {
		store := newDirStore(t)
		_, orders := startJob(t, store, cfg, couchflow.Env{Job: "orders"})
		_, quotes := startJob(t, store, cfg, couchflow.Env{Job: "quotes"})
		require.NoError(t, orders(upsert(origin, "order")))
		require.NoError(t, quotes(upsert("db", "quote")))
		require.NoError(t, quotes(unmatched("quote")))
		require.Len(t, store.documents(t), 1)
	}
}
