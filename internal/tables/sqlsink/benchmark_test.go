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

// BenchmarkWrite writes 20,000 orders in batches as the sink suggests them: the
// first time as new documents, and then as changes. Any deadlock fails it.
func BenchmarkWrite(b *testing.B) {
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
				limits := sink.Limits()
				for n := 0; b.Loop(); n++ {
					for i := range changes {
						changes[i].Rev = fmt.Sprint(n+1, "-a")
					}
					var writes errgroup.Group
					writes.SetLimit(limits.Concurrency)
					for batch := range slices.Chunk(changes, limits.MaxChanges) {
						writes.Go(func() error { return sink.Write(b.Context(), couchflow.Batch{Changes: batch}) })
					}
					require.NoError(b, writes.Wait())
				}
				b.ReportMetric(float64(b.N*len(changes))/b.Elapsed().Seconds(), "docs/s")
			})
		}
	}
}
