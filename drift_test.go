package couchflow_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
)

// A driftingSink reports some paths of each document, twice, before it passes the batch on.
type driftingSink struct {
	couchflow.Sink
	pathsOf func(couchflow.Change) []string
}

type reportKey struct{}

func (s driftingSink) Unwrap() couchflow.Sink { return s.Sink }

func (driftingSink) WatchDrift(ctx context.Context, report func(*couchflow.Change, couchflow.DriftPath)) context.Context {
	return context.WithValue(ctx, reportKey{}, report)
}

func (s driftingSink) Write(ctx context.Context, b couchflow.Batch) error {
	report := ctx.Value(reportKey{}).(func(*couchflow.Change, couchflow.DriftPath))
	for _, c := range b.Changes {
		if c.Op != couchflow.Upsert {
			continue
		}
		for _, path := range slices.Repeat(s.pathsOf(c), 2) {
			report(&c, couchflow.DriftPath{Table: "things", Path: path, Type: "string"})
		}
	}
	return s.Sink.Write(ctx, b)
}

func inEveryDocument(paths ...string) func(couchflow.Change) []string {
	return func(couchflow.Change) []string { return paths }
}

// A plainWrapper hides every optional interface, except through Unwrap.
type plainWrapper struct{ couchflow.Sink }

func (w plainWrapper) Unwrap() couchflow.Sink { return w.Sink }

func driftCounts(p *couchflow.Pipeline) map[string]int64 {
	counts := map[string]int64{}
	for _, path := range p.Status().Copy.Drift.Paths {
		counts[path.Path] = path.Count
	}
	return counts
}

func TestDriftShowsInStatusMetricAndLog(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.sink = plainWrapper{driftingSink{r.table, inEveryDocument("$.phone")}}
		var logs testenv.Buffer
		logger := couchflow.WithLogger(slog.New(slog.NewTextHandler(&logs, nil)))
		meters, scrape := testmetrics.Prometheus(t)
		p, running := r.start(logger, couchflow.WithMeterProvider(meters), couchflow.WithLimits(couchflow.Limits{MaxChanges: 7}))
		require.Equal(t, map[string]int64{"$.phone": 200}, driftCounts(p))
		require.Regexp(t, `drift_paths\{.*\} 1\n`, scrape())
		require.Empty(t, p.Status().Warnings)
		require.True(t, p.Status().Ready())
		p.Status().Copy.Drift.Paths[0].Count = 0 // That is the caller's copy.
		require.NoError(t, running.Stop())
		require.Equal(t, p.Status().Copy.Drift, r.saved().CopyStatus().Drift)

		r.db.put("later")
		require.Equal(t, map[string]int64{"$.phone": 201}, driftCounts(r.load(logger)), "the count outlasts a restart")
		require.Equal(t, 1, strings.Count(logs.String(), "$.phone"))
	})
}

func TestDriftCountsEachStoredChangeOnce(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		var calls atomic.Int64
		other := newTable(t)
		other.fault = func(ctx context.Context, b couchflow.Batch) error {
			switch n := calls.Add(1); {
			case n <= 2:
				return errors.New("the server is down")
			case slices.ContainsFunc(b.Changes, func(c couchflow.Change) bool { return c.ID == "doc7" }):
				return couchflow.Reject(errors.New("some document is bad"))
			case n < 20:
				return failing("doc100", errors.New("its row is locked"))(ctx, b)
			}
			return nil
		}
		var err error
		r.sink, err = couchflow.FanOut(driftingSink{r.table, inEveryDocument("$.a", "$.b")}, driftingSink{other, inEveryDocument("$.b", "$.c")})
		require.NoError(t, err)
		p := r.load(couchflow.WithDLQ(r.queue))
		require.Greater(t, r.table.writes(), 200, "the first sink was given documents again")
		require.Equal(t, map[string]int64{"$.a": 199, "$.b": 199, "$.c": 199}, driftCounts(p))

		other.fault = nil
		require.Equal(t, map[string]int64{"$.a": 200, "$.b": 200, "$.c": 200}, driftCounts(r.load(couchflow.WithDLQ(r.queue))), "the dead letter is replayed")
	})
}

func TestRewritesDoNotInflateDrift(t *testing.T) {
	runningOrNot(t, func(t *testing.T, r *copyRig, load func(...couchflow.Option) *couchflow.Pipeline) {
		r.sink = driftingSink{r.table, inEveryDocument("$.phone")}
		p := load()
		r.table.drop(docs(0, 10)...)
		require.EqualValues(t, 10, r.verify(p, couchflow.VerifyOptions{Depth: couchflow.DepthContents, Repair: true}).Repaired)
		require.Equal(t, map[string]int64{"$.phone": 200}, driftCounts(p))
		for _, keys := range [][]couchflow.DocKey{{{ID: "doc3"}}, nil} {
			_, err := p.Backfill(t.Context(), couchflow.BackfillOptions{Keys: keys})
			require.NoError(t, err)
			require.Equal(t, map[string]int64{"$.phone": 200}, driftCounts(p))
		}
	})
}

func TestDriftIsCountedAfreshWhenTheMappingChanges(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.sink = driftingSink{r.table, inEveryDocument("$.phone", "$.notes")}
		r.load()
		r.table.version = "2"
		r.sink = driftingSink{r.table, inEveryDocument("$.notes")}
		require.Equal(t, map[string]int64{"$.notes": 200}, driftCounts(r.load()))
	})
}

