package azureblob

import (
	"context"
	"iter"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// List implements [blob.Lister]. It leaves out the directories of a hierarchical namespace.
func (s *Store) List(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	return s.list(ctx, prefix, container.ListBlobsInclude{Metadata: true}, func(item *container.BlobItem) bool { return !isDirectory(item) })
}

// ListWithMetadata implements [blob.MetadataLister]. It is the same as List.
func (s *Store) ListWithMetadata(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	return s.List(ctx, prefix)
}

func entryOf(item *container.BlobItem) blob.Entry {
	properties := valueOf(item.Properties)
	info := infoOf(properties.ContentLength, properties.ContentType, item.Metadata)
	return blob.Entry{Key: valueOf(item.Name), Size: info.Size, MD5: properties.ContentMD5, Metadata: info.Metadata}
}

func isDirectory(item *container.BlobItem) bool {
	for name, value := range item.Metadata {
		if strings.EqualFold(name, "hdi_isfolder") {
			return valueOf(value) == "true"
		}
	}
	return false
}

// ListOldVersions implements [blob.VersionLister], for versions, snapshots and soft-deleted blobs.
func (s *Store) ListOldVersions(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	include := container.ListBlobsInclude{Versions: true, Snapshots: true, Deleted: true}
	return s.list(ctx, prefix, include, func(item *container.BlobItem) bool {
		isOldVersion := valueOf(item.VersionID) != "" && !valueOf(item.IsCurrentVersion)
		return isOldVersion || valueOf(item.Snapshot) != "" || valueOf(item.Deleted)
	})
}

func (s *Store) list(
	ctx context.Context, prefix string, include container.ListBlobsInclude, isWanted func(*container.BlobItem) bool,
) iter.Seq2[blob.Entry, error] {
	return blobkit.Listing(s.name, prefix, func(found func(blob.Entry) bool) error {
		pages := s.container.NewListBlobsFlatPager(&container.ListBlobsFlatOptions{Prefix: &prefix, Include: include})
		for pages.More() {
			page, err := pages.NextPage(withoutRetries(ctx))
			if err != nil {
				return classify(ctx, err)
			}
			for _, item := range valueOf(page.Segment).BlobItems {
				if isWanted(item) && !found(entryOf(item)) {
					return nil
				}
			}
		}
		return nil
	})
}
