// Package minio gives tests buckets on the shared MinIO. It is apart from testblob
// so that only those tests compile the SDK.
package minio

import (
	"context"
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/s3blob"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
)

// A Bucket is empty at first, and is deleted when the test ends.
type Bucket struct {
	// Config opens a store on the bucket.
	Config s3blob.Config
	Admin  *s3.Client
}

// NewBucket creates a bucket, or skips the test.
func NewBucket(t testing.TB) *Bucket {
	t.Helper()
	return NewBucketAt(t, testenv.Shared(t, testserver.MinIO))
}

// NewBucketAt creates a bucket on any server.
func NewBucketAt(t testing.TB, endpoint string) *Bucket {
	t.Helper()
	cfg := s3blob.Config{Bucket: testenv.BucketName(), Endpoint: endpoint, AccessKeyID: testserver.MinIOKey, SecretAccessKey: testserver.MinIOSecret}
	b := &Bucket{cfg, s3.New(s3.Options{
		Region: "us-east-1", BaseEndpoint: &cfg.Endpoint, UsePathStyle: true,
		Credentials: credentials.NewStaticCredentialsProvider(cfg.AccessKeyID, cfg.SecretAccessKey, ""),
	})}
	_, err := b.Admin.CreateBucket(t.Context(), &s3.CreateBucketInput{Bucket: &cfg.Bucket})
	require.NoError(t, err)
	t.Cleanup(func() {
		_, err := b.Admin.DeleteBucket(context.Background(), &s3.DeleteBucketInput{Bucket: &cfg.Bucket},
			s3.WithAPIOptions(smithyhttp.SetHeaderValue("X-Minio-Force-Delete", "true")))
		require.NoError(t, err)
	})
	return b
}

// Read returns an object's content, for blobtest.
func (b *Bucket) Read(ctx context.Context, key string) ([]byte, error) {
	out, err := b.Admin.GetObject(ctx, &s3.GetObjectInput{Bucket: &b.Config.Bucket, Key: &key})
	if _, missing := errors.AsType[*types.NoSuchKey](err); missing {
		return nil, blob.ErrNotFound
	}
	if err != nil {
		return nil, err
	}
	defer func() { _ = out.Body.Close() }()
	return io.ReadAll(out.Body)
}

// Keys lists the objects' keys.
func (b *Bucket) Keys(t testing.TB) (keys []string) {
	for _, o := range b.Objects(t) {
		keys = append(keys, *o.Key)
	}
	return keys
}

// Objects lists the objects, except the owner markers.
func (b *Bucket) Objects(t testing.TB) (objects []types.Object) {
	for pages := s3.NewListObjectsV2Paginator(b.Admin, &s3.ListObjectsV2Input{Bucket: &b.Config.Bucket}); pages.HasMorePages(); {
		page, err := pages.NextPage(t.Context())
		require.NoError(t, err)
		objects = append(objects, page.Contents...)
	}
	return slices.DeleteFunc(objects, func(o types.Object) bool { return testblob.IsMarker(*o.Key) })
}

// Leftovers returns the unfinished uploads, for blobtest. MinIO lists uploads only by their
// key, so this asks for the keys of the suites' large objects.
func (b *Bucket) Leftovers(ctx context.Context) (left []string, err error) {
	for _, key := range []string{"a", "old", "known", "unknown"} {
		out, err := b.Admin.ListMultipartUploads(ctx, &s3.ListMultipartUploadsInput{Bucket: &b.Config.Bucket, Prefix: &key})
		if err != nil {
			return nil, err
		}
		for _, upload := range out.Uploads {
			left = append(left, *upload.Key)
		}
	}
	return left, nil
}
