// Package s3blob keeps objects in Amazon S3, or in a store that speaks its API,
// such as MinIO, Ceph or R2.
package s3blob

import (
	"bytes"
	"cmp"
	"context"
	"crypto/md5"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// A Store is one bucket. It is safe for concurrent use.
type Store struct {
	cfg    Config
	name   string
	lazy   blobkit.Lazy[s3.Client]
	login  blobkit.Login
	bucket blobkit.Existence
	own    atomic.Pointer[http.Client]
}

var _ interface {
	blob.Store
	blob.Lister
	blob.VersionLister
	blob.LimitedSigner
	couchflow.Checker
} = (*Store)(nil)

// New returns a store for cfg. It neither connects nor looks for credentials, and
// reports all the mistakes in cfg together.
func New(cfg Config) (*Store, error) {
	if err := cfg.resolve(); err != nil {
		return nil, err
	}
	return &Store{cfg: cfg, name: "s3blob: " + cfg.Bucket}, nil
}

// Provider returns "s3".
func (s *Store) Provider() string { return "s3" }

// Put sends a body of over 8 MiB in parts, and sends a part again after a transient
// failure. It aborts an upload that fails.
func (s *Store) Put(ctx context.Context, o blob.Object) error {
	return blobkit.Do(s.name, "put", o.Key, func() error {
		contentType, metadata, err := blobkit.Headers(o, s.cfg.Metadata, true)
		if err != nil {
			return err
		}
		client, err := s.client(ctx)
		if err != nil {
			return err
		}
		return s.parts(client, s3.PutObjectInput{
			Bucket: &s.cfg.Bucket, Key: &o.Key, ContentType: &contentType, Metadata: metadata, StorageClass: types.StorageClass(s.cfg.StorageClass),
			ServerSideEncryption: types.ServerSideEncryption(s.cfg.Encryption), SSEKMSKeyId: optional(s.cfg.KMSKeyID),
		}).Upload(ctx, blobkit.NewBody(ctx, o))
	})
}

func (s *Store) parts(client *s3.Client, in s3.PutObjectInput) blobkit.Parts {
	var (
		upload *string
		mu     sync.Mutex
		sent   []types.CompletedPart
	)
	return blobkit.Parts{
		Provider: s.Provider(),
		Max:      10_000,
		Whole: func(ctx context.Context, data []byte) error {
			in.Body, in.ContentMD5 = bytes.NewReader(data), digest(data)
			_, err := client.PutObject(ctx, &in, unsignedPayload)
			return classify(ctx, err)
		},
		Begin: func(ctx context.Context) error {
			out, err := client.CreateMultipartUpload(ctx, &s3.CreateMultipartUploadInput{
				Bucket: in.Bucket, Key: in.Key, ContentType: in.ContentType, Metadata: in.Metadata, StorageClass: in.StorageClass,
				ServerSideEncryption: in.ServerSideEncryption, SSEKMSKeyId: in.SSEKMSKeyId,
			})
			if err == nil {
				upload = out.UploadId
			}
			return classify(ctx, err)
		},
		Send: func(ctx context.Context, number int, data []byte) error {
			part := new(int32(number))
			out, err := client.UploadPart(ctx, &s3.UploadPartInput{Bucket: in.Bucket, Key: in.Key, UploadId: upload, PartNumber: part, Body: bytes.NewReader(data), ContentMD5: digest(data)}, unsignedPayload)
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				sent = append(sent, types.CompletedPart{PartNumber: part, ETag: out.ETag})
			}
			return classify(ctx, err)
		},
		Commit: func(ctx context.Context, _ int) error {
			slices.SortFunc(sent, func(a, b types.CompletedPart) int { return int(*a.PartNumber - *b.PartNumber) })
			_, err := client.CompleteMultipartUpload(ctx, &s3.CompleteMultipartUploadInput{
				Bucket: in.Bucket, Key: in.Key, UploadId: upload, MultipartUpload: &types.CompletedMultipartUpload{Parts: sent},
			})
			return classify(ctx, err)
		},
		Abort: func(ctx context.Context) error {
			_, err := client.AbortMultipartUpload(ctx, &s3.AbortMultipartUploadInput{Bucket: in.Bucket, Key: in.Key, UploadId: upload})
			return classify(ctx, err)
		},
	}
}

