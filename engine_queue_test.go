package couchflow_test

import (
	"bytes"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

func sized(id string, size int) couchflow.Change {
	return couchflow.Change{ID: id, Doc: bytes.Repeat([]byte("1"), size)}
}

func TestBatchesAreCutByBytesAndAnOversizedChangeGoesAlone(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		for i, size := range []int{40, 60, 1, 500, 50, 50} {
			r.log.add(sized(string(rune('a'+i)), size))
		}
		require.NoError(t, r.build(couchflow.WithLimits(couchflow.Limits{MaxBytes: 100, Concurrency: 1})).CatchUp(t.Context()))
		require.Equal(t, []string{"a@1 b@2", "c@3", "d@4", "e@5 f@6"}, r.writes())
	})
}

func TestPartialBatchGoesOnTimeAndBeforeTheCheckpointMoves(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a", "b")
		r.start(couchflow.WithLimits(couchflow.Limits{MaxChanges: 4, MaxWait: 5 * time.Second}))
		pass(3 * time.Second)
		r.log.put("c")
		pass(1999 * time.Millisecond)
		require.Empty(t, r.writes())
		require.Empty(t, r.position())

		pass(time.Millisecond)
		require.Equal(t, []string{"a@1 b@2 c@3"}, r.writes())
		require.Equal(t, "3", r.position())

		r.log.put("d", "e", "f", "g")
		synctest.Wait()
		require.Len(t, r.writes(), 2, "a full batch does not wait")
	})
}

func TestFullBudgetAndCatchingUpFlushPartialBatches(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(205)
		began := time.Now()
		p := r.build(couchflow.WithMemoryBudget(20<<10), couchflow.WithLimits(couchflow.Limits{MaxChanges: 1000, MaxWait: time.Hour}))
		require.NoError(t, p.CatchUp(t.Context()))
		require.Zero(t, time.Since(began))
		require.Len(t, r.stored.Changes(), 205)
	})
}

func TestLaterChangeReplacesOneThatWaits(t *testing.T) {
	for _, tt := range []struct {
		name  string
		every bool
		want  string
	}{
		{"by default", false, "a@3 b@4"},
		{"unless the sink keeps history", true, "a@1 a@2 a@3 b@4"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.log.put("a")
				r.log.add(couchflow.Change{ID: "a", Op: couchflow.Delete})
				r.log.put("a", "b")
				require.NoError(t, r.build(couchflow.WithLimits(couchflow.Limits{EveryChange: tt.every})).CatchUp(t.Context()))
				require.Equal(t, []string{tt.want}, r.writes())
				require.Equal(t, couchflow.Upsert, r.stored.Last("a").Op)
			})
		})
	}
}

func TestLiveRevisionAfterARemovalInOnePageIsStored(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.add(couchflow.Change{ID: "job:1", Op: couchflow.Remove})
		r.log.put("job:1")
		require.NoError(t, r.build().CatchUp(t.Context()))
		require.Contains(t, r.stored.Docs(t), "job:1")
	})
}

func TestWritesRunConcurrentlyButNotForOneDocument(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		release := make(chan struct{})
		r.setFault(blockUntil(release))
		r.start(couchflow.WithLimits(couchflow.Limits{Concurrency: 3}))
		for _, id := range []string{"a", "a", "b", "c", "d"} {
			r.log.put(id)
			synctest.Wait()
		}
		require.Equal(t, []string{"a@1", "b@3", "c@4"}, r.writes())
		close(release)
		synctest.Wait()
		require.Len(t, r.stored.Changes(), 5)
	})
}

func TestSequentialKeepsFeedOrderThroughRetries(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a", "b", "a", "c")
		r.setFault(failing("b", errInjected))
		r.start(couchflow.WithSequential())
		r.setFault(nil)
		pass(time.Second)
		require.Equal(t, []string{"a@1", "b@2", "b@2", "a@3", "c@4"}, r.writes())
	})
}
