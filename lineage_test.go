package couchflow_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

// lastLineage returns that of the change that the sink was given last.
func (r *rig) lastLineage() int64 { return r.batches[len(r.batches)-1].Changes[0].Lineage }

func TestLineageOutlivesAHaltInTheFirstPageUnlessTheSourceIsReplaced(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		r.setFault(always(couchflow.Fatal(errInjected)))
		haltAt := func(instance string) int64 {
			pass(time.Second)
			r.source = identified{r.log, couchflow.Identity{Feed: "db", Instance: instance}}
			require.ErrorIs(t, r.build().CatchUp(t.Context()), errInjected)
			require.Empty(t, r.position())
			return r.lastLineage()
		}
		first := haltAt("old")
		require.NotZero(t, first)
		require.Equal(t, first, haltAt("old"))
		second := haltAt("new")
		require.NotEqual(t, first, second)
		require.Equal(t, second, haltAt("new"))
	})
}

func TestLineageOfAStartOverIsSavedBeforeItIsUsed(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		r.source = identified{r.log, couchflow.Identity{Feed: "db", Instance: "old"}}
		require.NoError(t, r.build().CatchUp(t.Context()))
		first := r.lastLineage()

		var saved couchflow.Checkpoint
		r.setFault(func(ctx context.Context, _ couchflow.Batch) (err error) {
			saved, err = r.checkpoints.Load(ctx, job)
			return err
		})
		r.source = identified{r.log, couchflow.Identity{Feed: "db", Instance: "new"}}
		require.NoError(t, r.build(couchflow.WithStartOver()).CatchUp(t.Context()))
		require.NotEqual(t, first, r.lastLineage())
		require.Equal(t, saved.Lineage, r.lastLineage())
	})
}

func TestChangesOfASharedSourceHaveNoLineage(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		p, err := couchflow.New(job, couchflow.WithSource(&sharedLog{feedLog: r.log, CheckpointStore: r.checkpoints}), couchflow.WithSink(r))
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))
		require.Zero(t, r.lastLineage())
	})
}
