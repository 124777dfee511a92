package couchflow_test

import (
	"context"
	"encoding/json"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestNewReportsEveryValidationError(t *testing.T) {
	_, err := couchflow.New("", nil,
		couchflow.WithSink((*rig)(nil)),
		couchflow.WithCheckpoints(checkpoint.NewMemory()), couchflow.WithCheckpoints(checkpoint.NewMemory()),
		couchflow.WithTransformers(nil),
		couchflow.WithConcurrency(0),
		couchflow.WithMemoryBudget(-1),
		couchflow.WithLimits(couchflow.Limits{MaxWait: -1}),
		couchflow.WithDLQOptions(couchflow.DLQOptions{MaxReplays: 1}),
		couchflow.WithPolicy("snk", couchflow.Policy{}),
		couchflow.WithPolicy(couchflow.StageSink, couchflow.Policy{OnRejected: couchflow.ActionDeadLetter, OnFatal: couchflow.ActionSkip, MinBackoff: 2, MaxBackoff: 1}),
		couchflow.WithPolicy(couchflow.StageCheckpoint, couchflow.Policy{OnRejected: couchflow.ActionSkip, OnFatal: "retry"}),
	)
	for _, want := range []string{
		"job id is empty", "an option is nil", "no source",
		"WithSink: the argument is nil", "WithCheckpoints: the option was given twice", "WithTransformers: the argument is nil",
		"WithConcurrency", "WithMemoryBudget", "WithLimits", "WithDLQOptions: needs WithDLQ", `unknown stage "snk"`, "dead_letter needs WithDLQ",
		"OnFatal cannot skip", "above MaxBackoff", "can only halt", `unknown action "retry"`,
	} {
		require.ErrorContains(t, err, want)
	}

	_, err = couchflow.New(job, couchflow.WithSource(newFeedLog(1)), couchflow.WithSink(&rig{}),
		couchflow.WithDLQ(dlq.NewMemory()), couchflow.WithDLQOptions(couchflow.DLQOptions{OmitBodies: true}))
	require.ErrorContains(t, err, "OmitBodies needs a source that can re-read")
	var invalid *couchflow.FieldError
	require.ErrorAs(t, err, &invalid)
	require.Equal(t, "WithDLQOptions", invalid.Field)
}

func TestCatchUpResumesWhereItStopped(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(25)
		require.NoError(t, r.build().CatchUp(t.Context()))
		require.Equal(t, "25", r.position())

		r.log.put("late")
		require.NoError(t, r.build().CatchUp(t.Context()))
		require.Len(t, r.stored.Changes(), 26)
		require.Zero(t, r.log.open)
	})
}

func TestPipelineWithoutStoreRemembersBetweenRuns(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(3)
		p, err := couchflow.New(job, couchflow.WithSource(r.log), couchflow.WithSink(r))
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))
		require.NoError(t, p.CatchUp(t.Context()))
		require.Len(t, r.stored.Changes(), 3)
	})
}

func TestSourceMayKeepItsOwnPosition(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(3)
		source := struct {
			couchflow.Source
			couchflow.CheckpointStore
		}{r.log, r.checkpoints}
		p, err := couchflow.New(job, couchflow.WithSource(source), couchflow.WithSink(r))
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))
		require.Equal(t, "3", r.position())
	})
}

func TestOnlyOneRunAtATime(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p, _ := r.start()
		require.ErrorIs(t, p.CatchUp(t.Context()), couchflow.ErrRunning)
	})
}

func TestStopDrainsWhatWasRead(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(30)
		release := make(chan struct{})
		r.setFault(blockUntil(release))
		p, running := r.start(couchflow.WithLimits(couchflow.Limits{MaxChanges: 4, Concurrency: 1}))
		go func() {
			pass(time.Second)
			if state := p.Status().State; state != couchflow.StateDraining {
				t.Errorf("state is %s", state)
			}
			close(release)
		}()
		require.NoError(t, running.Stop())
		require.Len(t, r.stored.Changes(), 30)
		require.Equal(t, "30", r.position())
		require.Equal(t, couchflow.StateStopped, p.Status().State)
	})
}

