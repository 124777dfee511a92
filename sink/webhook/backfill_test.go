package webhook_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process"
	"github.com/couchflow/couchflow/sink/object"
	"github.com/couchflow/couchflow/sink/webhook"
	"github.com/couchflow/couchflow/source/couch"
)

func TestEachBackfillHasNewKeys(t *testing.T) {
	t.Parallel()
	db := testenv.RealCouch(t)
	db.Fill("doc", 5)
	for _, isBatch := range []bool{false, true} {
		s := serve(t, nil)
		p := newPipeline(t, couch.Config{URL: db.URL}, webhook.Config{URL: s.url, Batch: isBatch})
		require.NoError(t, p.CatchUp(t.Context()))
		for range 2 {
			result, err := p.Backfill(t.Context(), couchflow.BackfillOptions{})
			require.NoError(t, err)
			require.Equal(t, couchflow.BackfillResult{Delivered: 5}, result)
		}
		require.Len(t, s.keys(), 15)
		require.Equal(t, 15, distinct(s.keys()))
	}
}

func TestNewSettingsWaitForABackfill(t *testing.T) {
	t.Parallel()
	db, s := testenv.RealCouch(t), serve(t, nil)
	db.Fill("doc", 5)
	checkpoints := couchflow.WithCheckpoints(checkpoint.NewMemory())
	catchUp := func(cfg webhook.Config, opts ...couchflow.Option) *couchflow.Pipeline {
		p := newPipeline(t, couch.Config{URL: db.URL}, cfg, append(opts, checkpoints)...)
		require.NoError(t, p.CatchUp(t.Context()))
		return p
	}
	catchUp(webhook.Config{URL: s.url + "/v1/{doc_id}"})
	p := catchUp(webhook.Config{URL: s.url + "/v1/{doc_id}", Username: "new", Password: "login"})
	require.Empty(t, p.Status().Copy.NeedsBackfill)

	moved := webhook.Config{URL: s.url + "/v2/{doc_id}"}
	p = catchUp(moved)
	require.NotEmpty(t, p.Status().Copy.NeedsBackfill)
	require.Len(t, s.all(), 5, "nothing is sent again unasked")
	_, err := p.Backfill(t.Context(), couchflow.BackfillOptions{})
	require.NoError(t, err)
	require.Len(t, s.all(), 10)
	require.Empty(t, catchUp(moved).Status().Copy.NeedsBackfill)

	require.NotEmpty(t, catchUp(moved, couchflow.WithTransformers(process.Drop("n"))).Status().Copy.NeedsBackfill)
	require.Len(t, s.all(), 10)
}

func TestAWebhookNeverPassesAsClean(t *testing.T) {
	t.Parallel()
	db, root := testenv.RealCouch(t), t.TempDir()
	db.Fill("doc", 5)
	hook := newSink(t, webhook.Config{URL: serve(t, nil).url + "/{doc_id}"})
	alone, _ := testsql.MemoryPipeline(t, db.URL, hook)
	_, err := alone.Verify(t.Context(), couchflow.VerifyOptions{})
	require.ErrorIs(t, err, errors.ErrUnsupported)

	store, err := fileblob.New(fileblob.Config{Root: root})
	require.NoError(t, err)
	objects, err := object.New(object.Config{Store: store})
	require.NoError(t, err)
	both, err := couchflow.FanOut(objects, hook)
	require.NoError(t, err)
	p, _ := testsql.MemoryPipeline(t, db.URL, both)
	require.NoError(t, p.CatchUp(t.Context()))
	lost := filepath.Join(root, "doc1.json")
	require.NoError(t, os.Remove(lost))

	v, err := p.Verify(t.Context(), couchflow.VerifyOptions{Repair: true})
	require.NoError(t, err)
	require.Equal(t, [3]int64{5, 1, 1}, [3]int64{v.Checked, v.Missing, v.Repaired})
	require.FileExists(t, lost)
	require.Len(t, v.Unchecked, 1)
	require.Contains(t, v.Unchecked[0], "sink 2")
	require.False(t, v.IsClean())
}
