package couchflow_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func TestFailureTable(t *testing.T) {
	const retried, halted, deadLettered, skipped = "retried", "halted", "dead-lettered", "skipped"
	for _, tt := range []struct {
		name   string
		err    error
		policy couchflow.Policy
		noDLQ  bool
		want   string
	}{
		{name: "an unclassified error is retried without end", err: errInjected, want: retried},
		{name: "attempts that run out halt", err: errInjected, policy: couchflow.Policy{MaxAttempts: 3}, want: halted},
		{name: "or dead-letter", err: errInjected, policy: couchflow.Policy{MaxAttempts: 3, OnFatal: couchflow.ActionDeadLetter}, want: deadLettered},
		{name: "a cancellation is never dead-lettered", err: context.Canceled, policy: couchflow.Policy{MaxAttempts: 3, OnFatal: couchflow.ActionDeadLetter}, want: halted},
		{name: "a rejection is dead-lettered", err: couchflow.Reject(errInjected), want: deadLettered},
		{name: "a rejection halts without a DLQ", err: couchflow.Reject(errInjected), noDLQ: true, want: halted},
		{name: "a rejection can halt", err: couchflow.Reject(errInjected), policy: couchflow.Policy{OnRejected: couchflow.ActionHalt}, want: halted},
		{name: "a rejection can be skipped", err: couchflow.Reject(errInjected), policy: couchflow.Policy{OnRejected: couchflow.ActionSkip}, want: skipped},
		{name: "a fatal error halts", err: couchflow.Fatal(errInjected), want: halted},
		{name: "a fatal error can dead-letter", err: couchflow.Fatal(errInjected), policy: couchflow.Policy{OnFatal: couchflow.ActionDeadLetter}, want: deadLettered},
		{name: "the outer class wins", err: couchflow.Transient(fmt.Errorf("x: %w", couchflow.Fatal(errInjected))), want: retried},
	} {
		for form, fault := range map[string]func(context.Context, couchflow.Batch) error{"whole": always(tt.err), "named": failing("a", tt.err)} {
			t.Run(tt.name+"/"+form, func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					r.log.put("a")
					r.setFault(fault)
					opts := []couchflow.Option{couchflow.WithPolicy(couchflow.StageSink, tt.policy)}
					if !tt.noDLQ {
						opts = append(opts, couchflow.WithDLQ(r.queue))
					}
					p, running := r.start(opts...)
					pass(time.Hour)

					s := p.Status()
					require.Equal(t, tt.want == retried, s.State == couchflow.StateRetrying)
					require.Equal(t, tt.want == deadLettered, len(r.deadLetters()) == 1)
					require.Equal(t, tt.want == skipped, s.Counts.Skipped == 1)
					require.Equal(t, tt.want == deadLettered || tt.want == skipped, r.position() == "1")
					if tt.want != retried {
						require.Len(t, r.writes(), max(tt.policy.MaxAttempts, 1))
					}
					if tt.want == halted {
						failure, ok := errors.AsType[*couchflow.Error](running.Wait())
						require.True(t, ok)
						require.Equal(t, []any{job, couchflow.StageSink, "a"}, []any{failure.Job, failure.Stage, failure.Doc.ID})
						require.Equal(t, couchflow.ClassOf(tt.err), couchflow.ClassOf(failure))
					}
				})
			})
		}
	}
}

