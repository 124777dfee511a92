package couchflow_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/sink/sinktest"
	"github.com/couchflow/couchflow/sink/stream"
)

type limited struct {
	couchflow.Sink
	limits couchflow.Limits
}

func (l limited) Limits() couchflow.Limits { return l.limits }

func fanOut(t *testing.T, sinks ...couchflow.Sink) couchflow.Sink {
	sink, err := couchflow.FanOut(sinks...)
	require.NoError(t, err)
	return sink
}

func TestFanOutConformance(t *testing.T) {
	sinktest.Run(t, func(t *testing.T) sinktest.Target {
		lines := &testenv.Lines{}
		log, err := stream.New(stream.Config{Writer: lines})
		require.NoError(t, err)
		return sinktest.Target{Sink: fanOut(t, &testenv.Recorder{}, limited{log, couchflow.Limits{MaxChanges: 2}}), Lookup: lines.Lookup, SeparatesOrigins: true}
	})
}

func TestFanOutHoldsEachSinkToItsLimits(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		var running, most atomic.Int32
		single, history := &rig{fault: func(context.Context, couchflow.Batch) error {
			defer running.Add(-1)
			if now := running.Add(1); now > most.Load() {
				most.Store(now)
			}
			<-time.After(time.Second)
			return nil
		}}, &rig{}
		sink := fanOut(t, limited{single, couchflow.Limits{MaxChanges: 1, Concurrency: 2, MaxWait: time.Minute}},
			limited{history, couchflow.Limits{MaxBytes: 35, EveryChange: true, MaxWait: time.Second}}, r)
		require.Equal(t, couchflow.Limits{MaxChanges: 8, MaxBytes: 4 << 20, MaxWait: time.Second, Concurrency: 2, EveryChange: true}, sink.(couchflow.Limiter).Limits())

		r.log.put("a", "a", "b", "c", "d")
		p, err := couchflow.New(job, couchflow.WithSource(r.log), couchflow.WithSink(sink))
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))
		require.ElementsMatch(t, []string{"a@2", "b@3", "c@4", "d@5"}, single.writes())
		require.EqualValues(t, 2, most.Load())
		require.Equal(t, []string{"a@1 a@2 b@3", "c@4 d@5"}, history.writes())
		require.Less(t, history.batches[0].Number, history.batches[1].Number)
		require.Equal(t, []string{"a@2 b@3 c@4 d@5"}, r.writes())
	})
}

func TestFanOutGetsThroughARateLimitOrASlowSink(t *testing.T) {
	var mu sync.Mutex
	used := map[int64]int{}
	for name, fault := range map[string]couchflow.SinkFunc{
		"30 a second": func(context.Context, couchflow.Batch) error {
			mu.Lock()
			defer mu.Unlock()
			used[time.Now().Unix()]++
			if used[time.Now().Unix()] > 30 {
				return couchflow.RetryAfter(errInjected, time.Second)
			}
			return nil
		},
		"a minute each": func(ctx context.Context, _ couchflow.Batch) error { return waitFor(ctx, time.After(time.Minute)) },
	} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.log.pageSize = 1000
			r.log.fill(1000)
			r.setFault(fault)
			p, err := couchflow.New(job, couchflow.WithSource(r.log),
				couchflow.WithSink(fanOut(t, &testenv.Recorder{}, limited{r, couchflow.Limits{MaxChanges: 1, Concurrency: 20}})))
			require.NoError(t, err)
			ctx, cancel := context.WithTimeout(t.Context(), 3*time.Hour)
			defer cancel()
			require.NoError(t, p.CatchUp(ctx), name)
			require.Len(t, r.stored.Changes(), 1000, "%s: none is stored twice", name)
		})
	}
}

func TestFanOutReportsTheMostSevereFailure(t *testing.T) {
	rejected, fatal := couchflow.Reject(errInjected), couchflow.Fatal(errInjected)
	panics := func(context.Context, couchflow.Batch) error { panic("boom") }
	for _, tt := range []struct {
		a, b couchflow.SinkFunc
		want string
	}{
		{always(nil), always(nil), "stored"},
		{always(nil), always(couchflow.ErrSkip), "stored"},
		{failing("a", couchflow.ErrSkip), always(couchflow.ErrSkip), "skipped"},
		{always(couchflow.ErrSkip), failing("a", rejected), "rejected"},
		{always(nil), always(rejected), "rejected"},
		{always(rejected), failing("a", errInjected), "transient"},
		{failing("a", rejected), always(errInjected), "transient"},
		{always(errInjected), failing("a", fatal), "fatal"},
		{always(rejected), always(fatal), "fatal"},
		{always(nil), panics, "fatal"},
		{always(nil), always(&couchflow.BatchError{}), "fatal"},
	} {
		for _, sink := range []couchflow.Sink{fanOut(t, tt.a, tt.b), fanOut(t, tt.b, tt.a)} {
			err := sink.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{{ID: "a"}}})
			if failed, ok := errors.AsType[*couchflow.BatchError](err); ok {
				err = failed.Failed[0]
			}
			got := string(couchflow.ClassOf(err))
			if err == nil {
				got = "stored"
			} else if errors.Is(err, couchflow.ErrSkip) {
				got = "skipped"
			}
			require.Equal(t, tt.want, got)
		}
	}
}

