// Package blobprefix manages the part of a store that one template's keys are in: which
// origin owns it, which jobs write it, whether it is empty, and which of its objects are a
// document's. The object sink and package attach share it.
package blobprefix

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"iter"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/engine/optional"
	"github.com/couchflow/couchflow/internal/objects/blobkey"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// A Prefix is the keys of one template in one store. It is safe for concurrent use. It returns
// the store's errors unclassified.
type Prefix struct {
	Store blob.Store
	Key   *blobkey.Template
	// AllowMixedOrigins lets several origins write to the prefix.
	AllowMixedOrigins bool

	claims markerCache[[2]string] // by namespace and origin
	jobs   markerCache[marker]
	// originJobs has what a job with many origins has found about single origins. It is emptied
	// as originListings grows, so that its size does not depend on their number.
	originJobs     markerCache[marker]
	originListings atomic.Int64
	// inMemory stands in for the markers where the store cannot have them.
	inMemory driverutil.OriginGuards
	warnOnce sync.Once
}

// MetaOwner names the metadata that says which document an object belongs to. Its value is [OwnerOf].
const MetaOwner = "couchflowowner"

// MetaUploadedAt names metadata that every copy of an attachment has, and no document's object.
const MetaUploadedAt = "couchflowuploadedat"

// OwnerOf returns a hash of a document's origin and id. Stores have it, so it must not change.
func OwnerOf(doc couchflow.DocKey) string {
	return fmt.Sprintf("%.20x", sha256.Sum256(fmt.Appendf(nil, "%d:%s%d:%s", len(doc.Origin), doc.Origin, len(doc.ID), doc.ID)))
}

// Stat describes an object, with its metadata under the current names. The first release wrote
// them with underscores, such as couchflow_owner.
func (p *Prefix) Stat(ctx context.Context, key string) (blob.Info, error) {
	info, err := p.Store.Stat(ctx, key)
	info.Metadata = withCurrentNames(info.Metadata)
	return info, err
}

// Get opens an object, and describes it as Stat does. Its error wraps [errors.ErrUnsupported] if the
// store is no [blob.Getter].
func (p *Prefix) Get(ctx context.Context, key string) (io.ReadCloser, blob.Info, error) {
	getter, ok := optional.As[blob.Getter](p.Store)
	if !ok {
		return nil, blob.Info{}, fmt.Errorf("the store cannot read its objects: %w", errors.ErrUnsupported)
	}
	content, info, err := getter.Get(ctx, key)
	info.Metadata = withCurrentNames(info.Metadata)
	return content, info, err
}

func withCurrentNames(metadata map[string]string) map[string]string {
	if metadata[MetaOwner] != "" {
		return metadata
	}
	renamed := make(map[string]string, len(metadata))
	for name, value := range metadata {
		renamed[strings.ReplaceAll(name, "_", "")] = value
	}
	return renamed
}

// IsDeniedOrUnsupported reports whether the store lacks an operation, or the account may not use it.
func IsDeniedOrUnsupported(err error) bool {
	reason := blobkit.ReasonOf(err)
	return reason == blob.ReasonAccessDenied || reason == blob.ReasonClientError || errors.Is(err, errors.ErrUnsupported)
}

// CanList reports whether the store is a [blob.Lister].
func (p *Prefix) CanList() bool {
	_, ok := optional.As[blob.Lister](p.Store)
	return ok
}

func (p *Prefix) list(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	if lister, ok := optional.As[blob.Lister](p.Store); ok {
		return lister.List(ctx, prefix)
	}
	return func(yield func(blob.Entry, error) bool) {
		yield(blob.Entry{}, fmt.Errorf("the store cannot list: %w", errors.ErrUnsupported))
	}
}

// TryListing returns the error, if any, of a listing that is cheap however full the store is.
func (p *Prefix) TryListing(ctx context.Context) error {
	for _, err := range p.list(ctx, p.Key.Prefix()+markerDir) {
		return err
	}
	return nil
}

// IsEmpty implements [couchflow.EmptyChecker].
func (p *Prefix) IsEmpty(ctx context.Context) (bool, error) {
	// A bucket can be full of other things. A wrong "no" only makes a first load slower.
	const maxUnrelatedKeys = 10_000
	unrelatedKeys := 0
	for entry, err := range p.list(ctx, p.Key.Prefix()) {
		switch {
		case IsDeniedOrUnsupported(err):
			return false, errors.ErrUnsupported
		case err != nil:
			return false, err
		case isMarker(entry.Key):
		case p.Key.CanProduce(entry.Key) || unrelatedKeys == maxUnrelatedKeys:
			return false, nil
		default:
			unrelatedKeys++
		}
	}
	return true, nil
}

func valuesOf(ctx context.Context, doc *couchflow.Change) *blobkey.Values {
	return &blobkey.Values{Change: doc, Job: couchflow.EnvFrom(ctx).Job}
}

// KeysOf lists the keys that match a document.
func (p *Prefix) KeysOf(ctx context.Context, doc *couchflow.Change) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		values := valuesOf(ctx, doc)
		prefix, _ := p.Key.DocumentPrefix(values)
		for entry, err := range p.list(ctx, prefix) {
			isWanted := err != nil || !isMarker(entry.Key) && p.Key.Matches(entry.Key, values)
			if isWanted && !yield(entry.Key, err) {
				return
			}
		}
	}
}
