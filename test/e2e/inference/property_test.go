package inference_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/source"
)

// TestNoValueIsLost infers tables from a few documents, and loads many of other shapes into them.
// COUCHFLOW_TEST_SEEDS sets how many seeds to try.
func TestNoValueIsLost(t *testing.T) {
	t.Parallel()
	usualSeeds := "4"
	if testing.Short() {
		usualSeeds = "1"
	}
	seeds, err := strconv.Atoi(cmp.Or(os.Getenv("COUCHFLOW_TEST_SEEDS"), usualSeeds))
	require.NoError(t, err)
	for seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			early, later := generate(uint64(seed))
			docs := slices.Concat(early, later)
			file := requireNoLoss(t, source.FromSlice(docs), early, docs)
			require.Empty(t, generatedKey.FindString(string(file)), "an id that is a key must get no column")
		})
	}
}

// requireNoLoss infers mappings from a sample, loads all the source's documents on each engine,
// and finds every value again. It then does the same with the mappings extended for all documents,
// and returns their file.
func requireNoLoss(t *testing.T, from couchflow.Source, sample, docs []json.RawMessage) []byte {
	inferred, file := infer(t, sample)
	extended, err := mapping.Extend(inferred, docs)
	require.NoError(t, err)
	extendedFile, err := mapping.Marshal(extended)
	require.NoError(t, err)
	requireOnlyAdditions(t, file, extendedFile)
	saveMapping(t, "inferred.json", file)
	saveMapping(t, "extended.json", extendedFile)

	eachEngine(t, func(t *testing.T, db *database) {
		status := db.load(t, from, file)
		require.EqualValues(t, len(docs), status.Counts.Written)
		before := check(t, db, file, docs)
		t.Logf("inferred from %d of %d documents: %s", len(sample), len(docs), describe(t, file, before))
		before.requireNoProblems(t)
		require.NotZero(t, before.inColumns)

		status = db.load(t, from, extendedFile)
		after := check(t, db, extendedFile, docs)
		t.Logf("extended: %s", describe(t, extendedFile, after))
		after.requireNoProblems(t)
		if !slices.Equal(file, extendedFile) {
			require.EqualValues(t, len(docs), status.Counts.Backfilled)
			require.Less(t, after.inOverflow, before.inOverflow, "the new columns must take values from the overflow")
		}
	})
	return extendedFile
}

// requireOnlyAdditions requires that a mapping file has each table and column of an earlier one, unchanged.
func requireOnlyAdditions(t *testing.T, earlier, later []byte) {
	t.Helper()
	tables := map[string]*table{}
	for _, kept := range allTables(readMappings(t, later)) {
		tables[kept.Name] = kept
	}
	for _, old := range allTables(readMappings(t, earlier)) {
		require.Contains(t, tables, old.Name)
		kept := tables[old.Name]
		require.Subset(t, kept.Columns, old.Columns, "table %s", old.Name)
		kept.Columns = old.Columns
		require.Equal(t, old, kept)
	}
}

// saveMapping keeps a mapping file among the test's artifacts, which the flag -artifacts preserves.
func saveMapping(t *testing.T, name string, file []byte) {
	require.NoError(t, os.WriteFile(filepath.Join(t.ArtifactDir(), name), file, 0o600))
}

func describe(t *testing.T, file []byte, r report) string {
	tables, columns := allTables(readMappings(t, file)), 0
	for _, table := range tables {
		columns += len(table.Columns)
	}
	return fmt.Sprintf("%d tables, %d columns, %d values in columns and %d in overflow", len(tables), columns, r.inColumns, r.inOverflow)
}
