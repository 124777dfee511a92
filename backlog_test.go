package couchflow_test

import (
	"bytes"
	"context"
	"fmt"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

var copyBody = transformer(func(c couchflow.Change) (couchflow.Change, error) {
	c.Doc = bytes.Clone(c.Doc)
	return c, nil
})

func TestLargeDocumentThatKeepsFailingLetsOthersFlow(t *testing.T) {
	failWholeBatch := func(_ context.Context, b couchflow.Batch) error {
		if b.Changes[0].ID == "large" {
			return errInjected
		}
		return nil
	}
	faults := map[string]func(context.Context, couchflow.Batch) error{"alone": failing("large", errInjected), "as a batch": failWholeBatch}
	for name, fault := range faults {
		for _, mebibytes := range []int{5, 40} {
			t.Run(fmt.Sprintf("%s, %d MiB", name, mebibytes), func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					r.log.add(sized("large", mebibytes<<20))
					r.setFault(fault)
					p, _ := r.start(copyBody, couchflow.WithDLQ(r.queue))
					for i := range 2000 {
						r.log.add(sized(strconv.Itoa(i), 20_000))
					}
					pass(time.Minute)
					require.Len(t, r.stored.Changes(), 2000)
					require.Empty(t, r.position())
					require.Greater(t, p.Status().PendingBytes, 2*mebibytes<<20, "the status shows all that is held")

					r.setFault(nil)
					pass(time.Minute)
					require.Equal(t, "2001", r.position())
					require.Zero(t, p.Status().PendingBytes)
				})
			})
		}
	}
}

func (r *rig) putLetters(n int) {
	letters := make([]couchflow.DeadLetter, n)
	for i := range letters {
		change := couchflow.Change{ID: "old" + strconv.Itoa(i), Origin: "db", Doc: []byte(`{}`)}
		letters[i] = couchflow.DeadLetter{Job: job, Change: change, Original: &change, Stage: couchflow.StageSink}
	}
	require.NoError(r.t, r.queue.Put(r.t.Context(), letters))
}

func TestManyDeadLettersHoldNeitherTheCheckpointNorAStop(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.putLetters(50_000)
		slowLookup := couchflow.WithTransformers(couchflow.TransformerFunc(func(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
			return c, waitFor(ctx, time.After(20*time.Millisecond))
		}))
		p, running := r.start(slowLookup, couchflow.WithDLQ(r.queue))
		for i := range 2 {
			r.log.put("live")
			pass(3 * time.Second)
			require.Equal(t, strconv.Itoa(i+1), r.position())
		}

		began := time.Now()
		require.NoError(t, running.Stop())
		require.Less(t, time.Since(began), 100*time.Millisecond)

		left, err := r.queue.Count(t.Context(), job)
		require.NoError(t, err)
		replayed := len(r.stored.Changes()) - 2
		require.Greater(t, replayed, 4000)
		require.Equal(t, 50_000-replayed, left, "what was not delivered stays in the queue")
		require.Zero(t, p.Status().Pending)
	})
}

func TestReplayThatKeepsFailingHoldsNeitherTheCheckpointNorAStop(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.putLetters(1)
		r.setFault(failing("old0", errInjected))
		p, running := r.start(couchflow.WithDLQ(r.queue))
		r.log.put("live")
		pass(time.Minute)
		require.Equal(t, "1", r.position())

		replayed := make(chan error)
		go func() {
			_, err := p.Replay(t.Context())
			replayed <- err
		}()
		synctest.Wait()
		began := time.Now()
		require.NoError(t, running.Stop())
		require.Zero(t, time.Since(began))
		require.ErrorIs(t, <-replayed, couchflow.ErrNotRunning)
		require.Len(t, r.letters(), 1)
	})
}

func TestReplayFillsLargeBatchesWithoutWaiting(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.putLetters(6000)
		r.start(couchflow.WithDLQ(r.queue), couchflow.WithLimits(couchflow.Limits{MaxChanges: 2000, MaxWait: time.Hour}))
		require.Len(t, r.stored.Changes(), 6000)
	})
}

func TestLiveChangeDoesNotWaitBehindAParkedReplay(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.putLetters(2)
		failsForEver, breaksConstraint := r.letters()[0].Change.ID, r.letters()[1].Change.ID
		r.setFault(func(_ context.Context, b couchflow.Batch) error {
			var failed couchflow.BatchError
			for i, c := range b.Changes {
				switch isReplay := c.Rev == ""; {
				case c.ID == failsForEver:
					failed.Add(i, errInjected)
				case isReplay:
					failed.Add(i, couchflow.Constraint(errInjected))
				}
			}
			return failed.Err()
		})
		_, running := r.start(couchflow.WithDLQ(r.queue))
		r.log.put(breaksConstraint)
		pass(time.Minute)
		require.Equal(t, "1", r.position())
		require.NoError(t, running.Stop())
	})
}
