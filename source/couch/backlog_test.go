package couch_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

func TestBacklogCountsFromTheCheckpoint(t *testing.T) {
	t.Parallel()
	checkpoints := checkpoint.NewMemory()
	discard := couchflow.SinkFunc(func(context.Context, couchflow.Batch) error { return nil })
	newPipeline := func(source couchflow.Source) *couchflow.Pipeline {
		p, err := couchflow.New("job", couchflow.WithSource(source), couchflow.WithSink(discard), couchflow.WithCheckpoints(checkpoints))
		require.NoError(t, err)
		return p
	}
	newSource := func(db *testenv.Couch) *couch.Source {
		source, err := couch.New(couch.Config{URL: db.URL})
		require.NoError(t, err)
		return source
	}
	db := testenv.RealCouch(t)
	p := newPipeline(newSource(db))
	requireBacklog := func(want int) {
		t.Helper()
		count, err := p.Backlog(t.Context())
		require.NoError(t, err)
		require.EqualValues(t, want, count)
	}

	db.Fill("doc", 30)
	requireBacklog(30)
	require.NoError(t, p.CatchUp(t.Context()))
	requireBacklog(0)
	db.Fill("later", 7)
	requireBacklog(7)

	_, err := newPipeline(newSource(testenv.RealCouch(t))).Backlog(t.Context())
	require.ErrorIs(t, err, couchflow.ErrSourceChanged)
	_, err = newPipeline(struct{ couchflow.Source }{newSource(db)}).Backlog(t.Context())
	require.ErrorIs(t, err, errors.ErrUnsupported)

	require.NoError(t, p.Reset(t.Context()))
	requireBacklog(37)
}