func TestRejectedBatchIsSplitToFindTheBadChanges(t *testing.T) {
	for _, tt := range []struct {
		name               string
		bad                func(n int) bool
		deadLetters, limit int
	}{
		{"one", func(n int) bool { return n == 37 }, 1, 12},
		{"one in a hundred", func(n int) bool { return n%100 == 37 }, 5, 60},
		{"every other", func(n int) bool { return n%2 == 0 }, 250, 520},
		{"nine in ten", func(n int) bool { return n%10 > 0 }, 450, 520},
		{"all", func(int) bool { return true }, 500, 520},
	} {
		t.Run(tt.name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				isBad := func(c couchflow.Change) bool {
					n, _ := strconv.Atoi(strings.TrimPrefix(c.ID, "doc"))
					return tt.bad(n)
				}
				r.log.pageSize = 500
				r.log.fill(500)
				r.setFault(func(_ context.Context, b couchflow.Batch) error {
					if slices.ContainsFunc(b.Changes, isBad) {
						return couchflow.Reject(errInjected)
					}
					return nil
				})
				p := r.build(couchflow.WithDLQ(r.queue))
				err := p.CatchUp(t.Context())
				if tt.deadLetters == 500 {
					require.ErrorIs(t, err, couchflow.ErrAllRejected)
				} else {
					require.NoError(t, err)
				}
				require.Len(t, r.stored.Changes(), 500-tt.deadLetters)
				require.False(t, slices.ContainsFunc(r.stored.Changes(), isBad))
				require.EqualValues(t, tt.deadLetters, p.Status().DeadLetters)
				require.LessOrEqual(t, len(r.writes()), tt.limit)
			})
		})
	}
}

func TestDocumentThatKeepsFailingLetsOthersPassAndYieldsToItsNextChange(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setFault(failing("a", errInjected))
		r.log.put("a", "b")
		r.start(couchflow.WithLimits(couchflow.Limits{Concurrency: 1}))
		pass(time.Hour)
		r.log.put("c", "a")
		synctest.Wait()
		require.Equal(t, "b@2 c@3", describe(r.stored.Changes()))

		r.setFault(nil)
		pass(time.Minute)
		require.Equal(t, "b@2 c@3 a@4", describe(r.stored.Changes()))
	})
}

func TestBatchThatFailsWholeKeepsItsNumber(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a", "b")
		r.setFault(always(errInjected))
		r.start()
		r.setFault(nil)
		pass(time.Second)
		require.Len(t, r.batches, 2)
		require.Equal(t, r.batches[0], r.batches[1])
	})
}

func TestBackoffIsPositiveCappedAndResetBySuccess(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(15)
		var calls []time.Time
		r.log.beforeNext = func(context.Context) error {
			if calls = append(calls, time.Now()); len(calls) <= 200 || len(calls) == 202 {
				return errInjected
			}
			return nil
		}
		require.NoError(t, r.build().CatchUp(t.Context()))

		distinct := map[time.Duration]bool{}
		for i := range 200 {
			delay := calls[i+1].Sub(calls[i])
			require.True(t, delay >= 50*time.Millisecond && delay <= 30*time.Second, "delay %d is %v", i, delay)
			require.True(t, i < 10 || delay >= 15*time.Second, "delay %d is %v", i, delay)
			distinct[delay] = true
		}
		require.Greater(t, len(distinct), 100, "delays are jittered")
		require.LessOrEqual(t, calls[202].Sub(calls[201]), 100*time.Millisecond)
		require.Equal(t, "10", r.log.opens[len(r.log.opens)-1].Position, "a new feed starts after the last page")
		require.Len(t, r.stored.Changes(), 15)
	})
}

func TestRetryAfterHoldsTheWholeStage(t *testing.T) {
	busy := couchflow.RetryAfter(errInjected, 2*time.Minute)
	for _, fault := range []func(context.Context, couchflow.Batch) error{failing("a", busy), always(busy)} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.log.put("a")
			r.setFault(fault)
			r.start()
			r.setFault(nil)
			r.log.put("b")
			pass(2*time.Minute - 1)
			require.Len(t, r.writes(), 1)
			pass(1)
			require.Len(t, r.stored.Changes(), 2)
		})
	}
}

func TestPartialSuccessCountsOnlyIfItIsAllTheErrorSays(t *testing.T) {
	partial := &couchflow.BatchError{Failed: map[int]error{0: couchflow.ErrSkip}}
	for _, passing := range []error{partial, couchflow.ErrSkip} {
		for err, passes := range map[error]bool{
			fmt.Errorf("sink: %w", errors.Join(passing, nil)): true, errors.Join(passing, errInjected): false, couchflow.Fatal(passing): false,
		} {
			inBubble(t, func(t *testing.T, r *rig) {
				r.log.put("a", "b")
				r.setFault(always(err))
				r.start()
				require.Equal(t, passes, r.position() == "2", err)
			})
		}
	}
}

