// Package gcsblob keeps objects in Google Cloud Storage.
package gcsblob

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"

	"cloud.google.com/go/storage"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/iterator"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// A Store is one bucket. It is safe for concurrent use.
type Store struct {
	cfg    Config
	name   string
	lazy   blobkit.Lazy[storage.BucketHandle]
	login  blobkit.Login
	own    *http.Client
	exists blobkit.Existence
	// hasPrivateKey is set once credentials are found that can sign without IAM.
	hasPrivateKey atomic.Bool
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
	return &Store{cfg: cfg, name: "gcsblob: " + cfg.Bucket, own: blobkit.NewClient(cfg.TLS)}, nil
}

// Provider returns "gcs".
func (s *Store) Provider() string { return "gcs" }

// Stat implements [blob.Store].
func (s *Store) Stat(ctx context.Context, key string) (blob.Info, error) {
	return with(ctx, s, "stat", key, func(bucket *storage.BucketHandle) (blob.Info, error) {
		attrs, err := bucket.Object(key).Attrs(ctx)
		if errors.Is(err, storage.ErrObjectNotExist) {
			return blob.Info{}, cmp.Or(s.confirm(ctx, bucket), blob.ErrNotFound)
		} else if err != nil {
			return blob.Info{}, classify(ctx, err)
		}
		return blob.Info{Size: attrs.Size, ContentType: attrs.ContentType, Metadata: blobkit.Lowered(attrs.Metadata)}, nil
	})
}

// Delete implements [blob.Store].
func (s *Store) Delete(ctx context.Context, key string) error {
	_, err := with(ctx, s, "delete", key, func(bucket *storage.BucketHandle) (any, error) {
		err := bucket.Object(key).Delete(ctx)
		if errors.Is(err, storage.ErrObjectNotExist) {
			return nil, s.confirm(ctx, bucket)
		}
		return nil, classify(ctx, err)
	})
	return err
}

func (s *Store) confirm(ctx context.Context, bucket *storage.BucketHandle) error {
	return s.exists.Confirm(func() error { return list(ctx, bucket) })
}

// list needs only the rights on objects, unlike reading the bucket's attributes.
func list(ctx context.Context, bucket *storage.BucketHandle) error {
	var page []*storage.ObjectAttrs
	_, err := iterator.NewPager(bucket.Objects(ctx, nil), 1, "").NextPage(&page)
	return classify(ctx, err)
}

// URL returns the object's http or https address.
func (s *Store) URL(_ context.Context, key string) (string, error) {
	return blobkit.Get(s.name, "address", key, func() (string, error) { return s.root() + "/" + s.cfg.Bucket + "/" + blobkit.EscapeKey(key), nil })
}

// Check lists one object.
func (s *Store) Check(ctx context.Context) error {
	bucket, err := s.bucket(ctx)
	if err == nil {
		err = list(ctx, bucket)
	}
	if err != nil {
		return fmt.Errorf("%s: list: %w", s.name, err)
	}
	return nil
}

// Close closes the idle connections, unless the client is the caller's.
func (s *Store) Close() error {
	s.own.CloseIdleConnections()
	return nil
}

func with[T any](ctx context.Context, s *Store, operation, key string, work func(*storage.BucketHandle) (T, error)) (T, error) {
	return blobkit.Get(s.name, operation, key, func() (none T, _ error) {
		bucket, err := s.bucket(ctx)
		if err != nil {
			return none, err
		}
		return work(bucket)
	})
}

func statusOf(err error) int {
	if refusal, ok := errors.AsType[*googleapi.Error](err); ok {
		return refusal.Code
	} else if errors.Is(err, storage.ErrBucketNotExist) {
		return http.StatusNotFound
	}
	return 0
}

func classify(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	reply := blobkit.Reply{Status: statusOf(err)}
	if reply.Status == 0 || blobkit.IsLogin(err) {
		return blobkit.NoReply(ctx, err)
	}
	if refusal, ok := errors.AsType[*googleapi.Error](err); ok {
		if reply.Header, reply.Detail = refusal.Header, refusal.Message; len(refusal.Errors) > 0 {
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
		reply.OneObject = true
	}
	return reply.Error(err)
}
