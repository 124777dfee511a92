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
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// A Store is one bucket. It is safe for concurrent use.
type Store struct {
	cfg        Config
	conn       blobkit.Connection[s3.Client]
	login      blobkit.LoginTracker
	httpClient atomic.Pointer[http.Client]
}

var _ blobkit.Cloud = (*Store)(nil)

// New returns a store for cfg, or all the validation errors of cfg. It neither connects
// nor looks for credentials.
func New(cfg Config) (*Store, error) {
	if err := cfg.resolve(); err != nil {
		return nil, err
	}
	s := &Store{cfg: cfg}
	s.conn = blobkit.Connection[s3.Client]{Store: "s3blob: " + cfg.Bucket, Connect: s.connect, ListOne: s.listOne}
	return s, nil
}

// Provider returns "s3".
func (s *Store) Provider() string { return "s3" }

// Put implements [blob.Store]. It sends a body of over 8 MiB in parts, and sends a part again
// after a transient failure. It aborts an upload that fails.
func (s *Store) Put(ctx context.Context, o blob.Object) error {
	return s.conn.Do(ctx, "put", o.Key, func(client *s3.Client) error {
		contentType, metadata, err := blobkit.Headers(o, s.cfg.Metadata, blobkit.AllowHyphens)
		if err != nil {
			return err
		}
		input := s3.PutObjectInput{
			Bucket: &s.cfg.Bucket, Key: &o.Key, ContentType: &contentType, Metadata: metadata,
			StorageClass:         types.StorageClass(s.cfg.StorageClass),
			ServerSideEncryption: types.ServerSideEncryption(s.cfg.Encryption), SSEKMSKeyId: nilIfEmpty(s.cfg.KMSKeyID),
		}
		return s.uploader(client, input).Upload(ctx, blobkit.NewBody(ctx, o))
	})
}

func (s *Store) uploader(client *s3.Client, in s3.PutObjectInput) blobkit.Uploader {
	var (
		uploadID *string
		mu       sync.Mutex
		sent     []types.CompletedPart
	)
	return blobkit.Uploader{
		Provider: s.Provider(),
		MaxParts: 10_000,
		PutWhole: func(ctx context.Context, data []byte) error {
			in.Body = bytes.NewReader(data)
			in.ContentMD5 = digest(data)
			_, err := client.PutObject(ctx, &in, unsignedPayload)
			return classify(ctx, err)
		},
		Begin: func(ctx context.Context) error {
			out, err := client.CreateMultipartUpload(ctx, &s3.CreateMultipartUploadInput{
				Bucket: in.Bucket, Key: in.Key, ContentType: in.ContentType, Metadata: in.Metadata, StorageClass: in.StorageClass,
				ServerSideEncryption: in.ServerSideEncryption, SSEKMSKeyId: in.SSEKMSKeyId,
			})
			if err == nil {
				uploadID = out.UploadId
			}
			return classify(ctx, err)
		},
		Send: func(ctx context.Context, number int, data []byte) error {
			part := new(int32(number))
			out, err := client.UploadPart(ctx, &s3.UploadPartInput{
				Bucket: in.Bucket, Key: in.Key, UploadId: uploadID, PartNumber: part,
				Body: bytes.NewReader(data), ContentMD5: digest(data),
			}, unsignedPayload)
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
				Bucket: in.Bucket, Key: in.Key, UploadId: uploadID, MultipartUpload: &types.CompletedMultipartUpload{Parts: sent},
			})
			return classify(ctx, err)
		},
		Abort: func(ctx context.Context) error {
			_, err := client.AbortMultipartUpload(ctx, &s3.AbortMultipartUploadInput{Bucket: in.Bucket, Key: in.Key, UploadId: uploadID})
			return classify(ctx, err)
		},
	}
}

// digest returns the only checksum that every compatible store verifies.
func digest(data []byte) *string {
	sum := md5.Sum(data)
	return new(base64.StdEncoding.EncodeToString(sum[:]))
}