func TestSourceCanRejectSingleChanges(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a", "unfit", "b")
		r.log.rejected = map[int]error{1: errInjected}
		require.ErrorContains(t, r.build().CatchUp(t.Context()), `source: document "unfit": injected`)
		for range 2 { // The second run replays it.
			require.NoError(t, r.build(couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))
		}
		require.Zero(t, r.stored.Last("unfit"))
		require.Equal(t, []any{couchflow.StageSource, "injected"}, []any{r.deadLetters()[0].Stage, r.deadLetters()[0].Cause})
		require.Equal(t, "3", r.position())
	})
}

func TestOutageOfAStageThatTakesDocumentsSinglyIsNotHammered(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(10_000)
		var calls atomic.Int32
		var mended atomic.Bool
		r.start(transformer(func(c couchflow.Change) (couchflow.Change, error) {
			calls.Add(1)
			if !mended.Load() {
				return c, couchflow.Transient(errInjected)
			}
			return c, nil
		}))
		pass(time.Minute)
		require.Less(t, calls.Load(), int32(1100))
		mended.Store(true)
		pass(2 * time.Second)
		require.Equal(t, "10000", r.position())
	})
}

func TestWriteThatHangsTimesOutAndIsRetried(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		r.setFault(blockUntil(nil))
		p, _ := r.start()
		r.setFault(nil)
		pass(6 * time.Minute)
		require.ErrorContains(t, p.Status().LastError, "no result within 5m0s")
		require.Equal(t, "1", r.position())
	})
}

func TestConstraintIsTriedAgainAfterEarlierChanges(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		release := make(chan struct{})
		r.setFault(func(ctx context.Context, b couchflow.Batch) error {
			switch id := b.Changes[0].ID; {
			case id == "frees":
				return waitFor(ctx, release)
			case id == "hopeless" || r.stored.Last("frees").ID == "":
				return couchflow.Constraint(errInjected)
			}
			return nil
		})
		r.log.put("frees", "needs", "hopeless")
		r.start(couchflow.WithDLQ(r.queue), couchflow.WithLimits(couchflow.Limits{MaxChanges: 1}))
		require.Len(t, r.writes(), 3)
		require.Empty(t, r.deadLetters())

		close(release)
		synctest.Wait()
		require.Len(t, r.writes(), 5)
		require.Equal(t, "frees@1 needs@2", describe(r.stored.Changes()))
		require.Equal(t, "hopeless", r.deadLetters()[0].Change.ID)
	})
}

func TestTransformerFailures(t *testing.T) {
	for _, tt := range []struct {
		name      string
		transform func(couchflow.Change) (couchflow.Change, error)
		halts     bool
		want      string
	}{
		{"an unclassified error rejects", func(c couchflow.Change) (couchflow.Change, error) { return c, errInjected }, false, "injected"},
		{"a panic rejects", func(couchflow.Change) (couchflow.Change, error) { panic("boom") }, false, "panic: boom"},
		{"a nil pointer as the error rejects", func(c couchflow.Change) (couchflow.Change, error) { return c, (*couchflow.Error)(nil) }, false,
			"panic: runtime error: invalid memory address or nil pointer dereference"},
		{"a new id halts", func(c couchflow.Change) (couchflow.Change, error) { c.ID = "b"; return c, nil }, true, "both must be kept"},
		{"Goexit halts", func(c couchflow.Change) (couchflow.Change, error) { runtime.Goexit(); return c, nil }, true, "ended its goroutine"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.log.put("a")
				err := r.build(transformer(tt.transform), couchflow.WithDLQ(r.queue)).CatchUp(t.Context())
				require.Empty(t, r.writes())
				if tt.halts {
					require.ErrorContains(t, err, tt.want)
					require.Empty(t, r.position())
				} else {
					require.NoError(t, err)
					require.Equal(t, tt.want, r.deadLetters()[0].Cause)
				}
			})
		})
	}
}

