// Package location opens an object store from an address on the command line:
//
//	./directory
//	s3://bucket/prefix         for MinIO, also set AWS_ENDPOINT_URL
//	gs://bucket/prefix
//	azure://container/prefix   set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING
//	https://example.com/prefix
//
// Credentials are found as each cloud's own tools find them.
package location

import (
	"fmt"
	"os"
	"strings"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/azureblob"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/blob/gcsblob"
	"github.com/couchflow/couchflow/blob/httpblob"
	"github.com/couchflow/couchflow/blob/s3blob"
)

// Usage describes a flag that takes an address.
const Usage = "a `directory`, or an s3://, gs://, azure:// or https:// address"

// A Location is an object store and a key prefix in it. Scheme is empty for a local directory.
type Location struct{ Address, Scheme, Bucket, Prefix string }

// Parse splits an address into its parts.
func Parse(address string) Location {
	scheme, rest, isURL := strings.Cut(address, "://")
	if !isURL {
		return Location{Address: address}
	}
	if strings.HasPrefix(scheme, "http") {
		return Location{Address: address, Scheme: scheme}
	}
	bucket, prefix, _ := strings.Cut(rest, "/")
	return Location{Address: address, Scheme: scheme, Bucket: bucket, Prefix: prefix}
}

// Open returns the store, which the caller closes if it is an io.Closer.
func (l Location) Open() (blob.Store, error) {
	switch l.Scheme {
	case "":
		return fileblob.New(fileblob.Config{Root: l.Address})
	case "s3":
		return s3blob.New(s3blob.Config{Bucket: l.Bucket})
	case "gs":
		return gcsblob.New(gcsblob.Config{Bucket: l.Bucket})
	case "azure":
		return azureblob.New(azureblob.Config{
			Container:        l.Bucket,
			AccountName:      os.Getenv("AZURE_STORAGE_ACCOUNT"),
			ConnectionString: os.Getenv("AZURE_STORAGE_CONNECTION_STRING"),
		})
	case "http", "https":
		return httpblob.New(httpblob.Config{URL: l.Address})
	}
	return nil, fmt.Errorf("the scheme %s:// is not supported; use s3, gs, azure, http or https", l.Scheme)
}
