package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestDriftAcceptsForAJobThatWasMadeThroughTheAPI(t *testing.T) {
	t.Parallel()
	source, address := testenv.RealCouch(t), testsql.Postgres(t)
	source.Put("ann", `"phone":"555-0100"`)
	config := filepath.Join(t.TempDir(), "couchflow.json")
	require.NoError(t, os.WriteFile(config, []byte("{}"), 0o600))
	setUp := newApp(strings.NewReader(""), t.Output(), t.Output())
	setUp.configFlag = config
	require.NoError(t, setUp.withAPI(t.Context(), func(api *apiClient) error {
		job := fmt.Sprintf(`{"name": "people", "inputs": [{"url": %q}], "outputs": [{"mode": "postgres", "url": %q, "create_tables": true}],
			"mapping": {"tables": [{"name": "people", "primary_key": "id", "columns": {"id": "$._id"}}]}}`, source.URL, address)
		return api.call(t.Context(), http.MethodPost, "/api/jobs", json.RawMessage(job), nil)
	}))
	drift := func(wantCode int, args ...string) string {
		var out strings.Builder
		code := newApp(strings.NewReader(""), &out, &out).execute(t.Context(), append([]string{"drift", "-c", config}, args...))
		require.Equal(t, wantCode, code, out.String())
		return out.String()
	}

	require.Contains(t, drift(exitUsage, "--accept"), "add --yes")
	require.Contains(t, drift(exitSuccess, "--accept", "--yes"), "The job has the new mapping")
	require.Zero(t, testsql.Value[int](t, testsql.OpenPostgres(t, address), "SELECT count(phone) FROM people"), "the column exists, and the job has not run")
	require.Contains(t, drift(exitSuccess, "--propose"), "No column can be added")
}
