package alldrivers_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testapi"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
	"github.com/couchflow/couchflow/sink/sqlite"
)

// newManager returns a manager with all the drivers and an empty state.
func newManager(t *testing.T, cfg jobs.Config) *jobs.Manager {
	state, err := sqlite.New(sqlite.Config{Path: filepath.Join(t.TempDir(), "state.db")})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, state.Close()) })
	cfg.DB = state.DB()
	cfg.Drivers = append(alldrivers.New(io.Discard), cfg.Drivers...)
	manager, err := jobs.New(cfg)
	require.NoError(t, err)
	return manager
}

// serveAPI runs a new manager until the test ends, and returns a client of its API.
func serveAPI(t *testing.T, cfg jobs.Config) *testapi.Client {
	manager := newManager(t, cfg)
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() { ended <- manager.Run(ctx) }()
	server := httptest.NewServer(manager.Handler(jobs.HandlerConfig{Token: "token"}))
	t.Cleanup(func() {
		cancel()
		require.NoError(t, <-ended)
		server.Close()
	})
	return testapi.New(t, server.URL, "token")
}

func TestCheckNamesTheRegionOfEachBucket(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Amz-Bucket-Region", "eu-west-1")
		w.WriteHeader(http.StatusMovedPermanently)
		_, _ = fmt.Fprint(w, `<Error><Code>PermanentRedirect</Code></Error>`)
	}))
	defer server.Close()
	bucket := fmt.Sprintf(`{"bucket":"b","endpoint_url":%q,"access_key_id":"a","secret_access_key":"s"}`, server.URL)
	const config = `{"gateway":{"url":%q},"output":{"mode":"s3","s3":%s},"attachments":{"enabled":true,"destination":{"s3":%[2]s}}}`
	file, err := load(t, fmt.Sprintf(config, testenv.FakeCouch(t).URL, bucket))
	require.NoError(t, err)
	manager := newManager(t, jobs.Config{})
	require.NoError(t, manager.Apply(file))

	err = manager.Check(t.Context())
	require.ErrorContains(t, err, "set output.s3.region to")
	require.ErrorContains(t, err, "set attachments.destination.s3.region to")
}

func TestCloudSecretsAreWriteOnly(t *testing.T) {
	api := serveAPI(t, jobs.Config{})
	api.OK("PUT /api/outputs_cloud/a", `{"mode":"s3","bucket":"b","access_key_id":"id","secret_access_key":"hunter2","session_token":"hunter2",
		"azure":{"sas_token":"hunter2","connection_string":"hunter2"}}`)
	api.OK("PUT /api/outputs_cloud/b", `{"mode":"gcs","bucket":"b","service_account_key":"{\"private_key\":\"hunter2\"}"}`)
	shown := api.OK("GET /api/outputs_cloud").Raw
	require.NotContains(t, shown, "hunter2")
	api.OK("POST /api/outputs_cloud", shown)
}

func TestADestinationWithItsOwnAddressGetsNoneOfTheOutputsKeys(t *testing.T) {
	reply := serveAPI(t, jobs.Config{}).Call(http.StatusBadRequest, "POST /api/jobs", `{"inputs":[{"url":"http://db.test/db"}],
		"outputs":[{"mode":"s3","bucket":"b","access_key_id":"id","secret_access_key":"hunter2"}],
		"system":{"attachments":{"enabled":true,"destination":{"s3":{"bucket":"b","endpoint_url":"http://other.test"}}}}}`)
	require.Contains(t, reply.Get("error").Str, "destination.s3.access_key_id: set access_key_id")
}

func TestAJobFromTheAPILogsInAsTheProcessOnlyIfAllowed(t *testing.T) {
	forbidding := serveAPI(t, jobs.Config{})
	allowing := serveAPI(t, jobs.Config{MachineIdentity: true})
	refusal := func(api *testapi.Client, keys string) string {
		return api.Call(http.StatusBadRequest, "PUT /api/outputs_cloud/a", "{"+keys+"}").Get("error").Str
	}
	for keys, addressKey := range map[string]string{
		`"mode":"s3","bucket":"b"`:                          "endpoint_url",
		`"mode":"s3","bucket":"b","access_key_id":" "`:      "endpoint_url",
		`"mode":"gcs","bucket":"b"`:                         "endpoint_url",
		`"mode":"azure","container":"c","account_name":"a"`: "account_url",
	} {
		require.Contains(t, refusal(forbidding, keys), "may not log in as this process")
		allowing.OK("PUT /api/outputs_cloud/a", "{"+keys+"}")
		require.Contains(t, refusal(allowing, keys+`,"`+addressKey+`":"https://other.test"`), "own credentials are not sent")
	}
}

func TestAJobFromTheAPIReadsNoCredentialsOutsideItsDirectory(t *testing.T) {
	api := serveAPI(t, jobs.Config{Folder: t.TempDir()})
	reply := api.Call(http.StatusBadRequest, "PUT /api/outputs_cloud/a", `{"mode":"gcs","bucket":"b","credentials_json":"../x"}`)
	require.Contains(t, reply.Get("error").Str, "credentials_json: it leads out of the directory")
}