func TestStopDuringAnIdlePollReturnsAtOnce(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		_, running := r.start()
		began := time.Now()
		require.NoError(t, running.Stop())
		require.Zero(t, time.Since(began))
	})
}

func TestStopWhileTheSinkBlocksReturnsByTheDeadline(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		_, running := r.start(couchflow.WithDrainTimeout(3*time.Second), couchflow.WithDLQ(r.queue),
			couchflow.WithPolicy(couchflow.StageSink, couchflow.Policy{MaxAttempts: 1, OnFatal: couchflow.ActionDeadLetter}))
		r.setFault(blockUntil(nil))
		r.log.put("b")
		synctest.Wait()

		began := time.Now()
		require.ErrorIs(t, running.Stop(), couchflow.ErrDrainTimeout)
		require.Equal(t, 3*time.Second, time.Since(began))
		require.Equal(t, "1", r.position())
		require.Empty(t, r.deadLetters(), "cancellation is never dead-lettered")
	})
}

func TestCatchUpThatIsCutShortFails(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(100)
		r.log.beforeNext = func(ctx context.Context) error { return waitFor(ctx, time.After(time.Second)) }
		ctx, cancel := context.WithTimeout(t.Context(), 2500*time.Millisecond)
		defer cancel()
		require.ErrorIs(t, r.build().CatchUp(ctx), context.DeadlineExceeded)
		require.Equal(t, "20", r.position())
	})
}

func TestDryRunWritesNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("old")
		require.NoError(t, r.build().CatchUp(t.Context()))
		before, _ := r.checkpoints.Load(t.Context(), job)
		r.log.put("a", "bad", "b")

		forbidden := func(context.Context) error { t.Error("a dry run wrote"); return nil }
		p := r.build(couchflow.WithDryRun(), couchflow.WithDLQ(hookedQueue{r.queue, forbidden}),
			couchflow.WithAfterWrite(func(ctx context.Context, _ couchflow.Change) error { return forbidden(ctx) }),
			couchflow.WithAttachments(handlerFunc(func(ctx context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
				if req.Change.ID == "bad" || !couchflow.EnvFrom(ctx).DryRun {
					return couchflow.Handled{}, couchflow.Reject(errInjected)
				}
				return couchflow.Handled{Change: req.Change, WriteBack: forbidden}, nil
			})))
		require.NoError(t, p.CatchUp(t.Context()))

		after, _ := r.checkpoints.Load(t.Context(), job)
		require.Equal(t, before, after)
		require.Equal(t, []string{"old@1"}, r.writes())
		require.Equal(t, couchflow.Counts{Read: 3, Written: 2, DeadLettered: 1}, p.Status().Counts)
	})
}

// lifeCycle is a sink with the optional methods, to hide behind a wrapper.
type lifeCycle struct {
	couchflow.Sink
	start func(couchflow.Env) error
	check func(context.Context) error
}

func (l lifeCycle) Start(_ context.Context, env couchflow.Env) error { return l.start(env) }
func (l lifeCycle) Check(ctx context.Context) error                  { return l.check(ctx) }
func (lifeCycle) Limits() couchflow.Limits                           { return couchflow.Limits{MaxChanges: 2, Concurrency: 1} }

type wrappedSink struct{ couchflow.Sink }

func (w wrappedSink) Unwrap() couchflow.Sink { return w.Sink }

func TestOptionalInterfacesAreFoundThroughWrappers(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a", "b", "c")
		starts := 0
		sink := lifeCycle{r, func(env couchflow.Env) error {
			require.Equal(t, job, env.Job)
			starts++
			if starts < 3 {
				return errInjected
			}
			return nil
		}, func(ctx context.Context) error {
			require.True(t, couchflow.EnvFrom(ctx).DryRun)
			return errInjected
		}}
		p, err := couchflow.New(job, couchflow.WithSource(r.log), couchflow.WithSink(wrappedSink{wrappedSink{sink}}))
		require.NoError(t, err)

		require.EqualError(t, p.Check(t.Context()), `couchflow: job "orders": sink: injected`)
		require.Zero(t, starts)
		require.NoError(t, p.CatchUp(t.Context()))
		require.Equal(t, 3, starts)
		require.Equal(t, []string{"a@1 b@2", "c@3"}, r.writes())
	})
}