func TestDriverFaultsHaltWithTheCheckpointHeld(t *testing.T) {
	for want, spoil := range map[string]func(*rig){
		"sink: document \"a\": panic: boom": func(r *rig) { r.setFault(func(context.Context, couchflow.Batch) error { panic("boom") }) },
		"source: panic: boom":               func(r *rig) { r.log.beforeNext = func(context.Context) error { panic("boom") } },
		"names no change":                   func(r *rig) { r.setFault(always(&couchflow.BatchError{})) },
		"index 7 of 1 changes":              func(r *rig) { r.setFault(always(&couchflow.BatchError{Failed: map[int]error{7: errInjected}})) },
		"empty or not UTF-8":                func(r *rig) { r.log.put("\xff") },
	} {
		t.Run(want, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.log.put("a")
				spoil(r)
				require.ErrorContains(t, r.build(couchflow.WithDLQ(r.queue)).Run(t.Context()), want)
				require.Empty(t, r.position())
			})
		})
	}
}

func TestFatalSourceErrorStillDeliversWhatWasRead(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(30)
		r.log.beforeNext = func(context.Context) error {
			if r.log.served == 20 {
				return couchflow.Fatal(errInjected)
			}
			return nil
		}
		r.setFault(func(ctx context.Context, _ couchflow.Batch) error { return waitFor(ctx, time.After(time.Second)) })
		require.ErrorIs(t, r.build().Run(t.Context()), errInjected)
		require.Equal(t, "20", r.position())
	})
}

func TestClassifyingKeepsNilAndTheCause(t *testing.T) {
	for _, mark := range []func(error) error{couchflow.Transient, couchflow.Reject, couchflow.Constraint, couchflow.Fatal} {
		require.NoError(t, mark(nil))
		require.ErrorIs(t, mark(errInjected), errInjected)
		require.EqualError(t, mark(errInjected), "injected")
	}
}

func TestTransformerWhoseLookupIsDownRejectsNothing(t *testing.T) {
	for name, cause := range map[string]error{
		"refused":        &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED},
		"no such host":   &net.DNSError{Err: "no such host", Name: "places", IsNotFound: true},
		"reply cut":      &url.Error{Op: "Get", URL: "http://places/1", Err: io.EOF},
		"bad connection": driver.ErrBadConn,
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				var isDown atomic.Bool
				isDown.Store(true)
				lookup := transformer(func(c couchflow.Change) (couchflow.Change, error) {
					if isDown.Load() {
						return c, fmt.Errorf("look up the place: %w", cause)
					}
					return c, nil
				})
				r.log.fill(200)
				p, _ := r.start(lookup, couchflow.WithDLQ(r.queue))
				pass(time.Minute)
				require.Empty(t, r.deadLetters())
				require.Empty(t, r.position())
				require.Equal(t, couchflow.StateRetrying, p.Status().State)

				isDown.Store(false)
				pass(time.Minute)
				require.Len(t, r.stored.Changes(), 200)
			})
		})
	}
}

func TestTransformerStillRejectsWhatIsTheDocumentsFault(t *testing.T) {
	for name, cause := range map[string]error{
		"nothing found":     sql.ErrNoRows,
		"marked as such":    couchflow.Reject(driver.ErrBadConn),
		"malformed address": &url.Error{Op: "parse", URL: "%", Err: errInjected},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.log.put("a")
				fail := transformer(func(c couchflow.Change) (couchflow.Change, error) { return c, cause })
				require.NoError(t, r.build(fail, couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))
				require.Len(t, r.deadLetters(), 1)
			})
		})
	}
}

// rejectWhere is a transformer that rejects the upserts whose place in the log matches.
func rejectWhere(matches func(place int) bool) couchflow.Option {
	return transformer(func(c couchflow.Change) (couchflow.Change, error) {
		if c.Op == couchflow.Upsert && matches(place(c)) {
			return c, errors.New("the lookup answered 503")
		}
		return c, nil
	})
}

