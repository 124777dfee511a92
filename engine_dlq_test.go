package couchflow_test

import (
	"context"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
)

// unreadable is a source of the origin "db" that rejects every document it is asked for again.
type unreadable struct{ rereadable }

func (unreadable) Reread(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
	return c, couchflow.Reject(errInjected)
}

func (unreadable) Origin() (string, couchflow.Keyspace) { return "db", couchflow.Keyspace{} }

func TestFailedReplayTakesTheBodyOutOfADeadLetterUnlessItMayBeTheLastCopy(t *testing.T) {
	for origin, keepsBody := range map[string]bool{"db": false, "another": true} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.source = unreadable{rereadable{r.log}}
			old := couchflow.Change{ID: "a", Origin: origin, Doc: []byte(`{"name":"Jane"}`), Attachments: []couchflow.Attachment{{Name: "jane.png"}}}
			require.NoError(t, r.queue.Put(t.Context(), []couchflow.DeadLetter{{Job: job, Change: old, Stage: couchflow.StageTransform}}))
			require.NoError(t, r.build(couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))

			want := couchflow.Change{ID: "a", Origin: origin}
			if keepsBody {
				want = old
			}
			require.Equal(t, want, r.deadLetters()[0].Change)
			require.Equal(t, 1, r.deadLetters()[0].Replays)
		})
	}
}

func TestDeadLetterOfATransformerHasTheBodyOnlyIfTheSourceCannotReadItAgain(t *testing.T) {
	eachSource(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		rejects := transformer(func(c couchflow.Change) (couchflow.Change, error) { return c, errInjected })
		require.NoError(t, r.build(rejects, couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))

		_, rereads := r.source.(couchflow.Rereader)
		require.Equal(t, rereads, r.deadLetters()[0].Change.Doc == nil)
		require.Equal(t, rereads, r.deadLetters()[0].Original == nil)
	})
}

var rejectAll = always(couchflow.Reject(errInjected))

// eachSource runs a test with a source that can re-read, and one that cannot.
func eachSource(t *testing.T, test func(*testing.T, *rig)) {
	t.Run("stored copy", func(t *testing.T) { inBubble(t, test) })
	t.Run("re-read", func(t *testing.T) {
		inBubble(t, func(t *testing.T, r *rig) {
			r.source = rereadable{r.log}
			test(t, r)
		})
	})
}

var wrapInArray = transformer(func(c couchflow.Change) (couchflow.Change, error) {
	c.Doc = []byte("[" + string(c.Doc) + "]")
	return c, nil
})

func TestDeadLetterHoldsWhatTheStageSawAndReplaysFromTheStart(t *testing.T) {
	eachSource(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		r.setFault(rejectAll)
		require.NoError(t, r.build(wrapInArray, couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))

		want := couchflow.DeadLetter{
			Job: job, Change: couchflow.Change{ID: "a", Rev: "1", Origin: "db", Doc: []byte(`[{"_id":"a"}]`)},
			Stage: couchflow.StageSink, Class: couchflow.ClassRejected, Cause: "injected", Attempts: 1,
			Lineage: time.Now().UnixMicro(), FailedAt: time.Now().UTC(),
		}
		if _, rereads := r.source.(couchflow.Rereader); !rereads {
			want.Original = &r.log.all()[0]
		}
		require.Equal(t, []couchflow.DeadLetter{want}, r.deadLetters())

		r.setFault(nil)
		p := r.build(wrapInArray, couchflow.WithDLQ(r.queue))
		require.NoError(t, p.CatchUp(t.Context()))
		require.Equal(t, want.Change, r.stored.Last("a"))
		require.Empty(t, r.deadLetters())
		require.Equal(t, couchflow.Counts{Replayed: 1, Written: 1}, p.Status().Counts)
		require.Zero(t, p.Status().DeadLetters)
	})
}

func TestReplayNeverBringsBackAnOlderChange(t *testing.T) {
	eachSource(t, func(t *testing.T, r *rig) {
		r.log.put("updated", "deleted")
		r.setFault(rejectAll)
		p, _ := r.start(couchflow.WithDLQ(r.queue))
		require.Len(t, r.deadLetters(), 2)

		release := make(chan struct{})
		r.setFault(blockUntil(release))
		r.log.put("updated")
		r.log.add(couchflow.Change{ID: "deleted", Op: couchflow.Delete})
		synctest.Wait()
		time.AfterFunc(time.Second, func() { close(release) })
		_, err := p.Replay(t.Context())
		require.NoError(t, err)

		require.Len(t, r.stored.Changes(), 2)
		require.Equal(t, "3", r.stored.Last("updated").Rev)
		require.Equal(t, couchflow.Delete, r.stored.Last("deleted").Op)
		require.Empty(t, r.deadLetters())
	})
}

