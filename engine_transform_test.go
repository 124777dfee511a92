package couchflow_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/process"
)

// A mirror is a sink that says that it mirrors.
type mirror struct {
	testenv.Recorder
	cannotTellIfEmpty bool
}

func (*mirror) Mirrors() bool { return true }

func (m *mirror) IsEmpty(context.Context) (bool, error) {
	if m.cannotTellIfEmpty {
		return false, errors.ErrUnsupported
	}
	return len(m.Changes()) == 0, nil
}

// putKind adds an upsert, which openOrders selects if its kind is "open".
func (l *feedLog) putKind(id, kind string) {
	l.add(couchflow.Change{ID: id, Doc: fmt.Appendf(nil, `{"kind":%q}`, kind)})
}

var openOrders = transformer(func(c couchflow.Change) (couchflow.Change, error) {
	if c.Op == couchflow.Upsert && !bytes.Contains(c.Doc, []byte("open")) {
		return c, couchflow.ErrUnmatched
	}
	return c, nil
})

func (r *rig) buildFor(sink couchflow.Sink, opts ...couchflow.Option) *couchflow.Pipeline {
	p, err := couchflow.New(job, append(opts, couchflow.WithSource(r.source), couchflow.WithSink(sink))...)
	require.NoError(r.t, err)
	return p
}

// catchUpInto runs a new pipeline with the rig's checkpoints.
func (r *rig) catchUpInto(sink couchflow.Sink, opts ...couchflow.Option) {
	require.NoError(r.t, r.buildFor(sink, append(opts, couchflow.WithCheckpoints(r.checkpoints))...).CatchUp(r.t.Context()))
}

// operations describes changes, as in "upsert a, remove a".
func operations(changes []couchflow.Change) string {
	var words []string
	for _, c := range changes {
		words = append(words, c.Op.String()+" "+c.ID)
	}
	return strings.Join(words, ", ")
}

func TestDocumentThatStopsMatching(t *testing.T) {
	const removed, kept = "upsert a, remove a", "upsert a"
	for name, tt := range map[string]struct {
		options             []couchflow.Option
		toMirror, toHistory string
	}{
		"by default":     {nil, removed, kept},
		"kept":           {[]couchflow.Option{couchflow.WithUnmatched(couchflow.KeepUnmatched)}, kept, kept},
		"removed":        {[]couchflow.Option{couchflow.WithUnmatched(couchflow.RemoveUnmatched)}, removed, removed},
		"a step ignores": {[]couchflow.Option{couchflow.WithTransformers(process.IgnoreRemovals())}, kept, kept},
	} {
		stopMatching := map[string]func(*feedLog){
			"a transformer": func(l *feedLog) { l.putKind("a", "secret") },
			"the source": func(l *feedLog) {
				l.add(couchflow.Change{ID: "a", Op: couchflow.Remove, Unmatched: true, Doc: []byte(`{"_id":"a","_rev":"2","_removed":true}`)})
			},
		}
		for filter, edit := range stopMatching {
			for _, isFanOut := range []bool{false, true} {
				t.Run(fmt.Sprintf("%s, by %s, fan-out %t", name, filter, isFanOut), func(t *testing.T) {
					current, history := &mirror{}, &testenv.Recorder{}
					sinks := []couchflow.Sink{current, history}
					if isFanOut {
						sinks = []couchflow.Sink{fanOut(t, history, current)}
					}
					for _, sink := range sinks {
						inBubble(t, func(_ *testing.T, r *rig) {
							r.log.putKind("a", "open")
							r.catchUpInto(sink, append(tt.options, openOrders)...)
							edit(r.log)
							r.catchUpInto(sink, append(tt.options, openOrders)...)
						})
					}
					require.Equal(t, tt.toMirror, operations(current.Changes()))
					require.Equal(t, tt.toHistory, operations(history.Changes()))
					if tt.toMirror == removed {
						require.JSONEq(t, `{"_id":"a","_rev":"2","_removed":true}`, string(current.Last("a").Doc))
					}
				})
			}
		}
	}
}

func TestPlainSkipRemovesNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		sink := &mirror{}
		r.catchUpInto(sink)
		r.log.put("a")
		r.catchUpInto(sink, transformer(func(c couchflow.Change) (couchflow.Change, error) { return c, couchflow.ErrSkip }))
		require.Equal(t, "upsert a", operations(sink.Changes()))
	})
}

func TestFirstLoadRemovesOnlyWhatItHasDelivered(t *testing.T) {
	for _, cannotTell := range []bool{false, true} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.log.putKind("edited", "open")
			for i := range 50 {
				r.log.putKind(fmt.Sprint("other", i), "closed")
			}
			r.log.putKind("edited", "closed")
			sink := &mirror{cannotTellIfEmpty: cannotTell}
			r.catchUpInto(sink, openOrders, couchflow.WithSequential())
			require.Equal(t, "upsert edited, remove edited", operations(sink.Changes()))
			require.True(t, r.log.opens[0].FirstLoad && r.log.opens[0].Unmatched)
		})
	}
}