func TestCatchUpFailsWhenEveryDocumentIsRejected(t *testing.T) {
	skip := couchflow.WithPolicy(couchflow.StageTransform, couchflow.Policy{OnRejected: couchflow.ActionSkip})
	for _, tt := range []struct {
		name     string
		rejects  func(place int) bool
		options  []couchflow.Option
		isReport bool
	}{
		{"all", func(int) bool { return true }, nil, true},
		{"all, and skipped", func(int) bool { return true }, []couchflow.Option{skip}, true},
		{"all after a good start", func(place int) bool { return place > 300 }, nil, true},
		{"most", func(place int) bool { return place%50 != 1 }, nil, false},
		{"the last few", func(place int) bool { return place > 950 }, nil, false},
	} {
		t.Run(tt.name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				for i := range 100 {
					for j := range 9 {
						r.log.put(strconv.Itoa(i*10 + j))
					}
					r.log.add(couchflow.Change{ID: "deleted" + strconv.Itoa(i), Op: couchflow.Delete})
				}
				r.setFault(func(ctx context.Context, _ couchflow.Batch) error { return waitFor(ctx, time.After(time.Second)) })
				p := r.build(append(tt.options, rejectWhere(tt.rejects), couchflow.WithDLQ(r.queue))...)
				err := p.CatchUp(t.Context())
				require.Equal(t, "1000", r.position())
				if !tt.isReport {
					require.NoError(t, err)
					require.Empty(t, p.Status().Warnings)
					return
				}
				require.ErrorContains(t, err, "documents in a row")
				require.ErrorContains(t, err, "the lookup answered 503")
				require.ErrorIs(t, err, couchflow.ErrAllRejected)
				require.ErrorIs(t, p.Status().LastError, couchflow.ErrAllRejected)
			})
		})
	}
}

func TestSlowAcceptedDocumentsEndASeriesOfRejections(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(1000)
		mixed := couchflow.TransformerFunc(func(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
			switch n := place(c); {
			case n <= 150 && n%50 == 0:
				return c, waitFor(ctx, time.After(time.Second))
			case n <= 150, n == 1000:
				return c, errInjected
			}
			return c, couchflow.ErrSkip
		})
		require.NoError(t, r.build(couchflow.WithTransformers(mixed), couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))
	})
}

func TestStatusWarnsWhileEveryDocumentIsRejected(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(150)
		r.setFault(rejectAll)
		p, running := r.start(couchflow.WithDLQ(r.queue))
		require.Equal(t, []string{"the stage sink has rejected 150 documents in a row; the last cause: injected"}, p.Status().Warnings)

		r.setFault(nil)
		r.log.put("good")
		pass(time.Second)
		require.Empty(t, p.Status().Warnings)
		require.NoError(t, running.Stop())
	})
}

func TestOldDeadLettersAreReportedOnlyIfNothingElseIsAccepted(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(600)
		catchUp := func() error {
			return r.build(rejectWhere(func(place int) bool { return place <= 600 }), couchflow.WithDLQ(r.queue)).CatchUp(t.Context())
		}
		require.ErrorIs(t, catchUp(), couchflow.ErrAllRejected)
		require.ErrorIs(t, catchUp(), couchflow.ErrAllRejected)
		r.log.put("good")
		require.NoError(t, catchUp())
	})
}

func TestSourceThatRejectsEveryChangeIsReported(t *testing.T) {
	for rejectedOfTen, isReport := range map[int]bool{9: false, 10: true} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.log.rejected = map[int]error{}
			for i := range rejectedOfTen {
				r.log.rejected[i] = errInjected
			}
			r.log.fill(500)
			err := r.build(couchflow.WithDLQ(r.queue)).CatchUp(t.Context())
			require.Equal(t, isReport, errors.Is(err, couchflow.ErrAllRejected), err)
		})
	}
}

