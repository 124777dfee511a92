package couchflow_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

type backfillOutcome struct {
	result couchflow.BackfillResult
	err    error
}

// startBackfill backfills all documents on another goroutine.
func startBackfill(ctx context.Context, p *couchflow.Pipeline) <-chan backfillOutcome {
	outcome := make(chan backfillOutcome, 1)
	go func() {
		result, err := p.Backfill(ctx, couchflow.BackfillOptions{})
		outcome <- backfillOutcome{result, err}
	}()
	synctest.Wait()
	return outcome
}

func keysOf(ids ...string) (keys []couchflow.DocKey) {
	for _, id := range ids {
		keys = append(keys, couchflow.DocKey{ID: id})
	}
	return keys
}

func TestBackfillDeliversAllDocumentsOrTheGivenOnes(t *testing.T) {
	runningOrNot(t, func(t *testing.T, r *copyRig, load func(...couchflow.Option) *couchflow.Pipeline) {
		r.db.hidden = "doc19"
		r.table.fault = failing("doc3", couchflow.Reject(errInjected))
		p := load(couchflow.WithDLQ(r.queue))
		r.table.drop(docs(0, 100)...)
		r.db.purge("doc3", "doc150")

		result, err := p.Backfill(t.Context(), couchflow.BackfillOptions{Keys: keysOf("doc1", "doc1", "doc3", "doc19", "doc150")})
		require.NoError(t, err)
		require.Equal(t, couchflow.BackfillResult{Delivered: 1, Removed: 1, NotFound: 2}, result)
		require.Contains(t, r.table.all(), "doc150", "the sink may have the only copy")
		left, err := r.queue.Count(t.Context(), job)
		require.NoError(t, err)
		require.Equal(t, 1, left, "so may the DLQ")

		r.table.edit(func() { r.table.fault = failing("doc4", couchflow.Reject(errInjected)) })
		var last couchflow.Progress
		result, err = p.Backfill(t.Context(), couchflow.BackfillOptions{OnProgress: func(p couchflow.Progress) { last = p }})
		require.NoError(t, err)
		require.Equal(t, couchflow.BackfillResult{Delivered: 186, Removed: 11, DeadLettered: 1}, result)
		require.Equal(t, couchflow.Progress{Phase: "delivering", Done: 198, Total: 198, Resume: last.Resume}, last)
		require.Len(t, r.table.all(), 187)
		require.EqualValues(t, 202, p.Status().Counts.Backfilled)
		require.Nil(t, p.Status().Copy.Backfilling)
	})
}

func TestBackfillDelaysNeitherLiveChangesNorTheCheckpoint(t *testing.T) {
	for name, tt := range map[string]struct {
		option   couchflow.Option
		maxDelay time.Duration
	}{
		"a free slot":      {couchflow.WithLimits(couchflow.Limits{MaxChanges: 5, Concurrency: 2}), time.Second},
		"a single slot":    {couchflow.WithLimits(couchflow.Limits{MaxChanges: 5, Concurrency: 1}), 2 * time.Second},
		"sequential order": {couchflow.WithSequential(), 2 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			withCopy(t, func(t *testing.T, r *copyRig) {
				p, _ := r.start(tt.option, couchflow.WithCheckpointInterval(0))
				r.table.edit(func() { r.table.fault = delayed(time.Second) })
				outcome := startBackfill(t.Context(), p)
				pass(time.Millisecond)

				r.db.put("doc49") // The backfill has queued it, behind 48 others.
				pass(tt.maxDelay)
				require.Equal(t, "201", r.table.all()["doc49"].rev)
				require.Equal(t, "201", r.saved().Position)
				require.NotNil(t, p.Status().Copy.Backfilling)
				require.NoError(t, (<-outcome).err)
				r.requireRightCopy()
			})
		})
	}
}

func TestBackfillDoesNotWaitForBatchesToFill(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		p := r.load(couchflow.WithLimits(couchflow.Limits{MaxWait: time.Hour}))
		began := time.Now()
		require.NoError(t, (<-startBackfill(t.Context(), p)).err)
		require.Zero(t, time.Since(began))
	})
}

