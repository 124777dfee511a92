package drivers_test

import (
	"context"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob/azurite"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/driver/azuredriver"
	"github.com/couchflow/couchflow/jobs/driver/gcsdriver"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/test/fakegcs"
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	m.Run()
}

// copyOneDocument runs a job that copies a document and its attachment to the given output.
// The attachments' destination has no keys of its own, and so is the output's store.
func copyOneDocument(t *testing.T, d driver.Driver, output string) {
	db := testenv.FakeCouch(t)
	db.Put("p:1", `"n":7,"_attachments":{"a":{"data":"aGk="}}`)
	config := fmt.Sprintf(`{"gateway":{"url":%q},"output":%s,
		"attachments":{"enabled":true,"destination":{"presigned_urls":{"enabled":true,"expiry_seconds":60}}}}`, db.URL, output)
	file, err := jobs.Parse("config.json", []byte(config), []driver.Driver{d})
	require.NoError(t, err)
	require.Empty(t, file.Warnings)

	state, err := sqlite.New(sqlite.Config{Path: filepath.Join(t.TempDir(), "state.db")})
	require.NoError(t, err)
	defer func() { require.NoError(t, state.Close()) }()
	manager, err := jobs.New(jobs.Config{DB: state.DB()})
	require.NoError(t, err)
	require.NoError(t, manager.Apply(file))
	require.NoError(t, manager.Check(t.Context()))
	require.NoError(t, manager.CatchUp(t.Context()))
}

func requireCopied(t *testing.T, read func(context.Context, string) ([]byte, error), documentKey string) {
	for key, want := range map[string]string{documentKey: "url_expires_at", "attachments/p:1/a": "hi"} {
		content, err := read(t.Context(), key)
		require.NoError(t, err)
		require.Contains(t, string(content), want)
	}
}

func TestGCSOutputAndDestination(t *testing.T) {
	server := fakegcs.NewServer(t, &testblob.Gate{})
	const output = `{"mode":"gcs","gcs":{"bucket":"lake","endpoint_url":%q,"service_account_key":%q,
		"key_sanitize":true,"project":"","max_retries":3}}`
	copyOneDocument(t, gcsdriver.New(), fmt.Sprintf(output, server.Config.Endpoint, server.Config.CredentialsJSON))
	requireCopied(t, server.Read, "couchdb-changes/p_1.json")
}

func TestAzureOutputAndDestination(t *testing.T) {
	container := azurite.NewContainer(t)
	t.Setenv("AZURE_STORAGE_CONNECTION_STRING", container.ConnectionString())
	const output = `{"mode":"azure","azure":{"container":%q,"account_name":"","account_key":"","key_prefix":"","access_tier":"Cool"}}`
	copyOneDocument(t, azuredriver.New(), fmt.Sprintf(output, container.Config.Container))
	requireCopied(t, container.Read, "p:1.json")
}
