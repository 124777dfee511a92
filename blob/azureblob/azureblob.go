// Package azureblob keeps objects in Azure Blob Storage, as block blobs.
package azureblob

import (
	"bytes"
	"context"
	"crypto/md5"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/streaming"
	azblob "github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blockblob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/service"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// A Store is one container. It is safe for concurrent use.
type Store struct {
	cfg        Config
	name       string
	account    *service.Client
	container  *container.Client
	httpClient *http.Client
	delegated  delegation
}

var _ blobkit.Cloud = (*Store)(nil)

// New returns a store for cfg, or all the validation errors of cfg. It neither connects
// nor looks for credentials.
func New(cfg Config) (*Store, error) {
	httpClient := blobkit.NewHTTPClient(cfg.TLS)
	account, err := cfg.resolve(httpClient)
	if err != nil {
		return nil, err
	}
	return &Store{
		cfg: cfg, name: "azureblob: " + cfg.Container,
		account: account, container: account.NewContainerClient(cfg.Container), httpClient: httpClient,
	}, nil
}

// Provider returns "azure".
func (s *Store) Provider() string { return "azure" }

// withoutRetries turns off the SDK's retries, also for a Config.Client.
func withoutRetries(ctx context.Context) context.Context {
	return policy.WithRetryOptions(ctx, policy.RetryOptions{MaxRetries: -1})
}

// Put implements [blob.Store]. It sends a body of over 8 MiB in blocks, and sends a block again
// after a transient failure. The blocks of a failed upload cannot be aborted; they stay invisible,
// and Azure drops them after a week.
func (s *Store) Put(ctx context.Context, o blob.Object) error {
	return blobkit.Do(s.name, "put", o.Key, func() error {
		contentType, metadata, err := blobkit.Headers(o, s.cfg.Metadata, blobkit.NoHyphens)
		if err != nil {
			return err
		}
		options := blockblob.UploadOptions{HTTPHeaders: &azblob.HTTPHeaders{BlobContentType: &contentType}, Metadata: map[string]*string{}}
		for name, value := range metadata {
			options.Metadata[name] = &value
		}
		if s.cfg.AccessTier != "" {
			options.Tier = new(azblob.AccessTier(s.cfg.AccessTier))
		}
		if s.cfg.EncryptionScope != "" {
			options.CPKScopeInfo = &azblob.CPKScopeInfo{EncryptionScope: &s.cfg.EncryptionScope}
		}
		return s.uploader(s.container.NewBlockBlobClient(o.Key), options).Upload(withoutRetries(ctx), blobkit.NewBody(ctx, o))
	})
}

func (s *Store) uploader(client *blockblob.Client, options blockblob.UploadOptions) blobkit.Uploader {
	uploadID := rand.Text() // Two uploads to one name must not mix their blocks.
	id := func(number int) string {
		return base64.StdEncoding.EncodeToString(fmt.Appendf(nil, "%.25s%05d", uploadID, number))
	}
	digest := func(data []byte) azblob.TransferValidationTypeMD5 {
		sum := md5.Sum(data)
		return sum[:]
	}
	return blobkit.Uploader{
		Provider: s.Provider(),
		MaxParts: blockblob.MaxBlocks,
		PutWhole: func(ctx context.Context, data []byte) error {
			options.TransactionalValidation = digest(data)
			_, err := client.Upload(ctx, streaming.NopCloser(bytes.NewReader(data)), &options)
			return classify(ctx, err)
		},
		Send: func(ctx context.Context, number int, data []byte) error {
			_, err := client.StageBlock(ctx, id(number), streaming.NopCloser(bytes.NewReader(data)),
				&blockblob.StageBlockOptions{TransactionalValidation: digest(data), CPKScopeInfo: options.CPKScopeInfo})
			return classify(ctx, err)
		},
		Commit: func(ctx context.Context, count int) error {
			ids := make([]string, count)
			for i := range ids {
				ids[i] = id(i + 1)
			}
			_, err := client.CommitBlockList(ctx, ids, &blockblob.CommitBlockListOptions{
				HTTPHeaders: options.HTTPHeaders, Metadata: options.Metadata, Tier: options.Tier, CPKScopeInfo: options.CPKScopeInfo,
			})
			return classify(ctx, err)
		},
	}
}

// Stat implements [blob.Store].
func (s *Store) Stat(ctx context.Context, key string) (blob.Info, error) {
	return blobkit.Get(s.name, "stat", key, func() (blob.Info, error) {
		found, err := s.container.NewBlobClient(key).GetProperties(withoutRetries(ctx), nil)
		if bloberror.HasCode(err, bloberror.BlobNotFound) {
			return blob.Info{}, blob.ErrNotFound
		}
		if err != nil {
			return blob.Info{}, classify(ctx, err)
		}
		return infoOf(found.ContentLength, found.ContentType, found.Metadata), nil
	})
}

func infoOf(size *int64, contentType *string, metadata map[string]*string) blob.Info {
	info := blob.Info{Size: -1, ContentType: valueOf(contentType), Metadata: map[string]string{}}
	if size != nil {
		info.Size = *size
	}
	for name, value := range metadata {
		info.Metadata[strings.ToLower(name)] = valueOf(value)
	}
	return info
}

// Get implements [blob.Getter].
func (s *Store) Get(ctx context.Context, key string) (content io.ReadCloser, info blob.Info, err error) {
	err = blobkit.Do(s.name, "get", key, func() error {
		found, err := s.container.NewBlobClient(key).DownloadStream(withoutRetries(ctx), nil)
		if bloberror.HasCode(err, bloberror.BlobNotFound) {
			return blob.ErrNotFound
		}
		if err != nil {
			return classify(ctx, err)
		}
		content = found.Body
		info = infoOf(found.ContentLength, found.ContentType, found.Metadata)
		return nil
	})
	return content, info, err
}

func valueOf[T any](p *T) (value T) {
	if p == nil {
		return value
	}
	return *p
}

// Delete implements [blob.Store]. It rejects a blob that has snapshots, and deletes nothing then.
func (s *Store) Delete(ctx context.Context, key string) error {
	return blobkit.Do(s.name, "delete", key, func() error {
		_, err := s.container.NewBlobClient(key).Delete(withoutRetries(ctx), nil)
		if bloberror.HasCode(err, bloberror.BlobNotFound) {
			return nil
		}
		return classify(ctx, err)
	})
}

// URL returns the blob's http or https address.
func (s *Store) URL(_ context.Context, key string) (string, error) {
	return blobkit.Get(s.name, "address", key, func() (string, error) { return s.address(key), nil })
}

func (s *Store) address(key string) string {
	root, _, _ := strings.Cut(s.container.URL(), "?")
	return root + "/" + blobkit.EscapeKey(key)
}

// Check lists one blob, which a SAS for the container can allow.
func (s *Store) Check(ctx context.Context) error {
	pages := s.container.NewListBlobsFlatPager(&container.ListBlobsFlatOptions{MaxResults: new(int32(1))})
	if _, err := pages.NextPage(withoutRetries(ctx)); err != nil {
		return fmt.Errorf("%s: list: %w", s.name, classify(ctx, err))
	}
	return nil
}

// Close closes the idle connections, unless Config.Client was given.
func (s *Store) Close() error {
	s.httpClient.CloseIdleConnections()
	return nil
}
