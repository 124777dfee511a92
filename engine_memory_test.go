package couchflow_test

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

func TestReadingPausesAtTheBudget(t *testing.T) {
	const megabyte = 1 << 20
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.pageSize = 2
		big := sized("", megabyte)
		for i := range 200 {
			big.ID = string(rune('A' + i))
			r.log.add(big)
		}
		release := make(chan struct{})
		r.setFault(blockUntil(release))
		r.start(couchflow.WithMemoryBudget(16 * megabyte))
		require.Equal(t, 12, r.log.served)
		r.setFault(always(couchflow.ErrSkip))
		close(release)
		pass(time.Second)
		require.Equal(t, "200", r.position())
	})
}

func TestConflictsCountAgainstTheBudget(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.pageSize = 1
		conflicted := sized("", 100)
		conflicted.Conflicts = slices.Repeat([]string{strings.Repeat("r", 48)}, 1<<10) // 64 KiB
		for i := range 200 {
			conflicted.ID = strconv.Itoa(i)
			r.log.add(conflicted)
		}
		release := make(chan struct{})
		defer close(release)
		r.setFault(blockUntil(release))
		r.start(couchflow.WithMemoryBudget(1 << 20))
		require.Equal(t, 12, r.log.served)
	})
}

func TestBodiesThatStagesMakeCountAgainstTheBudget(t *testing.T) {
	var made atomic.Int32
	inflate := func(c couchflow.Change) (couchflow.Change, error) {
		made.Add(1)
		c.Doc = make([]byte, 64<<10)
		return c, nil
	}
	handler := couchflow.WithAttachments(handlerFunc(func(_ context.Context, req couchflow.AttachmentRequest) (couchflow.Handled, error) {
		c, err := inflate(req.Change)
		return couchflow.Handled{Change: c}, err
	}))
	for _, stage := range []couchflow.Option{transformer(inflate), handler} {
		inBubble(t, func(t *testing.T, r *rig) {
			made.Store(0)
			r.log.fill(200)
			release := make(chan struct{})
			r.setFault(blockUntil(release))
			r.start(couchflow.WithMemoryBudget(1<<20), couchflow.WithConcurrency(2), stage)
			require.LessOrEqual(t, made.Load(), int32(4+2), "a quarter of the budget, and those under way")
			close(release)
			synctest.Wait()
			require.Len(t, r.stored.Changes(), 200)
		})
	}
}

func TestFailingDocumentsDoNotKeepTheirPagesInMemory(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.pageSize = 100
		for page := range 40 {
			r.log.put("bad"+strconv.Itoa(page), "bad")
			for i := range 98 {
				r.log.add(sized(strconv.Itoa(page*100+i), 1000))
			}
		}
		r.setFault(func(_ context.Context, b couchflow.Batch) error {
			var failed couchflow.BatchError
			for i, c := range b.Changes {
				if strings.HasPrefix(c.ID, "bad") {
					failed.Add(i, errInjected)
				}
			}
			return failed.Err()
		})
		r.start(couchflow.WithMemoryBudget(1 << 20))
		require.Len(t, r.stored.Changes(), 40*98)
		require.Empty(t, r.position())

		r.setFault(nil)
		pass(time.Minute)
		require.Equal(t, "4000", r.position())
		require.Len(t, r.stored.Changes(), 40*98+41)
		require.JSONEq(t, `{"_id":"bad3"}`, string(r.stored.Last("bad3").Doc))
	})
}

func TestChangeLargerThanTheBudgetIsDelivered(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.add(sized("a", 5000))
		r.log.add(sized("b", 5000))
		p := r.build(couchflow.WithMemoryBudget(1), couchflow.WithTransformers(couchflow.TransformerFunc(
			func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
				c.Doc = bytes.Clone(c.Doc)
				return c, nil
			})))
		require.NoError(t, p.CatchUp(t.Context()))
		require.Len(t, r.stored.Changes(), 2)
	})
}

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
