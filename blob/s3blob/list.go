package s3blob

import (
	"context"
	"encoding/hex"
	"iter"
	"net/http"
	"net/url"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/couchflow/couchflow/blob"
)

// List implements [blob.Lister]. It needs the right s3:ListBucket.
func (s *Store) List(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	return s.list(ctx, prefix, nextPage)
}

// A pageReader returns the entries of a listing's next page.
type pageReader func(context.Context, *s3.ListObjectsV2Paginator) ([]blob.Entry, error)

func (s *Store) list(ctx context.Context, prefix string, readPage pageReader) iter.Seq2[blob.Entry, error] {
	return s.conn.List(ctx, prefix, func(client *s3.Client, found func(blob.Entry) bool) error {
		input := &s3.ListObjectsV2Input{Bucket: &s.cfg.Bucket, Prefix: &prefix, EncodingType: types.EncodingTypeUrl}
		pages := s3.NewListObjectsV2Paginator(client, input)
		for pages.HasMorePages() {
			entries, err := readPage(ctx, pages)
			if err != nil {
				return err
			}
			for _, entry := range entries {
				if !found(entry) {
					return nil
				}
			}
		}
		return nil
	})
}

func nextPage(ctx context.Context, pages *s3.ListObjectsV2Paginator) ([]blob.Entry, error) {
	page, err := pages.NextPage(ctx)
	if err != nil {
		return nil, classify(ctx, err)
	}
	entries := make([]blob.Entry, len(page.Contents))
	for i, object := range page.Contents {
		entries[i] = entryOf(object, page.EncodingType)
	}
	return entries, nil
}

func entryOf(object types.Object, encoding types.EncodingType) blob.Entry {
	entry := blob.Entry{Key: decodeKey(object.Key, encoding), Size: aws.ToInt64(object.Size)}
	// The tag of an object that came in parts ends in their number, and is no digest of the content.
	if tag, err := hex.DecodeString(strings.Trim(aws.ToString(object.ETag), `"`)); err == nil {
		entry.MD5 = tag
	}
	return entry
}

// decodeKey undoes the encoding that lets a reply in XML have any key. Not every
// compatible store applies it.
func decodeKey(key *string, encoding types.EncodingType) string {
	decoded, err := url.QueryUnescape(aws.ToString(key))
	if err != nil || encoding != types.EncodingTypeUrl {
		return aws.ToString(key)
	}
	return decoded
}

// ListOldVersions implements [blob.VersionLister]. It needs the right s3:ListBucketVersions.
func (s *Store) ListOldVersions(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	return s.conn.List(ctx, prefix, func(client *s3.Client, found func(blob.Entry) bool) error {
		pages := s3.NewListObjectVersionsPaginator(client, &s3.ListObjectVersionsInput{Bucket: &s.cfg.Bucket, Prefix: &prefix})
		for pages.HasMorePages() {
			page, err := pages.NextPage(ctx)
			if status, _ := response(err); status == http.StatusNotImplemented { // The store has no versioning.
				return nil
			}
			if err != nil {
				return classify(ctx, err)
			}
			for _, version := range page.Versions {
				if !aws.ToBool(version.IsLatest) && !found(blob.Entry{Key: aws.ToString(version.Key)}) {
					return nil
				}
			}
		}
		return nil
	})
}
