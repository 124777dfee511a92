package couchflow_test

import (
	"context"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// An erasingSink counts a row for each document that it is asked to erase.
type erasingSink struct {
	couchflow.Sink
	failure error
	erased  []couchflow.Change
}

func (s *erasingSink) Erase(_ context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	if s.failure != nil {
		return couchflow.Erasure{}, s.failure
	}
	s.erased = append(s.erased, docs...)
	return couchflow.Erasure{Rows: len(docs)}, nil
}

type singleOrigin struct{ rereadable }

func (singleOrigin) Origin() (string, couchflow.Keyspace) {
	return "db", couchflow.Keyspace{Database: "shop"}
}

func TestEraseReachesEveryPartAndNamesTheRest(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.source = singleOrigin{rereadable{r.log}}
		r.putDeadLetters(2)
		r.log.put("live")
		r.log.add(couchflow.Change{ID: "old0", Op: couchflow.Delete, Doc: []byte(`{"_id":"old0","_deleted":true}`)})
		r.log.add(couchflow.Change{ID: "with a body", Op: couchflow.Delete, Doc: []byte(`{"_deleted":true,"name":"Jane"}`)})
		table := &erasingSink{Sink: r}
		p := r.buildFor(fanOut(t, table, &testenv.Recorder{}), couchflow.WithDLQ(r.queue))

		erasure, err := p.Erase(t.Context(), couchflow.DocKey{ID: "old0"}, couchflow.DocKey{Origin: "db", ID: "old0"},
			couchflow.DocKey{ID: "live"}, couchflow.DocKey{ID: "with a body"})
		require.NoError(t, err)
		require.Equal(t, couchflow.Erasure{
			Rows: 3, DeadLetters: 1,
			Unreachable:   []string{"the sink *testenv.Recorder cannot erase, so remove the documents from its destination yourself"},
			StillInSource: []couchflow.DocKey{{Origin: "db", ID: "live"}, {Origin: "db", ID: "with a body"}},
		}, erasure)
		require.Equal(t, "shop", table.erased[0].Keyspace.Database)
		require.Len(t, r.deadLetters(), 1)
	})
}

func TestEraseGoesOnAfterAFailureAndReportsIt(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.putDeadLetters(1)
		p := r.buildFor(fanOut(t, &erasingSink{Sink: r, failure: errInjected}, &erasingSink{Sink: r}), couchflow.WithDLQ(r.queue))
		erasure, err := p.Erase(t.Context(), couchflow.DocKey{Origin: "db", ID: "old0"})
		require.ErrorIs(t, err, errInjected)
		require.ErrorContains(t, err, "sink 1 of the fan-out")
		require.Equal(t, [2]int{1, 1}, [2]int{erasure.Rows, erasure.DeadLetters})
	})
}

func TestEraseWaitsForAChangeThatIsUnderWay(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		release := make(chan struct{})
		r.setFault(blockUntil(release))
		r.log.put("a")
		sink := &erasingSink{Sink: r}
		p := r.buildFor(sink, couchflow.WithLimits(couchflow.Limits{MaxWait: time.Hour}))
		testenv.Run(t, p)
		synctest.Wait()
		key := couchflow.DocKey{Origin: "db", ID: "a"}

		_, err := p.Erase(t.Context(), couchflow.DocKey{Origin: "db", ID: "another"})
		require.NoError(t, err)
		impatient, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err = p.Erase(impatient, key)
		require.ErrorContains(t, err, "nothing was erased")

		erased := make(chan error)
		go func() {
			_, err := p.Erase(t.Context(), key)
			erased <- err
		}()
		synctest.Wait()
		require.Equal(t, "remove another", operations(sink.erased))
		close(release)
		require.NoError(t, <-erased)
		require.Equal(t, "upsert a", operations(r.stored.Changes()))
		require.Equal(t, "remove another, remove a", operations(sink.erased))
	})
}

func TestEraseRefusesBadKeys(t *testing.T) {
	tooMany := make([]couchflow.DocKey, 1001)
	for i := range tooMany {
		tooMany[i].ID = strconv.Itoa(i)
	}
	for want, keys := range map[string][]couchflow.DocKey{
		"not 0":                    nil,
		"not 1001":                 tooMany,
		"empty or not UTF-8":       {{ID: "a"}, {}},
		`but the source's is "db"`: {{ID: "a", Origin: "other"}},
	} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.source = singleOrigin{rereadable{r.log}}
			sink := &erasingSink{Sink: r}
			_, err := r.buildFor(sink).Erase(t.Context(), keys...)
			require.ErrorContains(t, err, want)
			_, err = r.buildFor(sink, couchflow.WithDryRun()).Erase(t.Context(), couchflow.DocKey{ID: "a"})
			require.ErrorContains(t, err, "a dry run cannot erase")
			require.Empty(t, sink.erased)
		})
	}
}

type unreachableSource struct{ *feedLog }

func (unreachableSource) Reread(context.Context, couchflow.Change) (couchflow.Change, error) {
	return couchflow.Change{}, errInjected
}

func TestEraseTakesASourceThatIsDownToHaveTheDocuments(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.source = unreachableSource{r.log}
		keys := []couchflow.DocKey{{ID: "a"}, {ID: "b"}}
		erasure, err := r.buildFor(&erasingSink{Sink: r}).Erase(t.Context(), keys...)
		require.NoError(t, err)
		require.Equal(t, keys, erasure.StillInSource)
		require.Contains(t, erasure.Unreachable[0], "injected")
	})
}