func TestFanOutHoldsTheCheckpointUntilEverySinkHasAChange(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		started := false
		picky := &rig{fault: func(_ context.Context, b couchflow.Batch) error {
			for _, c := range b.Changes {
				if c.ID == "doc4" {
					return couchflow.Reject(errInjected)
				}
			}
			return nil
		}}
		r.log.fill(6)
		r.setFault(always(errInjected))
		p, err := couchflow.New(job, couchflow.WithSource(r.log), couchflow.WithCheckpoints(r.checkpoints), couchflow.WithDLQ(r.queue),
			couchflow.WithSink(fanOut(t, r, lifeCycle{Sink: picky, start: func(couchflow.Env) error { started = true; return nil }})))
		require.NoError(t, err)
		testenv.Run(t, p)
		synctest.Wait()
		require.True(t, started)
		require.Empty(t, r.position())
		require.Empty(t, r.deadLetters())

		r.setFault(nil)
		pass(time.Minute)
		require.Equal(t, "6", r.position())
		require.Len(t, r.stored.Docs(t), 6)
		require.Len(t, picky.stored.Docs(t), 5)
		require.Equal(t, "sink 2 of the fan-out: injected", r.deadLetters()[0].Cause)
	})
}

func TestFanOutFailuresTouchOnlyTheChangesAtFault(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		singly := couchflow.Limits{MaxChanges: 1, Concurrency: 1}
		batch := couchflow.Batch{Number: 1, Changes: []couchflow.Change{{ID: "a", Rev: "1"}, {ID: "b", Rev: "2"}, {ID: "a", Rev: "3"}}}
		failures := func(sinks ...couchflow.Sink) []int {
			var failed *couchflow.BatchError
			require.ErrorAs(t, fanOut(t, sinks...).Write(t.Context(), batch), &failed)
			return slices.Sorted(maps.Keys(failed.Failed))
		}
		history := &rig{fault: failing("a", errInjected)}
		require.Equal(t, []int{0, 2}, failures(limited{history, couchflow.Limits{MaxChanges: 1, EveryChange: true}}))
		require.Equal(t, []string{"a@1", "b@2"}, history.writes(), "a@3 does not overtake a@1")

		require.Equal(t, []int{0, 2}, failures(&rig{fault: failing("a", couchflow.Reject(errInjected))}), "a@1 was stored no more than a@3")

		r.setFault(func(_ context.Context, b couchflow.Batch) error {
			return map[string]error{"b": errInjected}[b.Changes[0].ID]
		})
		require.Equal(t, []int{1}, failures(limited{r, singly}), "the share behind it is still tried")

		busy := limited{couchflow.SinkFunc(always(couchflow.RetryAfter(errInjected, time.Second))), singly}
		err := fanOut(t, busy, couchflow.SinkFunc(rejectAll)).Write(t.Context(), batch)
		require.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(err), "the batch must be split to get anywhere")
	})
}

func TestFanOutHidesNoChangeOfASharedSource(t *testing.T) {
	var batch couchflow.Batch
	for _, name := range []string{"a1", "b1", "a2", "c1", "b2", "a3"} {
		batch.Changes = append(batch.Changes, couchflow.Change{ID: name[:1], Rev: name[1:]})
	}
	for name, tt := range map[string]struct {
		shared bool
		fails  string
		want   []string
		failed []int
	}{
		"another source gives only the last":       {want: []string{"c1b2a3"}},
		"a batch still has a document once":        {shared: true, want: []string{"a1b1", "a2c1b2", "a3"}},
		"none overtakes one that must be repeated": {shared: true, fails: "a2", want: []string{"a1b1", "a2c1b2"}, failed: []int{2, 5}},
	} {
		t.Run(name, func(t *testing.T) {
			var got []string
			latest := couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
				var failed couchflow.BatchError
				var names string
				for i, c := range b.Changes {
					names += c.ID + c.Rev
					if c.ID+c.Rev == tt.fails {
						failed.Add(i, errInjected)
					}
				}
				got = append(got, names)
				return failed.Err()
			})
			history := limited{couchflow.SinkFunc(func(context.Context, couchflow.Batch) error { return nil }), couchflow.Limits{EveryChange: true}}
			err := fanOut(t, history, latest).Write(couchflow.ContextWithEnv(t.Context(), couchflow.Env{Shared: tt.shared}), batch)
			require.Equal(t, tt.want, got)
			if tt.failed == nil {
				require.NoError(t, err)
				return
			}
			var failed *couchflow.BatchError
			require.ErrorAs(t, err, &failed)
			require.Equal(t, tt.failed, slices.Sorted(maps.Keys(failed.Failed)))
		})
	}
}