func TestPipelinesThatShareASinkHaveTheirOwnDrift(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.sink = driftingSink{r.table, inEveryDocument("$.phone")}
		first, _ := r.start()
		small := newDatabase()
		small.put("x", "y")
		second, err := couchflow.New("second", couchflow.WithSource(small), couchflow.WithSink(r.sink))
		require.NoError(t, err)
		require.NoError(t, second.CatchUp(t.Context()))
		require.Equal(t, map[string]int64{"$.phone": 200}, driftCounts(first))
		require.Equal(t, map[string]int64{"$.phone": 2}, driftCounts(second))
	})
}

func TestDriftIsBounded(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.sink = driftingSink{r.table, func(c couchflow.Change) (paths []string) {
			for i := range 10 {
				paths = append(paths, fmt.Sprintf("$.%s_%d_%s", c.ID, i, strings.Repeat("é", 500)))
			}
			return paths
		}}
		drift := r.load().Status().Copy.Drift
		require.True(t, drift.IsTruncated)
		require.Len(t, drift.Paths, 100)
		require.True(t, strings.HasSuffix(drift.Paths[0].Path, "é…"), drift.Paths[0].Path)
		require.Less(t, len(r.saved().Notes), 40<<10)
	})
}

func TestManyNamesInOneObjectAreFolded(t *testing.T) {
	for _, batchSize := range []int{1, 500} {
		withCopy(t, func(t *testing.T, r *copyRig) {
			r.sink = driftingSink{r.table, func(c couchflow.Change) []string { return []string{"$.scores." + c.ID, "$.address.zip"} }}
			p := r.load(couchflow.WithLimits(couchflow.Limits{MaxChanges: batchSize}))
			counts := driftCounts(p)
			require.Len(t, counts, 2)
			require.EqualValues(t, 200, counts["$.address.zip"])
			require.InDelta(t, 190, counts["$.scores.*"], 10)
			require.False(t, p.Status().Copy.Drift.IsTruncated)
		})
	}
}

func TestDriftKeepsOnlyExamplesThatStillHaveThePath(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.sink = driftingSink{r.table, func(c couchflow.Change) []string {
			if strings.HasPrefix(c.ID, "new") && c.Rev < "205" {
				return []string{"$.phone"}
			}
			return nil
		}}
		p, _ := r.start()
		examples := func() (ids []string) {
			pass(time.Second)
			for _, doc := range p.Status().Copy.Drift.Paths[0].Docs {
				ids = append(ids, doc.ID)
			}
			return ids
		}
		r.db.put("new1", "new2", "new3")
		require.ElementsMatch(t, []string{"new1", "new2", "new3"}, examples())
		r.db.write(couchflow.Delete, "new1")
		r.db.put("new2")
		require.Equal(t, []string{"new3"}, examples())
		r.db.purge("new3")
		_, err := p.Erase(t.Context(), couchflow.DocKey{ID: "new3"})
		require.NoError(t, err)
		require.Empty(t, examples())
		require.NotContains(t, r.saved().Notes, "new3")
	})
}

func TestErasingAStoppedJobDropsTheExamplesOfItsDrift(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.sink = driftingSink{r.table, inEveryDocument("$.phone")}
		p := r.load()
		before := r.saved()
		examples := before.CopyStatus().Drift.Paths[0].Docs
		_, err := p.Erase(t.Context(), examples[0])
		require.NoError(t, err)
		require.Equal(t, examples[1:], p.Status().Copy.Drift.Paths[0].Docs)
		after := r.saved()
		require.Equal(t, examples[1:], after.CopyStatus().Drift.Paths[0].Docs)
		after.Notes = before.Notes
		require.Equal(t, before, after)
	})
}

// A revisionsSource gives all its changes in one page.
type revisionsSource []couchflow.Change

func (s revisionsSource) Open(context.Context, couchflow.OpenRequest) (couchflow.Feed, error) {
	return &s, nil
}

func (s *revisionsSource) Next(context.Context) (couchflow.Page, error) {
	page := couchflow.Page{Changes: *s, Position: "end", CaughtUp: true}
	*s = nil
	return page, nil
}

func (*revisionsSource) Close() error { return nil }

func TestDocumentThatIsDeletedInTheSameBatchIsNoExampleOfDrift(t *testing.T) {
	source := revisionsSource{
		{Origin: "db", ID: "ann", Rev: "1-a", Op: couchflow.Upsert, Doc: []byte(`{}`)},
		{Origin: "db", ID: "ann", Rev: "2-a", Op: couchflow.Delete, Doc: []byte(`{}`)},
	}
	p, err := couchflow.New("job", couchflow.WithSource(source), couchflow.WithLimits(couchflow.Limits{EveryChange: true}),
		couchflow.WithSink(driftingSink{&testenv.Recorder{}, inEveryDocument("$.phone")}))
	require.NoError(t, err)
	require.NoError(t, p.CatchUp(t.Context()))
	require.Equal(t, map[string]int64{"$.phone": 1}, driftCounts(p))
	require.Empty(t, p.Status().Copy.Drift.Paths[0].Docs)
}
