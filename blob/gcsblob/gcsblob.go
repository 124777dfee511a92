// Package gcsblob keeps objects in Google Cloud Storage.
package gcsblob

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync/atomic"

	"cloud.google.com/go/storage"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/iterator"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// A Store is one bucket. It is safe for concurrent use.
type Store struct {
	cfg        Config
	conn       blobkit.Connection[storage.BucketHandle]
	login      blobkit.LoginTracker
	httpClient *http.Client
	// hasPrivateKey is set once credentials are found that can sign without IAM.
	hasPrivateKey atomic.Bool
}

var _ blobkit.Cloud = (*Store)(nil)

// New returns a store for cfg, or all the validation errors of cfg. It neither connects
// nor looks for credentials.
func New(cfg Config) (*Store, error) {
	if err := cfg.resolve(); err != nil {
		return nil, err
	}
	s := &Store{cfg: cfg, httpClient: blobkit.NewHTTPClient(cfg.TLS)}
	s.conn = blobkit.Connection[storage.BucketHandle]{Store: "gcsblob: " + cfg.Bucket, Connect: s.connect, ListOne: listOne}
	return s, nil
}

// Provider returns "gcs".
func (s *Store) Provider() string { return "gcs" }

// Stat implements [blob.Store].
func (s *Store) Stat(ctx context.Context, key string) (blob.Info, error) {
	var info blob.Info
	err := s.conn.Do(ctx, "stat", key, func(bucket *storage.BucketHandle) error {
		attrs, err := bucket.Object(key).Attrs(ctx)
		if errors.Is(err, storage.ErrObjectNotExist) {
			return cmp.Or(s.conn.ConfirmBucket(ctx), blob.ErrNotFound)
		}
		if err != nil {
			return classify(ctx, err)
		}
		info = blob.Info{Size: attrs.Size, ContentType: attrs.ContentType, Metadata: blobkit.LowerNames(attrs.Metadata)}
		return nil
	})
	return info, err
}

// Get implements [blob.Getter].
func (s *Store) Get(ctx context.Context, key string) (content io.ReadCloser, info blob.Info, err error) {
	err = s.conn.Do(ctx, "get", key, func(bucket *storage.BucketHandle) error {
		reader, err := bucket.Object(key).NewReader(ctx)
		if errors.Is(err, storage.ErrObjectNotExist) {
			return cmp.Or(s.conn.ConfirmBucket(ctx), blob.ErrNotFound)
		}
		if err != nil {
			return classify(ctx, err)
		}
		content = reader
		info = blob.Info{Size: reader.Attrs.Size, ContentType: reader.Attrs.ContentType, Metadata: blobkit.LowerNames(reader.Metadata())}
		return nil
	})
	return content, info, err
}

// Delete implements [blob.Store].
func (s *Store) Delete(ctx context.Context, key string) error {
	return s.conn.Do(ctx, "delete", key, func(bucket *storage.BucketHandle) error {
		err := bucket.Object(key).Delete(ctx)
		if errors.Is(err, storage.ErrObjectNotExist) {
			return s.conn.ConfirmBucket(ctx)
		}
		return classify(ctx, err)
	})
}

// listOne asks for one key. Unlike reading the bucket's attributes, that needs only rights on objects.
func listOne(ctx context.Context, bucket *storage.BucketHandle) error {
	var page []*storage.ObjectAttrs
	_, err := iterator.NewPager(bucket.Objects(ctx, nil), 1, "").NextPage(&page)
	return classify(ctx, err)
}

// URL returns the object's http or https address.
func (s *Store) URL(_ context.Context, key string) (string, error) {
	return blobkit.Get(s.conn.Store, "address", key, func() (string, error) {
		return s.endpoint() + "/" + s.cfg.Bucket + "/" + blobkit.EscapeKey(key), nil
	})
}

// Check lists one object.
func (s *Store) Check(ctx context.Context) error { return s.conn.Check(ctx) }

// Close closes the idle connections, unless Config.Client was given.
func (s *Store) Close() error {
	s.httpClient.CloseIdleConnections()
	return nil
}

// statusOf returns the HTTP status in an error of the SDK, or 0.
func statusOf(err error) int {
	if refusal, ok := errors.AsType[*googleapi.Error](err); ok {
		return refusal.Code
	}
	if errors.Is(err, storage.ErrBucketNotExist) {
		return http.StatusNotFound
	}
	return 0
}

// classify turns an error of the SDK into a classified [*blob.Error].
func classify(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	reply := blobkit.Reply{Status: statusOf(err)}
	if reply.Status == 0 || blobkit.IsLoginError(err) {
		return blobkit.ClassifyNoReply(ctx, err)
	}
	if refusal, ok := errors.AsType[*googleapi.Error](err); ok {
		reply.Header = refusal.Header
		reply.Detail = refusal.Message
		if len(refusal.Errors) > 0 {
			reply.Code = refusal.Errors[0].Reason
		}
	}
	switch {
	case strings.HasSuffix(strings.ToLower(reply.Code), "ratelimitexceeded"):
		reply.Reason = blob.ReasonRateLimit
	case reply.Status == http.StatusGone:
		reply.UploadLost = true
	case reply.Status == http.StatusConflict: // The upload raced with another.
		reply.Reason = blob.ReasonServerError
	case strings.Contains(reply.Detail, "CRC32C"): // The body was damaged on its way.
		reply.Reason = blob.ReasonConnection
	case reply.Status == http.StatusBadRequest && strings.Contains(reply.Detail, "object name"),
		reply.Code == "retentionPolicyNotMet" || reply.Code == "objectUnderActiveHold":
		reply.IsObjectSpecific = true
	}
	return reply.Classify(err)
}