func TestReadingTheFeedAgainRemovesWhatNoLongerMatches(t *testing.T) {
	for name, readAgain := range map[string]func(*rig, couchflow.Sink){
		"without a checkpoint store": func(r *rig, sink couchflow.Sink) {
			require.NoError(r.t, r.buildFor(sink, openOrders).CatchUp(r.t.Context()))
		},
		"after a reset": func(r *rig, sink couchflow.Sink) {
			saved, err := r.checkpoints.Load(r.t.Context(), job)
			require.NoError(r.t, err)
			saved.Position, saved.FromBeginning = "", true
			require.NoError(r.t, r.checkpoints.Save(r.t.Context(), saved))
			r.catchUpInto(sink, openOrders)
		},
	} {
		for _, cannotTell := range []bool{false, true} {
			t.Run(name, func(t *testing.T) {
				inBubble(t, func(t *testing.T, r *rig) {
					r.log.add(couchflow.Change{ID: "a", IsNew: true, Doc: []byte(`{"kind":"closed"}`)})
					sink := &mirror{cannotTellIfEmpty: cannotTell}
					r.catchUpInto(sink)
					readAgain(r, sink)
					require.Equal(t, "upsert a, remove a", operations(sink.Changes()))
					require.False(t, r.log.opens[1].FirstLoad)
				})
			})
		}
	}
}

func TestFeedThatIsOpenedAgainIsNoFirstLoad(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(30)
		calls := 0
		r.log.beforeNext = func(context.Context) error {
			calls++
			if calls == 2 {
				return errInjected
			}
			return nil
		}
		r.catchUpInto(&mirror{})
		require.True(t, r.log.opens[0].FirstLoad)
		require.False(t, r.log.opens[1].FirstLoad)
	})
}

func TestNewDocumentThatDoesNotMatchNeedsNoRemoval(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		sink := &mirror{}
		testenv.Run(t, r.buildFor(sink, openOrders))
		pass(time.Second)
		r.log.add(couchflow.Change{ID: "new", IsNew: true, Doc: []byte(`{}`)})
		r.log.add(couchflow.Change{ID: "new at the source", IsNew: true, Op: couchflow.Remove, Unmatched: true})
		r.log.putKind("old", "closed")
		pass(time.Second)
		require.Equal(t, "remove old", operations(sink.Changes()))
	})
}

func TestEveryStartWithoutACheckpointIsLogged(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		for _, want := range []bool{true, false} {
			var logs bytes.Buffer
			r.catchUpInto(r, couchflow.WithLogger(slog.New(slog.NewTextHandler(&logs, nil))))
			require.Equal(t, want, strings.Contains(logs.String(), "starting without a checkpoint"))
		}
	})
}

type warningSink struct{ testenv.Recorder }

func (*warningSink) Warnings() []string { return []string{"the topic drops records"} }

func TestWarningsOfASinkShowInTheStatus(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p := r.buildFor(fanOut(t, r, &warningSink{}))
		require.NoError(t, p.CatchUp(t.Context()))
		require.Equal(t, []string{"the topic drops records"}, p.Status().Warnings)
	})
}

func TestFilterThatRefusesTombstonesHidesNoDelete(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		strict := transformer(func(c couchflow.Change) (couchflow.Change, error) {
			if !bytes.Contains(c.Doc, []byte("open")) {
				return c, couchflow.ErrUnmatched
			}
			return c, nil
		})
		sink := &mirror{}
		r.log.putKind("a", "open")
		r.log.putKind("b", "open")
		r.catchUpInto(sink, strict, couchflow.WithSequential())
		r.log.putKind("a", "closed")
		r.log.add(couchflow.Change{ID: "b", Op: couchflow.Delete, Doc: []byte(`{"name":"Jane"}`)})
		r.catchUpInto(sink, strict, couchflow.WithSequential())
		require.Equal(t, "upsert a, upsert b, remove a, delete b", operations(sink.Changes()))
		require.JSONEq(t, `{"_id":"b","_rev":"4","_deleted":true}`, string(sink.Last("b").Doc))
	})
}

func TestLoadWithDeadLettersIsNoFirstLoad(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.putDeadLetters(1)
		r.catchUpInto(&mirror{}, couchflow.WithDLQ(r.queue))
		require.False(t, r.log.opens[0].FirstLoad)
	})
}

func TestSharedDestinationKeepsUnmatchedDocumentsUnlessRemovalIsAskedFor(t *testing.T) {
	for action, want := range map[couchflow.UnmatchedAction]string{
		"":                        "upsert a, upsert b, remove revoked",
		couchflow.RemoveUnmatched: "upsert a, upsert b, remove a, remove b, remove revoked",
	} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.log.putKind("a", "open")
			r.log.putKind("b", "open")
			sink := &mirror{}
			r.catchUpInto(sink, couchflow.WithSequential())

			r.log.putKind("a", "closed")
			r.log.add(couchflow.Change{ID: "b", Op: couchflow.Remove, Unmatched: true})
			r.log.add(couchflow.Change{ID: "revoked", Op: couchflow.Remove})
			p := r.buildFor(sink, openOrders, couchflow.WithSequential(), couchflow.WithCheckpoints(r.checkpoints), couchflow.WithUnmatched(action))
			require.NoError(t, p.CatchUp(flow.WithSharingCheck(t.Context(), func() bool { return true })))
			require.Equal(t, want, operations(sink.Changes()))
		})
	}
}
