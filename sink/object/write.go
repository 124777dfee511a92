package object

import (
	"bytes"
	"context"
	"maps"
	"sync/atomic"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// An objectWriter puts objects in a store. It is safe for concurrent use.
type objectWriter struct {
	store       blob.Store
	contentType string
	// addsSummaries is set if a verification can use [metaSummary], until the store refuses it.
	addsSummaries atomic.Bool
}

// put stores a body. A summary only makes verification cheaper, so it never keeps an object out of
// a store that has no room for it or takes no metadata.
func (w *objectWriter) put(ctx context.Context, key string, body []byte, metadata map[string]string) error {
	putWith := func(metadata map[string]string) error {
		return w.store.Put(ctx, blob.Object{Key: key, Body: bytes.NewReader(body), Size: int64(len(body)), ContentType: w.contentType, Metadata: metadata})
	}
	var summary string
	if w.addsSummaries.Load() {
		summary = summaryOf(body)
	}
	if summary == "" {
		return putWith(metadata)
	}
	withSummary := map[string]string{metaSummary: summary}
	maps.Copy(withSummary, metadata)
	refusal := putWith(withSummary)
	if !mayConcernMetadata(refusal) {
		return refusal
	}
	if err := putWith(metadata); err != nil {
		return err
	}
	if w.addsSummaries.CompareAndSwap(true, false) {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "the store refuses the metadata "+metaSummary+", so verifications must read each object",
			"error", refusal)
	}
	return nil
}

// mayConcernMetadata reports whether a write may have failed because of its metadata. A proxy that
// drops the header breaks the request's signature.
func mayConcernMetadata(err error) bool {
	reason := blobkit.ReasonOf(err)
	return reason == blob.ReasonClientError || reason == blob.ReasonAuth || reason == blob.ReasonAccessDenied
}