func TestReplayOnRequest(t *testing.T) {
	eachSource(t, func(t *testing.T, r *rig) {
		r.log.fill(600)
		r.setFault(rejectAll)
		p, running := r.start(couchflow.WithDLQ(r.queue), couchflow.WithMemoryBudget(64<<10))
		pass(time.Second)
		require.Equal(t, 600, p.Status().DeadLetters)

		r.setFault(failing("doc7", couchflow.Reject(errInjected)))
		result, err := p.Replay(t.Context(), couchflow.DocKey{Origin: "db", ID: "doc1"}, couchflow.DocKey{Origin: "db", ID: "unknown"})
		require.NoError(t, err)
		require.Equal(t, couchflow.ReplayResult{Resolved: 1}, result)

		result, err = p.Replay(t.Context())
		require.NoError(t, err)
		require.Equal(t, couchflow.ReplayResult{Resolved: 598, Failed: 1}, result)
		require.Equal(t, 1, p.Status().DeadLetters)
		require.Equal(t, 1, r.deadLetters()[0].Replays)

		require.NoError(t, running.Stop())
		r.log.put("later")
		r.setFault(nil)
		result, err = p.Replay(t.Context())
		require.NoError(t, err)
		require.Equal(t, couchflow.ReplayResult{Resolved: 1}, result, "a replay needs no run")
		require.Empty(t, r.deadLetters())
		require.Len(t, r.stored.Changes(), 600, "and reads no feed")
	})
}

func TestReplayEndsWithTheRun(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		r.setFault(rejectAll)
		p, _ := r.start(couchflow.WithDLQ(r.queue))
		r.setFault(always(couchflow.Fatal(errInjected)))
		_, err := p.Replay(t.Context())
		require.ErrorIs(t, err, couchflow.ErrNotRunning)
		require.Len(t, r.deadLetters(), 1)
	})
}

func TestReplayAtStartCanBeLimited(t *testing.T) {
	for _, tt := range []struct {
		options couchflow.DLQOptions
		writes  int
	}{
		{couchflow.DLQOptions{}, 5},
		{couchflow.DLQOptions{MaxReplays: 2}, 3},
		{couchflow.DLQOptions{NoReplayAtStart: true}, 1},
	} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.log.put("a")
			r.setFault(rejectAll)
			for range 5 {
				require.NoError(t, r.build(couchflow.WithDLQ(r.queue), couchflow.WithDLQOptions(tt.options)).CatchUp(t.Context()))
			}
			require.Len(t, r.writes(), tt.writes)
			require.Len(t, r.deadLetters(), 1)
		})
	}
}

func TestBodiesCanBeKeptOutOfTheQueue(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.source = rereadable{r.log}
		r.log.put("a")
		r.setFault(rejectAll)
		require.NoError(t, r.build(couchflow.WithDLQ(r.queue), couchflow.WithDLQOptions(couchflow.DLQOptions{OmitBodies: true})).CatchUp(t.Context()))
		require.Nil(t, r.deadLetters()[0].Change.Doc)
		require.Nil(t, r.deadLetters()[0].Original)
	})
}

func TestLaterSkipClosesTheEntryBeforeTheCheckpointPasses(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		gate := make(chan struct{}, 1)
		gate <- struct{}{}
		r.log.put("a")
		r.setFault(rejectAll)
		r.start(couchflow.WithDLQ(hookedQueue{r.queue, func(ctx context.Context) error { return waitFor(ctx, gate) }}))
		r.setFault(always(couchflow.ErrSkip))
		r.log.put("a")
		pass(10 * time.Second)
		require.Equal(t, "1", r.position())

		close(gate)
		pass(time.Second)
		require.Empty(t, r.deadLetters())
		require.Equal(t, "2", r.position())
	})
}

func TestLastingFailureOfTheQueueHalts(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		r.setFault(rejectAll)
		err := r.build(couchflow.WithDLQ(hookedQueue{r.queue, func(context.Context) error { return errInjected }})).Run(t.Context())
		require.EqualError(t, err, `couchflow: job "orders": dlq: attempt 30: injected`)
		require.Empty(t, r.position())
	})
}

func TestNothingIsReplayedFromASourceThatWasReset(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		r.setFault(rejectAll)
		require.NoError(t, r.build(couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))

		r.setFault(nil)
		r.source = rereadable{newFeedLog(10)}
		require.ErrorIs(t, r.build(couchflow.WithDLQ(r.queue)).Run(t.Context()), couchflow.ErrSourceReset)
		require.Empty(t, r.stored.Changes())
		require.Len(t, r.deadLetters(), 1)
	})
}

