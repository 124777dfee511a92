package s3blob

import (
	"context"
	"iter"
	"net/http"
	"net/url"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/couchflow/couchflow/blob"
)

// List implements [blob.Lister]. It needs the right s3:ListBucket.
func (s *Store) List(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	return s.conn.List(ctx, prefix, func(client *s3.Client, found func(string) bool) error {
		input := &s3.ListObjectsV2Input{Bucket: &s.cfg.Bucket, Prefix: &prefix, EncodingType: types.EncodingTypeUrl}
		pages := s3.NewListObjectsV2Paginator(client, input)
		for pages.HasMorePages() {
			page, err := pages.NextPage(ctx)
			if err != nil {
				return classify(ctx, err)
			}
			for _, object := range page.Contents {
				if !found(decodeKey(object.Key, page.EncodingType)) {
					return nil
				}
			}
		}
		return nil
	})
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
	return s.conn.List(ctx, prefix, func(client *s3.Client, found func(string) bool) error {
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
				if !aws.ToBool(version.IsLatest) && !found(aws.ToString(version.Key)) {
					return nil
				}
			}
		}
		return nil
	})
}