func TestSetUpErrorHaltsUnderEveryPolicy(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		sink := lifeCycle{Sink: r, start: func(couchflow.Env) error { return couchflow.Fatal(errInjected) }}
		p, err := couchflow.New(job, couchflow.WithSource(r.log), couchflow.WithSink(sink), couchflow.WithDLQ(r.queue),
			couchflow.WithPolicy(couchflow.StageSink, couchflow.Policy{OnFatal: couchflow.ActionDeadLetter}))
		require.NoError(t, err)
		require.ErrorIs(t, p.Run(t.Context()), errInjected)
		require.Empty(t, r.deadLetters())
		require.Equal(t, couchflow.StateHalted, p.Status().State)
	})
}

func TestWriteBackAndHookFollowTheSinkAndHoldTheDocument(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		var events []string
		release := make(chan struct{})
		r.setFault(failing("dropped", couchflow.ErrSkip))
		r.log.put("a", "dropped")
		r.start(
			transformer(func(c couchflow.Change) (couchflow.Change, error) { c.Doc = []byte(`{}`); return c, nil }),
			couchflow.WithAttachments(handlerFunc(func(_ context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
				return couchflow.Handled{Change: req.Change, WriteBack: func(context.Context) error {
					events = append(events, "write-back of "+string(req.SourceDoc)+" after @"+r.stored.Last("a").Rev)
					return nil
				}}, nil
			})),
			couchflow.WithAfterWrite(func(ctx context.Context, c couchflow.Change) error {
				events = append(events, "hook for "+string(c.Doc))
				return waitFor(ctx, release)
			}))
		r.log.put("a")
		pass(10 * time.Second)
		require.Equal(t, []string{`write-back of {"_id":"a"} after @1`, "hook for {}"}, events)
		require.Len(t, r.stored.Changes(), 1)
		require.Empty(t, r.position())

		close(release)
		pass(time.Second)
		require.Len(t, events, 4)
		require.Equal(t, "3", r.position())
	})
}

func TestStatus(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(1000)
		r.setFault(always(errInjected))
		p := r.build(couchflow.WithMemoryBudget(16 << 10))
		stages := map[couchflow.Stage]couchflow.StageCounts{couchflow.StageSource: {}, couchflow.StageSink: {}, couchflow.StageCheckpoint: {}}
		require.Equal(t, couchflow.Status{Job: job, State: couchflow.StateIdle, Stages: stages}, p.Status())

		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		go func() { _ = p.Run(ctx) }()
		pass(time.Minute)
		s := p.Status()
		require.Equal(t, couchflow.StateRetrying, s.State)
		require.ErrorIs(t, s.LastError, errInjected)
		text, err := json.Marshal(struct {
			couchflow.Status
			Host string
		}{s, "beside it"})
		require.NoError(t, err)
		require.Contains(t, string(text), errInjected.Error())
		require.Contains(t, string(text), "beside it")
		require.Equal(t, time.Minute, s.CheckpointAge)
		require.Equal(t, 20, s.Pending)
		require.EqualValues(t, 980, s.Backlog)
		require.Zero(t, s.LastProgress)

		r.setFault(nil)
		pass(time.Minute)
		s = p.Status()
		require.Equal(t, couchflow.StateFollowing, s.State)
		require.Equal(t, "1000", s.Position)
		require.EqualValues(t, 1000, s.Counts.Written)
		require.Positive(t, s.Counts.Retries)
		require.Equal(t, s.Counts.Retries, s.Stages[couchflow.StageSink].Errors)
		require.True(t, s.BacklogKnown && s.LastProgress.After(s.LastErrorAt))
		require.Zero(t, s.Backlog+int64(s.Pending+s.PendingBytes)+int64(s.CheckpointAge))
		require.True(t, errors.Is(s.LastError, errInjected), "the last error stays for the record")
	})
}