func TestAReplayWithoutARunRefusesASourceThatWasRestored(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.source = rereadable{r.log}
		r.log.put("a")
		r.log.put("a")
		r.setFault(rejectAll)
		require.NoError(t, r.build(couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))

		r.setFault(nil)
		r.log.changes = r.log.changes[:1]
		_, err := r.build(couchflow.WithDLQ(r.queue)).Replay(t.Context())
		require.Empty(t, r.stored.Changes())
		require.Equal(t, "2", r.deadLetters()[0].Change.Rev, "the dead letter is all that is left of that revision")
		require.ErrorIs(t, err, couchflow.ErrSourceReset)
	})
}

func TestDocumentThatIsGoneIsRemovedUnlessTheSourceMayHaveBeenReplaced(t *testing.T) {
	for name, replace := range map[string]func(*rig){
		"purged":          nil,
		"started over":    func(r *rig) { r.source = rereadable{newFeedLog(10)} },
		"checkpoint lost": func(r *rig) { r.checkpoints = checkpoint.NewMemory() },
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.source = rereadable{r.log}
				r.log.put("a")
				r.setFault(rejectAll)
				require.NoError(t, r.build(couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))

				r.setFault(nil)
				r.log.changes[0].ID = "other"
				pass(time.Second)
				if replace != nil {
					replace(r)
				}
				for range 2 {
					require.NoError(t, r.build(couchflow.WithDLQ(r.queue), couchflow.WithStartOver()).CatchUp(t.Context()))
				}
				if replace == nil {
					require.Equal(t, couchflow.Remove, r.stored.Last("a").Op)
					require.Empty(t, r.deadLetters())
					return
				}
				require.Zero(t, r.stored.Last("a"))
				require.JSONEq(t, `{"_id":"a"}`, string(r.deadLetters()[0].Change.Doc))
			})
		})
	}
}

func TestReplayKeepsADocumentWhenTheReaderHasNotYetNoticedAReset(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.source = rereadable{r.log}
		r.log.put("a")
		r.setFault(rejectAll)
		p, _ := r.start(couchflow.WithDLQ(r.queue))
		r.setFault(nil)
		r.log.changes = nil

		result, err := p.Replay(t.Context())
		require.NoError(t, err)
		require.Equal(t, couchflow.ReplayResult{Failed: 1}, result)
		require.Empty(t, r.stored.Changes())
	})
}

func TestDeadLetterOfAnotherProcessNeverRollsItsDocumentBack(t *testing.T) {
	eachSource(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		_, running := r.start(couchflow.WithDLQ(r.queue))
		old := r.log.all()[0]
		require.NoError(t, r.queue.Put(t.Context(), []couchflow.DeadLetter{{Job: job, Change: old, Original: &old, Stage: couchflow.StageSink}}))
		r.log.put("a")
		synctest.Wait()
		require.NoError(t, running.Stop())
		require.Empty(t, r.deadLetters())

		require.NoError(t, r.build(couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))
		require.Equal(t, "2", r.stored.Last("a").Rev)
	})
}

func (r *rig) putDeadLetters(n int) {
	deadLetters := make([]couchflow.DeadLetter, n)
	for i := range deadLetters {
		change := couchflow.Change{ID: "old" + strconv.Itoa(i), Origin: "db", Doc: []byte(`{}`)}
		deadLetters[i] = couchflow.DeadLetter{Job: job, Change: change, Original: &change, Stage: couchflow.StageSink}
	}
	require.NoError(r.t, r.queue.Put(r.t.Context(), deadLetters))
}

func TestManyDeadLettersHoldNeitherTheCheckpointNorAStop(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.putDeadLetters(50_000)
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
		require.Greater(t, replayed, 2000, "replays have half of the concurrency")
		require.Equal(t, 50_000-replayed, left, "what was not delivered stays in the queue")
		require.Zero(t, p.Status().Pending)
	})
}

func TestReplayThatKeepsFailingHoldsNeitherTheCheckpointNorAStop(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.putDeadLetters(1)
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
		require.Len(t, r.deadLetters(), 1)
	})
}

func TestReplayFillsLargeBatchesWithoutWaiting(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.putDeadLetters(6000)
		r.start(couchflow.WithDLQ(r.queue), couchflow.WithLimits(couchflow.Limits{MaxChanges: 2000, MaxWait: time.Hour}))
		require.Len(t, r.stored.Changes(), 6000)
	})
}

func TestLiveChangeDoesNotWaitBehindAParkedReplay(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.putDeadLetters(2)
		failsForEver, breaksConstraint := r.deadLetters()[0].Change.ID, r.deadLetters()[1].Change.ID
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
