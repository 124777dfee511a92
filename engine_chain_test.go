package couchflow_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process"
)

// A marker is a transformer of batches that appends "!" to each body, and records the sizes of its batches.
type marker struct {
	mu    sync.Mutex
	sizes []int
	fault func(context.Context, couchflow.Batch) error
}

func (m *marker) transformer() couchflow.Transformer {
	return couchflow.BatchTransformerFunc(func(ctx context.Context, changes []couchflow.Change) error {
		m.mu.Lock()
		m.sizes = append(m.sizes, len(changes))
		m.mu.Unlock()
		for i, c := range changes {
			changes[i].Doc = fmt.Appendf(nil, "%s!", c.Doc)
		}
		if m.fault == nil {
			return nil
		}
		return m.fault(ctx, couchflow.Batch{Changes: changes})
	})
}

func (m *marker) option() couchflow.Option { return couchflow.WithTransformers(m.transformer()) }

// requireMarkedOnce returns how many changes the sink was given.
func requireMarkedOnce(t *testing.T, r *rig) (n int) {
	t.Helper()
	for _, b := range r.batches {
		for _, c := range b.Changes {
			require.Equal(t, fmt.Sprintf(`{"_id":%q}!`, c.ID), string(c.Doc))
			n++
		}
	}
	return n
}

func TestABatchTransformerGetsWhatEarlierTransformersPassOn(t *testing.T) {
	skipFirst := couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
		if c.ID == "doc1" {
			return c, couchflow.ErrSkip
		}
		return c, nil
	})
	for name, combine := range map[string]func(...couchflow.Transformer) couchflow.Option{
		"as options": couchflow.WithTransformers,
		"in a chain": func(ts ...couchflow.Transformer) couchflow.Option {
			return couchflow.WithTransformers(process.Chain(ts...))
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.log.pageSize = 1200
				r.log.fill(1200)
				m := &marker{}
				require.NoError(t, r.build(combine(skipFirst, m.transformer())).CatchUp(t.Context()))
				require.ElementsMatch(t, []int{499, 500, 200}, m.sizes)
				require.Equal(t, 1199, requireMarkedOnce(t, r))
			})
		})
	}
}

func TestALookupThatIsDownDeadLettersNothing(t *testing.T) {
	for name, option := range map[string]func(*marker) couchflow.Option{
		"called by the pipeline": (*marker).option,
		"called by a wrapper": func(m *marker) couchflow.Option {
			return couchflow.WithTransformers(versioned{m.transformer(), "1"})
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.log.fill(30)
				backAt := time.Now().Add(time.Hour)
				m := &marker{fault: func(context.Context, couchflow.Batch) error {
					if time.Now().Before(backAt) {
						return errors.New("closed pool")
					}
					return nil
				}}
				require.NoError(t, r.build(option(m), couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))
				require.Empty(t, r.deadLetters())
				require.Equal(t, 30, requireMarkedOnce(t, r))
			})
		})
	}
}

func TestOneBadDocumentOfATransformedBatchFailsAlone(t *testing.T) {
	hasBad := func(b couchflow.Batch) bool {
		return slices.ContainsFunc(b.Changes, func(c couchflow.Change) bool { return c.ID == "doc7" })
	}
	for name, fault := range map[string]func(context.Context, couchflow.Batch) error{
		"it is named": failing("doc7", errors.New("no such parent")),
		"the batch is rejected": func(_ context.Context, b couchflow.Batch) error {
			if hasBad(b) {
				return couchflow.Reject(errors.New("a bad id"))
			}
			return nil
		},
		"the function panics": func(_ context.Context, b couchflow.Batch) error {
			if hasBad(b) {
				panic("an unexpected shape")
			}
			return nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.log.fill(10)
				m := &marker{fault: fault}
				require.NoError(t, r.build(m.option(), couchflow.WithDLQ(r.queue)).CatchUp(t.Context()))
				require.Equal(t, 9, requireMarkedOnce(t, r))
				require.Len(t, r.deadLetters(), 1)
				require.Equal(t, "doc7", r.deadLetters()[0].Change.ID)
			})
		})
	}
}

func TestABatchTransformerGetsADocumentsChangesInOrderAndOneAtATime(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a", "b", "a", "a")
		var calls []string
		m := &marker{fault: func(_ context.Context, b couchflow.Batch) error {
			calls = append(calls, describe(b.Changes))
			if len(calls) == 2 {
				return errors.New("busy")
			}
			return nil
		}}
		require.NoError(t, r.build(m.option(), couchflow.WithLimits(couchflow.Limits{EveryChange: true})).CatchUp(t.Context()))
		require.Equal(t, []string{"a@1 b@2", "a@3", "a@3", "a@4"}, calls)
		require.Equal(t, 4, requireMarkedOnce(t, r))
	})
}

func TestABatchTransformerThatReordersItsChangesHalts(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a", "b")
		m := &marker{fault: func(_ context.Context, b couchflow.Batch) error { slices.Reverse(b.Changes); return nil }}
		require.ErrorContains(t, r.build(m.option(), couchflow.WithDLQ(r.queue)).CatchUp(t.Context()), "must be kept")
		require.Empty(t, r.writes())
	})
}

func TestSingleTransformersBesideABatchKeepToTheConcurrency(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(400)
		var running atomic.Int64
		slow := transformer(func(c couchflow.Change) (couchflow.Change, error) {
			defer running.Add(-1)
			if running.Add(1) > 16 {
				return c, errors.New("too many calls at once")
			}
			<-time.After(time.Second)
			return c, nil
		})
		began := time.Now()
		require.NoError(t, r.build(slow, (&marker{}).option()).CatchUp(t.Context()))
		require.Less(t, time.Since(began), 40*time.Second)
	})
}

func TestABatchTransformerCanUnmatchADocumentAndIsVerifiedInBatches(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		m := &marker{}
		p := r.load(m.option())
		m.fault = failing("doc7", couchflow.ErrUnmatched)
		r.db.put("doc7")
		require.NoError(t, p.CatchUp(t.Context()))
		require.Len(t, r.table.all(), 199)

		m.sizes = nil
		result := r.verify(p, couchflow.VerifyOptions{Depth: couchflow.DepthContents})
		require.Equal(t, noDifferences, differences(result))
		require.Less(t, len(m.sizes), 20)
	})
}

func TestBatchesShrinkWhenATransformerAddsMuch(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		const budget = 1 << 20
		r.log.pageSize = 1000
		r.log.fill(5000)
		addParent := couchflow.BatchTransformerFunc(func(_ context.Context, changes []couchflow.Change) error {
			for i := range changes {
				changes[i].Doc = make([]byte, 1000)
			}
			return nil
		})
		r.setFault(delayed(time.Second))
		p, _ := r.start(couchflow.WithTransformers(addParent), couchflow.WithMemoryBudget(budget))
		for p.Status().Counts.Written < 5000 {
			require.Less(t, p.Status().PendingBytes, 2*budget)
			pass(time.Second)
		}
	})
}