func TestBackfillGoesOnWhenARunBeginsAndEnds(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		p := r.load(couchflow.WithLimits(couchflow.Limits{MaxChanges: 10, Concurrency: 1}))
		r.table.drop(docs(0, 200)...)
		r.table.fault = delayed(time.Second)
		outcome := startBackfill(t.Context(), p)
		pass(6 * time.Second)
		require.Equal(t, couchflow.StateStopped, p.Status().State)

		running := testenv.Run(t, p)
		pass(7 * time.Second)
		require.Equal(t, couchflow.StateFollowing, p.Status().State)
		require.NoError(t, running.Stop())
		require.Equal(t, backfillOutcome{result: couchflow.BackfillResult{Delivered: 200}}, <-outcome)
		r.requireRightCopy()
		require.Less(t, r.table.writes(), 200+300, "it did not begin again")
	})
}

func TestBackfillEndsWithTheFailureThatHaltsItsRun(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		p, running := r.start()
		r.table.edit(func() { r.table.fault = always(couchflow.ErrFenced) })
		require.ErrorIs(t, (<-startBackfill(t.Context(), p)).err, couchflow.ErrFenced)
		require.ErrorIs(t, running.Stop(), couchflow.ErrFenced)
		require.Equal(t, r.saved().Epoch, r.saved().Lineage, "no further run has claimed the job")
	})
}

func TestBackfillRefusesASourceThatWasReset(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		p := r.load()
		r.db.instance = "second"
		require.ErrorIs(t, (<-startBackfill(t.Context(), p)).err, couchflow.ErrSourceReset)
		require.Equal(t, 200, r.table.writes())
	})
}

func TestBackfillNeedsASourceThatCanBeReadAgain(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		named := couchflow.BackfillOptions{Keys: []couchflow.DocKey{{Origin: "db", ID: "a"}}}
		_, err := r.build().Backfill(t.Context(), named)
		require.ErrorIs(t, err, errors.ErrUnsupported)

		r.source = rereadable{r.log}
		_, err = r.build().Backfill(t.Context(), couchflow.BackfillOptions{})
		require.ErrorContains(t, err, "cannot list its documents")
		_, err = r.build().Backfill(t.Context(), named)
		require.NoError(t, err)
		require.Equal(t, []string{"a@1"}, r.writes())
	})
}

// heldLease is a Leaser whose lease another process has.
type heldLease struct{}

func (heldLease) Acquire(context.Context, couchflow.Lease) (int64, error) {
	return 0, couchflow.ErrLeaseHeld
}
func (heldLease) Renew(context.Context, couchflow.Lease) error { return couchflow.ErrFenced }

func TestOnlyTheHolderOfTheLeaseBackfills(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		p := r.build(couchflow.WithLease(heldLease{}, time.Minute))
		require.ErrorIs(t, (<-startBackfill(t.Context(), p)).err, couchflow.ErrLeaseHeld)
		require.True(t, r.verify(p, couchflow.VerifyOptions{}).IsClean(), "a report needs no lease")

		testenv.Run(t, p)
		synctest.Wait()
		require.ErrorIs(t, (<-startBackfill(t.Context(), p)).err, couchflow.ErrLeaseHeld)
		require.Equal(t, 200, r.table.writes())
	})
}

func TestReplayOfABackfilledDocumentIsNoRepeat(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		p, _ := r.start(couchflow.WithDLQ(r.queue))
		var mu sync.Mutex
		var ids []int64
		r.table.edit(func() {
			r.table.fault = func(_ context.Context, b couchflow.Batch) error {
				mu.Lock()
				defer mu.Unlock()
				ids = append(ids, b.Changes[0].ResetID)
				if len(ids) == 1 {
					return couchflow.Reject(errors.New("no"))
				}
				return nil
			}
		})
		res, err := p.Backfill(t.Context(), couchflow.BackfillOptions{Keys: []couchflow.DocKey{{ID: "doc1"}}})
		require.NoError(t, err)
		require.EqualValues(t, 1, res.DeadLettered)
		_, err = p.Replay(t.Context())
		require.NoError(t, err)
		require.NotZero(t, ids[1], "the key of the first delivery")
	})
}
