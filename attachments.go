package couchflow

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"time"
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

// The rest of this file is what package attach and a source say to each other.

// ServerFeatures says what a source reads, and what its server can do with attachments.
type ServerFeatures struct {
	// Name is the product's, for messages.
	Name     string
	Origin   string
	Keyspace Keyspace
	// BlobsOnly is set if it serves files only singly, as properties of a document.
	BlobsOnly bool
	// Expiry is set if documents can expire.
	Expiry bool
}

// A FetchMode is a way to download the attachments of a document.
type FetchMode string

// The modes.
const (
	// FetchIndividual makes a request for each file.
	FetchIndividual FetchMode = "individual"
	// FetchBulk gets them all from _bulk_get.
	FetchBulk FetchMode = "bulk"
	// FetchMultipart gets them all with the document, as multipart/related.
	FetchMultipart FetchMode = "multipart"
)

// An AttachmentQuery asks for files of one revision.
type AttachmentQuery struct {
	ID, Rev string
	Names   []string
	Mode    FetchMode
	// Timeout is how long the server may be silent. The default is the source's.
	Timeout time.Duration
}

// AttachmentContent is a file as the server stores it, which is what its digest is of.
type AttachmentContent struct {
	Name string
	Body io.Reader
	// Gzipped is set if Body must be decompressed to give the user's file.
	Gzipped bool
}

// A Revision is the winning revision of a document.
type Revision struct {
	// Doc has _id, _rev and the stubs of its attachments, and can be written back
	// as it is. It is nil if the document is deleted, unknown or out of view.
	Doc json.RawMessage
	// Conflicted is set if the document has other live revisions.
	Conflicted bool
	// Expires is zero if the document does not expire, or the server does not say.
	Expires time.Time
}

// ErrConflict reports a write to a revision that is no longer the winning one.
var ErrConflict = errors.New("the document has changed")
