package gcsblob

import (
	"context"
	"errors"
	"iter"
	"net/http"

	"cloud.google.com/go/storage"
	"google.golang.org/api/iterator"

	"github.com/couchflow/couchflow/blob"
)

// List implements [blob.Lister].
func (s *Store) List(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	return s.conn.List(ctx, prefix, func(bucket *storage.BucketHandle, found func(string) bool) error {
		return walk(ctx, bucket, storage.Query{Prefix: prefix}, func(object *storage.ObjectAttrs) bool { return found(object.Name) })
	})
}

// ListOldVersions implements [blob.VersionLister], for noncurrent and soft-deleted objects.
func (s *Store) ListOldVersions(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	return s.conn.List(ctx, prefix, func(bucket *storage.BucketHandle, found func(string) bool) error {
		wantsMore := true
		visit := func(object *storage.ObjectAttrs) bool {
			if !object.Deleted.IsZero() || !object.SoftDeleteTime.IsZero() {
				wantsMore = found(object.Name)
			}
			return wantsMore
		}
		err := walk(ctx, bucket, storage.Query{Prefix: prefix, Versions: true}, visit)
		if err != nil || !wantsMore {
			return err
		}
		err = walk(ctx, bucket, storage.Query{Prefix: prefix, SoftDeleted: true}, visit)
		if refusal, ok := errors.AsType[*blob.Error](err); ok && refusal.Status == http.StatusBadRequest {
			return nil // The bucket has no soft delete policy.
		}
		return err
	})
}

// walk calls visit for each object of a query, until visit returns false.
func walk(ctx context.Context, bucket *storage.BucketHandle, query storage.Query, visit func(*storage.ObjectAttrs) bool) error {
	query.Projection = storage.ProjectionNoACL
	objects := bucket.Objects(ctx, &query)
	for {
		object, err := objects.Next()
		if errors.Is(err, iterator.Done) {
			return nil
		}
		if err != nil {
			return classify(ctx, err)
		}
		if !visit(object) {
			return nil
		}
	}
}
