package main

import (
	"database/sql"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// configWithDeadLetters returns the path of a config whose job has n dead letters, and a function that fails one more document.
func configWithDeadLetters(t *testing.T, n int) (path string, fail func(docID string)) {
	dir := t.TempDir()
	path = filepath.Join(dir, configName)
	config := fmt.Sprintf(`{"name": "shop", "state": {"url": %q}, "gateway": {"url": %q}, "output": {"mode": "stdout"}}`,
		filepath.Join(dir, "state.db"), testenv.RealCouch(t).URL)
	require.NoError(t, os.WriteFile(path, []byte(config), 0o600))
	db, err := sql.Open("sqlite", filepath.Join(dir, "state.db")+"?_pragma=busy_timeout(10000)")
	require.NoError(t, err)
	t.Cleanup(func() { _ = db.Close() })
	queue := dlq.NewSQL(db)
	require.NoError(t, queue.Start(t.Context(), couchflow.Env{Job: "shop"}))

	failure := func(docID string, at time.Time) couchflow.DeadLetter {
		return couchflow.DeadLetter{Job: "shop", Change: couchflow.Change{ID: docID}, Cause: "refused", FailedAt: at}
	}
	var letters []couchflow.DeadLetter
	for i := range n {
		letters = append(letters, failure(fmt.Sprint("doc", i), time.Now().Add(-time.Hour)))
	}
	require.NoError(t, queue.Put(t.Context(), letters))
	return path, func(docID string) {
		require.NoError(t, queue.Put(t.Context(), []couchflow.DeadLetter{failure(docID, time.Now())}))
	}
}

func listedDocIDs(t *testing.T, config string) []any {
	var stdout, stderr strings.Builder
	code := newApp(nil, &stdout, &stderr).execute(t.Context(), []string{"dlq", "list", "--json", "--config", config})
	require.Zero(t, code, stderr.String())
	require.True(t, gjson.Valid(stdout.String()))
	return gjson.Get(stdout.String(), "entries.#.doc_id").Value().([]any)
}

func TestDiscardRemovesOnlyWhatWasCounted(t *testing.T) {
	const count = 2*maxBatchItems + 1
	config, fail := configWithDeadLetters(t, count)
	require.Len(t, listedDocIDs(t, config), count)

	app := newApp(nil, io.Discard, io.Discard)
	app.configFlag = config
	require.NoError(t, app.withAPI(t.Context(), func(api *apiClient) error {
		selection := &deadLetterSelection{api: api, jobs: []jobRef{{ID: "shop"}}}
		counted, _, err := countDeadLetters(t.Context(), selection)
		require.NoError(t, err)
		fail("new")
		fail("doc7")
		counts, err := dlqCommand{app}.discardCounted(t.Context(), selection, counted)
		require.Equal(t, discardCounts{Discarded: count - 1, Kept: 2}, counts)
		return err
	}))
	require.ElementsMatch(t, []any{"new", "doc7"}, listedDocIDs(t, config))
}
