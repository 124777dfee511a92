package gcsblob

import (
	"context"
	"errors"
	"iter"
	"net/http"

	"cloud.google.com/go/storage"
	"google.golang.org/api/iterator"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// List implements [blob.Lister].
func (s *Store) List(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	return s.conn.List(ctx, prefix, func(bucket *storage.BucketHandle, found func(blob.Entry) bool) error {
		return walk(ctx, bucket, storage.Query{Prefix: prefix}, func(object *storage.ObjectAttrs) bool { return found(entryOf(object)) })
	})
}

// ListWithMetadata implements [blob.MetadataLister]. It is the same as List.
func (s *Store) ListWithMetadata(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	return s.List(ctx, prefix)
}

func entryOf(object *storage.ObjectAttrs) blob.Entry {
	return blob.Entry{Key: object.Name, Size: object.Size, MD5: object.MD5, Metadata: blobkit.LowerNames(object.Metadata)}
}

// ListOldVersions implements [blob.VersionLister], for noncurrent and soft-deleted objects.
func (s *Store) ListOldVersions(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	return s.conn.List(ctx, prefix, func(bucket *storage.BucketHandle, found func(blob.Entry) bool) error {
		wantsMore := true
		visit := func(object *storage.ObjectAttrs) bool {
			if !object.Deleted.IsZero() || !object.SoftDeleteTime.IsZero() {
				wantsMore = found(entryOf(object))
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
