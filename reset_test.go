package couchflow_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
)

// lastResetID returns that of the change that the sink was given last.
func (r *rig) lastResetID() int64 { return r.batches[len(r.batches)-1].Changes[0].ResetID }

func TestResetIDOutlivesAHaltInTheFirstPageUnlessTheSourceIsReplaced(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		r.setFault(always(couchflow.Fatal(errInjected)))
		haltAt := func(instance string) int64 {
			pass(time.Second)
			r.source = identified{r.log, couchflow.Identity{Feed: "db", Instance: instance}}
			require.ErrorIs(t, r.build().CatchUp(t.Context()), errInjected)
			require.Empty(t, r.position())
			return r.lastResetID()
		}
		first := haltAt("old")
		require.Zero(t, first)
		require.Equal(t, first, haltAt("old"))
		second := haltAt("new")
		require.NotEqual(t, first, second)
		require.Equal(t, second, haltAt("new"))
	})
}

func TestResetIDOfAStartOverIsSavedBeforeItIsUsed(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		r.source = identified{r.log, couchflow.Identity{Feed: "db", Instance: "old"}}
		require.NoError(t, r.build().CatchUp(t.Context()))
		first := r.lastResetID()

		var saved couchflow.Checkpoint
		r.setFault(func(ctx context.Context, _ couchflow.Batch) (err error) {
			saved, err = r.checkpoints.Load(ctx, job)
			return err
		})
		r.source = identified{r.log, couchflow.Identity{Feed: "db", Instance: "new"}}
		require.NoError(t, r.build(couchflow.WithStartOver()).CatchUp(t.Context()))
		require.NotEqual(t, first, r.lastResetID())
		require.Equal(t, saved.ResetID, r.lastResetID())
	})
}

func TestResetIDChangesWithAResetAndNotWithALostCheckpoint(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		catchUp := func() int64 {
			pass(time.Second)
			require.NoError(t, r.build().CatchUp(t.Context()))
			return r.lastResetID()
		}
		require.Zero(t, catchUp())
		r.checkpoints = checkpoint.NewMemory()
		require.Zero(t, catchUp())

		saved, err := r.checkpoints.Load(t.Context(), job)
		require.NoError(t, err)
		saved.Position, saved.FromBeginning = "", true
		require.NoError(t, r.checkpoints.Save(t.Context(), saved))
		require.NotZero(t, catchUp())
	})
}
