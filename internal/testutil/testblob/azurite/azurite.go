// Package azurite gives tests containers on the shared Azurite. It is apart from
// testblob so that only those tests compile the SDK.
package azurite

import (
	"context"
	"io"
	"testing"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/service"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/azureblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
)

// A Container is empty at first, and is deleted when the test ends.
type Container struct {
	// Config opens a store on the container.
	Config  azureblob.Config
	Account *service.Client
	Admin   *container.Client
}

// NewContainer creates a container, or skips the test.
func NewContainer(t testing.TB) *Container {
	t.Helper()
	accountURL := testenv.Shared(t, testserver.Azurite) + "/" + testserver.AzuriteAccount
	cfg := azureblob.Config{Container: testenv.BucketName(), AccountURL: accountURL, AccountKey: testserver.AzuriteKey}
	key, err := service.NewSharedKeyCredential(testserver.AzuriteAccount, cfg.AccountKey)
	require.NoError(t, err)
	account, err := service.NewClientWithSharedKeyCredential(cfg.AccountURL, key, nil)
	require.NoError(t, err)
	c := &Container{cfg, account, account.NewContainerClient(cfg.Container)}
	_, err = c.Admin.Create(t.Context(), nil)
	require.NoError(t, err)
	t.Cleanup(func() {
		_, err := c.Admin.Delete(context.Background(), nil)
		require.NoError(t, err)
	})
	return c
}

// ConnectionString returns a connection string for the account.
func (c *Container) ConnectionString() string {
	return "AccountName=" + testserver.AzuriteAccount + ";AccountKey=" + c.Config.AccountKey + ";BlobEndpoint=" + c.Config.AccountURL
}

// Read returns an object's content, for blobtest.
func (c *Container) Read(ctx context.Context, key string) ([]byte, error) {
	out, err := c.Admin.NewBlobClient(key).DownloadStream(ctx, nil)
	if bloberror.HasCode(err, bloberror.BlobNotFound) {
		return nil, blob.ErrNotFound
	}
	if err != nil {
		return nil, err
	}
	defer func() { _ = out.Body.Close() }()
	return io.ReadAll(out.Body)
}
