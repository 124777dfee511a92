package couchflow

import (
	"context"
	"encoding/json"
	"errors"
)

// ErrSkip drops a change on purpose. A transformer or an attachment handler
// returns it, and a sink names it in a [BatchError].
var ErrSkip = errors.New("change skipped")

// A Transformer filters or reshapes changes. It must be safe for concurrent
// use, but never has the same document in two calls at once.
type Transformer interface {
	// Transform returns the change to deliver, or [ErrSkip]. It must keep the
	// ID and Origin, so that a later tombstone finds what to delete, and must
	// not modify c.Doc or c.Attachments in place. An error without a class
	// rejects the document.
	Transform(ctx context.Context, c Change) (Change, error)
}

// TransformerFunc makes a [Transformer] of a function.
type TransformerFunc func(ctx context.Context, c Change) (Change, error)

// Transform calls f.
func (f TransformerFunc) Transform(ctx context.Context, c Change) (Change, error) { return f(ctx, c) }

// An AttachmentHandler copies a document's files, after the transformers and
// before the sink. It must be safe for concurrent use, but never has the same
// document in two calls at once, write-backs included.
type AttachmentHandler interface {
	// Handle is called for every change, with or without attachments. It must
	// not alter the source; that is for [Handled.WriteBack]. In a dry run it
	// must write nothing at all. An error without a class is transient.
	Handle(ctx context.Context, req AttachmentRequest) (Handled, error)
}

// An AttachmentRequest is the input of an [AttachmentHandler].
type AttachmentRequest struct {
	// Change is the change as the transformers left it.
	Change Change
	// SourceDoc is the body as the source sent it. A write-back starts from
	// this, never from Change.Doc.
	SourceDoc json.RawMessage
}

// Handled is the result of an [AttachmentHandler].
type Handled struct {
	// Change goes to the sink. It must keep the request's ID and Origin.
	Change Change
	// WriteBack, if not nil, runs once the sink has stored Change, and never
	// otherwise. It may be called again after a failure.
	WriteBack func(ctx context.Context) error
}
