package couchflow_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
)

func TestCheckpointAdvancesWhenAFilterMatchesNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(10_000)
		p, _ := r.start(transformer(func(c couchflow.Change) (couchflow.Change, error) { return c, couchflow.ErrSkip }))
		pass(time.Second)
		require.Equal(t, "10000", r.position())
		require.Empty(t, r.writes())
		require.EqualValues(t, 10_000, p.Status().Counts.Skipped)
	})
}

func TestSavesAreSpacedByTheInterval(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		saves := 0
		r.checkpoints = hookedStore{r.checkpoints, func(context.Context, couchflow.Checkpoint) error { saves++; return nil }}
		r.start(couchflow.WithCheckpointInterval(5 * time.Second))
		saves = 0
		for range 100 {
			r.log.put("a")
			pass(100 * time.Millisecond)
		}
		pass(time.Hour)
		require.Equal(t, 2, saves)
		require.Equal(t, "100", r.position())
	})
}

func TestEpochRisesEvenWhenTheCheckpointIsLost(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		run := func() couchflow.Batch {
			r.log.put("a")
			require.NoError(t, r.build().CatchUp(t.Context()))
			return r.batches[len(r.batches)-1]
		}
		first, sameInstant := run(), run()
		require.Greater(t, sameInstant.Epoch, first.Epoch)

		r.checkpoints = checkpoint.NewMemory()
		pass(time.Millisecond)
		afterLoss := run()
		require.Greater(t, afterLoss.Epoch, sameInstant.Epoch)
		require.EqualValues(t, 1, afterLoss.Number)
		saved, _ := r.checkpoints.Load(t.Context(), job)
		saved.Notes = ""
		require.Equal(t, couchflow.Checkpoint{Job: job, Position: "3", Lineage: afterLoss.Epoch, Epoch: afterLoss.Epoch, SavedAt: time.Now().UTC()}, saved)
	})
}

func TestLaterRunTurnsAwayAnEarlierOne(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		_, earlier := r.start()
		r.start()
		r.log.put("a")
		require.ErrorIs(t, earlier.Wait(), couchflow.ErrFenced)
	})
}

func TestRunWithTheWrongSourceLeavesAHealthyOneAlone(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		r.source = identified{r.log, couchflow.Identity{Feed: "right"}}
		r.start()
		r.source = identified{r.log, couchflow.Identity{Feed: "wrong"}}
		require.ErrorIs(t, r.build().Run(t.Context()), couchflow.ErrSourceChanged)
		r.log.put("b")
		pass(time.Second)
		require.Equal(t, "2", r.position())
	})
}

func TestLastingFailureOfTheStoreHalts(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		r.checkpoints = hookedStore{r.checkpoints, func(_ context.Context, c couchflow.Checkpoint) error {
			if c.Position != "" {
				return errInjected
			}
			return nil
		}}
		err := r.build().Run(t.Context())
		require.EqualError(t, err, `couchflow: job "orders": checkpoint: attempt 30: injected`)
		require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
		require.ErrorIs(t, r.build().CatchUp(t.Context()), errInjected, "an unsaved checkpoint is no success")
	})
}

type unreadableStore struct{ couchflow.CheckpointStore }

func (unreadableStore) Load(context.Context, string) (couchflow.Checkpoint, error) {
	return couchflow.Checkpoint{}, fmt.Errorf("file: %w", couchflow.ErrStateDamaged)
}

func TestUnreadableCheckpointIsNotTakenForNone(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.checkpoints = unreadableStore{r.checkpoints}
		require.ErrorIs(t, r.build(couchflow.WithStartOver()).Run(t.Context()), couchflow.ErrStateDamaged)
		require.Empty(t, r.log.opens)
	})
}

type identified struct {
	*feedLog
	identity couchflow.Identity
}

func (s identified) Identify(context.Context) (couchflow.Identity, error) { return s.identity, nil }

func TestCheckpointOfAnotherSource(t *testing.T) {
	original := couchflow.Identity{Feed: "db", Instance: "1"}
	for _, tt := range []struct {
		name     string
		identity couchflow.Identity
		changes  int
		want     error
	}{
		{"another filter", couchflow.Identity{Feed: "db?channels=a", Instance: "1"}, 9, couchflow.ErrSourceChanged},
		{"a recreated database", couchflow.Identity{Feed: "db", Instance: "2"}, 9, couchflow.ErrSourceReset},
		{"a position past the end", original, 3, couchflow.ErrSourceReset},
	} {
		t.Run(tt.name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.log.fill(5)
				r.source = identified{r.log, original}
				require.NoError(t, r.build().CatchUp(t.Context()))

				other := newFeedLog(10)
				other.fill(tt.changes)
				r.source = identified{other, tt.identity}
				require.ErrorIs(t, r.build().Run(t.Context()), tt.want)
				require.Equal(t, "5", r.position())

				// Stopped before its first page, a job that started over must do so again.
				other.beforeNext = func(ctx context.Context) error { return waitFor[struct{}](ctx, nil) }
				_, running := r.start(couchflow.WithStartOver())
				require.NoError(t, running.Stop())
				other.beforeNext = nil
				require.NoError(t, r.build().CatchUp(t.Context()))
				require.True(t, other.opens[0].FromBeginning && other.opens[1].FromBeginning)
				require.Len(t, r.stored.Changes(), 5+tt.changes)
				saved, _ := r.checkpoints.Load(t.Context(), job)
				require.Equal(t, []any{tt.identity.Feed, tt.identity.Instance, false}, []any{saved.Feed, saved.Instance, saved.FromBeginning})
			})
		})
	}
}

func TestSlowDocumentDelaysOnlyItselfAndTheCheckpoint(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(5000)
		release := make(chan struct{})
		r.start(couchflow.WithMemoryBudget(64<<10), couchflow.WithTransformers(couchflow.TransformerFunc(
			func(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
				if c.ID == "doc15" {
					return c, waitFor(ctx, release)
				}
				return c, nil
			})))
		pass(time.Second)
		require.Len(t, r.stored.Changes(), 4999)
		require.Equal(t, "10", r.position())

		close(release)
		synctest.Wait()
		pass(time.Second)
		require.Equal(t, "5000", r.position())
	})
}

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