// digest is the one checksum that every compatible store verifies.
func digest(data []byte) *string {
	sum := md5.Sum(data)
	return new(base64.StdEncoding.EncodeToString(sum[:]))
}

// unsignedPayload is what the SDK does over TLS. Without that it would hash each body
// once more, though the signature already covers its digest.
func unsignedPayload(o *s3.Options) {
	o.APIOptions = append(o.APIOptions, v4.SwapComputePayloadSHA256ForUnsignedPayloadMiddleware)
}

func optional(text string) *string {
	if text == "" {
		return nil
	}
	return &text
}

// Stat needs the right to list the bucket, without which S3 answers for a missing
// object with a denial.
func (s *Store) Stat(ctx context.Context, key string) (blob.Info, error) {
	return with(ctx, s, "stat", key, func(client *s3.Client) (blob.Info, error) {
		out, err := client.HeadObject(ctx, &s3.HeadObjectInput{Bucket: &s.cfg.Bucket, Key: &key})
		if _, missing := errors.AsType[*types.NotFound](err); missing {
			return blob.Info{}, cmp.Or(s.bucket.Confirm(func() error { return s.Check(ctx) }), blob.ErrNotFound)
		} else if err != nil {
			return blob.Info{}, classify(ctx, err)
		}
		info := blob.Info{Size: -1, ContentType: aws.ToString(out.ContentType), Metadata: out.Metadata}
		if out.ContentLength != nil { // A proxy that compresses or unpacks replies leaves it out.
			info.Size = *out.ContentLength
		}
		return info, nil
	})
}

// Delete implements [blob.Store].
func (s *Store) Delete(ctx context.Context, key string) error {
	_, err := with(ctx, s, "delete", key, func(client *s3.Client) (any, error) {
		_, err := client.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: &s.cfg.Bucket, Key: &key})
		if code(err) == "NoSuchKey" { // Only some compatible stores say so.
			err = nil
		}
		return nil, classify(ctx, err)
	})
	return err
}

// URL returns the object's http or https address.
func (s *Store) URL(ctx context.Context, key string) (string, error) {
	return with(ctx, s, "address", key, func(client *s3.Client) (string, error) {
		o := client.Options()
		endpoint, err := o.EndpointResolverV2.ResolveEndpoint(ctx, s3.EndpointParameters{Bucket: &s.cfg.Bucket, Region: &o.Region, Endpoint: o.BaseEndpoint, ForcePathStyle: &o.UsePathStyle})
		if err != nil {
			return "", blobkit.SetUpError(err)
		}
		return strings.TrimSuffix(endpoint.URI.String(), "/") + "/" + blobkit.EscapeKey(key), nil
	})
}

// Check lists one key. Unlike the reply to a HEAD, that tells a wrong secret from
// a missing right.
func (s *Store) Check(ctx context.Context) error {
	client, err := s.client(ctx)
	if err == nil {
		_, err = client.ListObjectsV2(ctx, &s3.ListObjectsV2Input{Bucket: &s.cfg.Bucket, MaxKeys: new(int32(1))})
		err = classify(ctx, err)
	}
	if err != nil {
		return fmt.Errorf("%s: list: %w", s.name, err)
	}
	return nil
}

// Close closes the idle connections, unless the client is the caller's.
func (s *Store) Close() error {
	if own := s.own.Load(); own != nil {
		own.CloseIdleConnections()
	}
	return nil
}

func with[T any](ctx context.Context, s *Store, operation, key string, work func(*s3.Client) (T, error)) (T, error) {
	return blobkit.Get(s.name, operation, key, func() (none T, _ error) {
		client, err := s.client(ctx)
		if err != nil {
			return none, err
		}
		return work(client)
	})
}
