package couchflow

import (
	"context"
	"encoding/json"
)

// An AttachmentHandler copies a document's files, after the transformers and
// before the sink. It must be safe for concurrent use, but never has the same
// document in two calls at once, write-backs included. Package attach has ours.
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
	// SourceDoc is the body as the source sent it. A write-back starts from the
	// source's body, never from Change.Doc.
	SourceDoc json.RawMessage
	// SourceOp is the source's too, which a transformer may have changed.
	SourceOp Op
	// Previous wraps the handler's last error for this change, if this is a retry.
	Previous error
}

// Handled is the result of an [AttachmentHandler].
type Handled struct {
	// Change goes to the sink. It must keep the request's ID and Origin.
	Change Change
	// WriteBack, if not nil, runs once the sink has stored Change, and never
	// otherwise. It may be called again after a failure.
	WriteBack func(ctx context.Context) error
}
