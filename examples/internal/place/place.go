// Package place lets the examples take any store as an address:
//
//	./folder
//	s3://bucket/prefix         for MinIO, also set AWS_ENDPOINT_URL
//	gs://bucket/prefix
//	azure://container/prefix   set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING
//	https://example.com/prefix
//
// Credentials are found as each cloud's own tools find them.
package place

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
const Usage = "a `folder`, or an s3://, gs://, azure:// or https:// address"

// A Place is a store, and a folder in it.
type Place struct{ Address, Scheme, Bucket, Prefix string }

// Parse takes an address apart.
func Parse(address string) Place {
	p := Place{Address: address}
	if scheme, rest, isURL := strings.Cut(address, "://"); isURL {
		if p.Scheme = scheme; !strings.HasPrefix(scheme, "http") {
			p.Bucket, p.Prefix, _ = strings.Cut(rest, "/")
		}
	}
	return p
}

// Open returns the store, which the caller closes if it is an io.Closer.
func (p Place) Open() (blob.Store, error) {
	switch p.Scheme {
	case "":
		return fileblob.New(fileblob.Config{Root: p.Address})
	case "s3":
		return s3blob.New(s3blob.Config{Bucket: p.Bucket})
	case "gs":
		return gcsblob.New(gcsblob.Config{Bucket: p.Bucket})
	case "azure":
		return azureblob.New(azureblob.Config{
			Container: p.Bucket, AccountName: os.Getenv("AZURE_STORAGE_ACCOUNT"), ConnectionString: os.Getenv("AZURE_STORAGE_CONNECTION_STRING"),
		})
	case "http", "https":
		return httpblob.New(httpblob.Config{URL: p.Address})
	}
	return nil, fmt.Errorf("%s:// is none of s3, gs, azure, http and https", p.Scheme)
}