// unsignedPayload leaves the body out of the signature, as the SDK does over TLS. Otherwise the SDK
// would hash each body once more, though the signature already covers its MD5.
func unsignedPayload(o *s3.Options) {
	o.APIOptions = append(o.APIOptions, v4.SwapComputePayloadSHA256ForUnsignedPayloadMiddleware)
}

func nilIfEmpty(text string) *string {
	if text == "" {
		return nil
	}
	return &text
}

// Stat implements [blob.Store]. It needs the right to list the bucket, without which S3 answers
// "access denied" for a missing object.
func (s *Store) Stat(ctx context.Context, key string) (blob.Info, error) {
	var info blob.Info
	err := s.conn.Do(ctx, "stat", key, func(client *s3.Client) error {
		out, err := client.HeadObject(ctx, &s3.HeadObjectInput{Bucket: &s.cfg.Bucket, Key: &key})
		if _, isMissing := errors.AsType[*types.NotFound](err); isMissing {
			return cmp.Or(s.conn.ConfirmBucket(ctx), blob.ErrNotFound)
		}
		if err != nil {
			return classify(ctx, err)
		}
		info = infoOf(out.ContentLength, out.ContentType, out.Metadata)
		return nil
	})
	return info, err
}

func infoOf(size *int64, contentType *string, metadata map[string]string) blob.Info {
	info := blob.Info{Size: -1, ContentType: aws.ToString(contentType), Metadata: metadata}
	if size != nil { // A proxy that compresses or unpacks replies leaves it out.
		info.Size = *size
	}
	return info
}

// Get implements [blob.Getter]. It needs the same rights as Stat.
func (s *Store) Get(ctx context.Context, key string) (content io.ReadCloser, info blob.Info, err error) {
	err = s.conn.Do(ctx, "get", key, func(client *s3.Client) error {
		out, err := client.GetObject(ctx, &s3.GetObjectInput{Bucket: &s.cfg.Bucket, Key: &key})
		if _, isMissing := errors.AsType[*types.NoSuchKey](err); isMissing {
			return blob.ErrNotFound
		}
		if err != nil {
			return classify(ctx, err)
		}
		content = out.Body
		info = infoOf(out.ContentLength, out.ContentType, out.Metadata)
		return nil
	})
	return content, info, err
}

// Delete implements [blob.Store].
func (s *Store) Delete(ctx context.Context, key string) error {
	return s.conn.Do(ctx, "delete", key, func(client *s3.Client) error {
		_, err := client.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: &s.cfg.Bucket, Key: &key})
		if refusal, ok := errors.AsType[smithy.APIError](err); ok && refusal.ErrorCode() == "NoSuchKey" {
			return nil // Only some compatible stores report it.
		}
		return classify(ctx, err)
	})
}

// URL returns the object's http or https address.
func (s *Store) URL(ctx context.Context, key string) (string, error) {
	var address string
	err := s.conn.Do(ctx, "address", key, func(client *s3.Client) error {
		o := client.Options()
		endpoint, err := o.EndpointResolverV2.ResolveEndpoint(ctx, s3.EndpointParameters{
			Bucket: &s.cfg.Bucket, Region: &o.Region, Endpoint: o.BaseEndpoint, ForcePathStyle: &o.UsePathStyle,
		})
		if err != nil {
			return blobkit.ConfigError(err)
		}
		address = strings.TrimSuffix(endpoint.URI.String(), "/") + "/" + blobkit.EscapeKey(key)
		return nil
	})
	return address, err
}

// Check lists one key. Unlike the reply to a HEAD, the reply to a listing tells a wrong secret
// from a missing right.
func (s *Store) Check(ctx context.Context) error { return s.conn.Check(ctx) }

func (s *Store) listOne(ctx context.Context, client *s3.Client) error {
	_, err := client.ListObjectsV2(ctx, &s3.ListObjectsV2Input{Bucket: &s.cfg.Bucket, MaxKeys: new(int32(1))})
	return classify(ctx, err)
}

// Close closes the idle connections, unless Config.Client was given.
func (s *Store) Close() error {
	if own := s.httpClient.Load(); own != nil {
		own.CloseIdleConnections()
	}
	return nil
}