func TestDrainTimeoutKeepsTheCause(t *testing.T) {
	var calls atomic.Int32
	failThenHang := func(ctx context.Context, _ couchflow.Batch) error {
		if calls.Add(1) == 1 {
			return errInjected
		}
		return waitFor[struct{}](ctx, nil)
	}
	brokenQueue := func(r *rig) couchflow.Option {
		return couchflow.WithDLQ(hookedQueue{r.queue, func(context.Context) error { return errInjected }})
	}
	for _, tt := range []struct {
		name  string
		fault func(context.Context, couchflow.Batch) error
		queue func(*rig) couchflow.Option
	}{
		{"one document fails", failing("a", errInjected), nil},
		{"the batch fails", always(errInjected), nil},
		{"the retry hangs", failThenHang, nil},
		{"the queue fails", rejectAll, brokenQueue},
	} {
		t.Run(tt.name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.log.put("a")
				r.setFault(tt.fault)
				var options []couchflow.Option
				if tt.queue != nil {
					options = append(options, tt.queue(r))
				}
				p, running := r.start(options...)
				err := running.Stop()
				require.ErrorIs(t, err, couchflow.ErrDrainTimeout)
				require.ErrorIs(t, err, errInjected)
				require.ErrorIs(t, p.Status().LastError, errInjected)
				require.Equal(t, couchflow.StateStopped, p.Status().State)
				require.Equal(t, 1, strings.Count(err.Error(), "couchflow: "), err)
			})
		})
	}
}

func TestWhetherAnAbsentSourceHaltsDependsOnEarlierRuns(t *testing.T) {
	const outage = time.Hour
	for _, tt := range []struct {
		name               string
		cause              error
		hasRun, startsOver bool
		// haltsAfter is the least time until the job halts, or outage if it outlasts that.
		haltsAfter time.Duration
	}{
		{"a proxy's reply at first set-up halts at once", couchflow.ErrNotSource, false, false, 0},
		{"a proxy's reply later is an outage", couchflow.ErrNotSource, true, false, outage},
		{"a missing database at first set-up halts at once", couchflow.ErrSourceMissing, false, true, 0},
		{"a missing database later halts after the longest backoff", couchflow.ErrSourceMissing, true, false, 30 * time.Second},
		{"a job that may start over waits for its database", couchflow.ErrSourceMissing, true, true, outage},
	} {
		t.Run(tt.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				source := newFeedLog(10)
				source.fill(1)
				options := []couchflow.Option{
					couchflow.WithSource(source), couchflow.WithSink(&testenv.Recorder{}), couchflow.WithCheckpoints(checkpoint.NewMemory()),
				}
				if tt.startsOver {
					options = append(options, couchflow.WithStartOver())
				}
				catchUp := func() error {
					p, err := couchflow.New(job, options...)
					require.NoError(t, err)
					return p.CatchUp(t.Context())
				}
				if tt.hasRun {
					require.NoError(t, catchUp())
				}

				began := time.Now()
				source.beforeNext = func(context.Context) error {
					if time.Since(began) < outage {
						return fmt.Errorf("read the feed: %w", tt.cause)
					}
					return nil
				}
				err := catchUp()
				require.GreaterOrEqual(t, time.Since(began), tt.haltsAfter)
				require.LessOrEqual(t, time.Since(began), 3*tt.haltsAfter)
				if tt.haltsAfter == outage {
					require.NoError(t, err)
					return
				}
				require.ErrorIs(t, err, tt.cause)
				require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
			})
		})
	}
}

func TestMissingSourceGetsItsGraceAgainAfterAnotherOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := newFeedLog(1)
		source.fill(2)
		results := []error{nil, couchflow.ErrSourceMissing}
		for range 20 { // Their delays add up to minutes.
			results = append(results, errors.New("connection refused"))
		}
		results = append(results, couchflow.ErrSourceMissing, nil)
		source.beforeNext = func(context.Context) error {
			result := results[0]
			results = results[1:]
			return result
		}
		p, err := couchflow.New(job, couchflow.WithSource(source), couchflow.WithSink(&testenv.Recorder{}))
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))
		require.Empty(t, results)
	})
}
