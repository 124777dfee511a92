// Package blob is the small interface to object stores that the object sink and
// package attach write to. The stores are in its sub-packages, so that a program
// links only the SDKs that it uses, and package blobtest checks one of your own.
package blob

import (
	"context"
	"io"
	"iter"
	"time"
)

// A Store keeps objects under keys. It must be safe for concurrent use, and leave
// retries to the pipeline, except for one part of a large object. It may also be
// a [Getter], a [Lister], a [MetadataLister], a [VersionLister], a [Signer], a [LimitedSigner], a
// [WholeBodyStore], a [NamedStore] or a couchflow.Checker.
//
// Every store takes a key of up to 1,024 bytes of UTF-8 without control
// characters or backslashes, whose segments between slashes have 1 to 255 bytes
// and do not end in a dot. The stores of this module reject any other key.
type Store interface {
	// Put creates or replaces an object, and returns nil once it is durable.
	//
	// The object appears whole or not at all, and only after its body has returned
	// io.EOF itself, so a body can cancel the upload by failing at its very end. Put then
	// returns that error, with the class that it has.
	Put(ctx context.Context, o Object) error
	// Stat describes an object. If there is none, the error wraps [ErrNotFound].
	Stat(ctx context.Context, key string) (Info, error)
	// Delete removes an object. It also succeeds if there is no such object.
	Delete(ctx context.Context, key string) error
	// URL returns the permanent address of a key, which holds no credentials.
	URL(ctx context.Context, key string) (string, error)
}

// A Getter is a [Store] that can read its objects, which a verification needs.
type Getter interface {
	// Get returns an object's content, which the caller closes, and what [Store.Stat] would
	// return. If there is no such object, the error wraps [ErrNotFound]. Content that is cut
	// short ends in an error other than io.EOF.
	Get(ctx context.Context, key string) (io.ReadCloser, Info, error)
}

// A Lister is a [Store] that can tell which objects it has.
type Lister interface {
	// List yields each object whose key starts with prefix, in any order, and reads them as
	// they are needed. The prefix may be empty, and may end in the middle of a segment. The
	// listing has every object that was put before it began and is not deleted. An error
	// ends the listing.
	List(ctx context.Context, prefix string) iter.Seq2[Entry, error]
}

// A MetadataLister is a [Lister] whose listings can describe objects at no further request. The
// object sink then verifies revisions without reading each object.
type MetadataLister interface {
	// ListWithMetadata is like [Lister.List], but also sets each entry's Size, MD5 and Metadata,
	// all from one version of its object. It leaves MD5 or Metadata empty where the server does.
	ListWithMetadata(ctx context.Context, prefix string) iter.Seq2[Entry, error]
}

// A VersionLister is a [Store] that may keep the content of an object after the object is
// replaced or deleted, as a bucket with versioning or soft deletes does.
type VersionLister interface {
	// ListOldVersions is like [Lister.List], but yields a key for each such copy.
	ListOldVersions(ctx context.Context, prefix string) iter.Seq2[Entry, error]
}

// An Entry is an object in a listing. Only a [MetadataLister] need set more than the Key.
type Entry struct {
	Key  string
	Size int64
	// MD5 is the server's digest of the content, so it changes whenever the content does. For
	// some objects, such as encrypted ones on S3, the server gives another value that does so.
	MD5 []byte
	// Metadata is empty, or else what [Store.Stat] would return.
	Metadata map[string]string
}

// A Signer is a [Store] that can let anyone read an object for a while.
type Signer interface {
	// SignedURL returns a URL that works for lifetime. It does not check that the object exists.
	SignedURL(ctx context.Context, key string, lifetime time.Duration) (string, error)
}

// A LimitedSigner is a [Signer] whose URLs can stop working before their lifetime has
// passed, because the credentials that signed them expire.
type LimitedSigner interface {
	Signer
	// SignedURLExpiry returns the time until which a URL is sure to work, if it is
	// signed next with the given lifetime. It returns the zero time if that is unknown.
	SignedURLExpiry(ctx context.Context, lifetime time.Duration) (time.Time, error)
}

// A WholeBodyStore is a [Store] that may need each body to be verified, and its size to be known,
// before Put. It is for the authors of stores: implement it if your server can keep a truncated
// upload, or refuses a body of unknown length. Package attach then spools each file first.
type WholeBodyStore interface {
	// WantsWholeBodies reports whether the store needs that. The answer must not change.
	WantsWholeBodies() bool
}

// A NamedStore is a [Store] that names its kind. It is for the authors of stores: implement it
// to set the label "provider" of the object sink's metrics, which is otherwise "custom".
type NamedStore interface {
	// Provider returns a short name, such as "s3".
	Provider() string
}

// An Object is the argument of [Store.Put].
type Object struct {
	Key string
	// Body is read as it is sent, and is not used after Put returns. Nil is empty.
	Body io.Reader
	// Size is the length of Body, or 0 if that is unknown. If it is wrong, Put fails.
	Size int64
	// ContentType is by default application/octet-stream.
	ContentType string
	// Metadata is added to the store's own. Names of lower-case letters and digits,
	// and values in ASCII, suit every store that keeps any. Azure refuses a hyphen
	// in a name, and nginx by default drops a header with an underscore.
	Metadata map[string]string
}

// Info describes a stored object. Not every store keeps the content type and the metadata.
type Info struct {
	// Size is -1 if the store does not say.
	Size        int64
	ContentType string
	// Metadata has its names in lower case.
	Metadata map[string]string
}
