package sqlsink_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/process/mapping"
)

// benchmarkEachSink runs a benchmark with 20,000 orders on a started sink of each engine, with and without a mapping.
func benchmarkEachSink(b *testing.B, benchmark func(b *testing.B, sink sqlSink, changes []couchflow.Change)) {
	set, err := mapping.Load("../../../examples/tables/orders.json")
	require.NoError(b, err)
	changes := testsql.Batch(testenv.Orders(20_000)...).Changes
	for _, e := range engines() {
		for name, opts := range map[string]sqlsink.Options{"documents": {}, "mapped": {Mapping: set, CreateTables: true}} {
			b.Run(e.name+"/"+name, func(b *testing.B) {
				address := filepath.Join(b.TempDir(), "bench.db")
				if e.name != "SQLite" {
					address = testsql.EmptyDatabase(b, testenv.Shared(b, e.server))
				}
				sink, err := e.open(address, opts)
				require.NoError(b, err)
				defer func() { require.NoError(b, sink.Close()) }()
				require.NoError(b, sink.Start(b.Context(), couchflow.Env{}))
				benchmark(b, sink, changes)
				b.ReportMetric(float64(b.N*len(changes))/b.Elapsed().Seconds(), "docs/s")
			})
		}
	}
}

// writeAll writes the changes in batches as the sink suggests them, and has their drift reported, as a pipeline does.
func writeAll(b *testing.B, sink sqlSink, changes []couchflow.Change) {
	limits := sink.Limits()
	ctx := sink.(couchflow.DriftReporter).WatchDrift(b.Context(), func(*couchflow.Change, couchflow.DriftPath) {})
	var writes errgroup.Group
	writes.SetLimit(limits.Concurrency)
	for batch := range slices.Chunk(changes, limits.MaxChanges) {
		writes.Go(func() error { return sink.Write(ctx, couchflow.Batch{Changes: batch}) })
	}
	require.NoError(b, writes.Wait())
}

// BenchmarkWrite writes the orders the first time as new documents, and then as changes. Any deadlock fails it.
func BenchmarkWrite(b *testing.B) {
	benchmarkEachSink(b, func(b *testing.B, sink sqlSink, changes []couchflow.Change) {
		for n := 0; b.Loop(); n++ {
			for i := range changes {
				changes[i].Rev = fmt.Sprint(n+1, "-a")
			}
			writeAll(b, sink, changes)
		}
	})
}

func BenchmarkList(b *testing.B) {
	benchmarkEachSink(b, func(b *testing.B, sink sqlSink, changes []couchflow.Change) {
		writeAll(b, sink, changes)
		for b.Loop() {
			require.Len(b, listed(b.Context(), b, sink, "db"), len(changes))
		}
	})
}

func BenchmarkCompareContents(b *testing.B) {
	benchmarkEachSink(b, func(b *testing.B, sink sqlSink, changes []couchflow.Change) {
		writeAll(b, sink, changes)
		for b.Loop() {
			for page := range slices.Chunk(changes, 1000) {
				verdicts, err := sink.Compare(b.Context(), page, contents)
				require.NoError(b, err)
				require.Equal(b, []couchflow.Verdict{same}, slices.Compact(verdicts))
			}
		}
	})
}
