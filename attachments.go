package couchflow

import (
	"context"
	"encoding/json"
)

// An AttachmentHandler copies a document's files, after the transformers and
// before the sink. It must be safe for concurrent use, but never has the same
// document in two calls at once, write-backs included. It may also be a [FileVerifier], a
// [Versioner], a [LinkRequirer] or a [StateHolder]. Package attach implements it.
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
	// Removed has the attachments that Change no longer lists because a transformer removed
	// their stubs or blobs from the body. A handler should not copy or name them.
	Removed []Attachment
	// Transform runs the transformers on another state of the same document, to learn which
	// attachments they would keep. It is valid only during Handle, and may be nil.
	Transform func(ctx context.Context, c Change) (Change, error)
	// SourceDoc is the body as the source sent it. A write-back starts from the
	// source's body, never from Change.Doc.
	SourceDoc json.RawMessage
	// SourceOp is the op as the source sent it. A transformer may have changed Change.Op.
	SourceOp Op
	// Previous wraps the handler's last error for this change, if this is a retry.
	Previous error
	// IsRepair is set if a verification has found a difference in this document. The handler
	// should then check the content of its copies, and not trust their metadata.
	IsRepair bool
}

// Handled is the result of an [AttachmentHandler].
type Handled struct {
	// Change goes to the sink. It must keep the request's ID and Origin.
	Change Change
	// WriteBack, if not nil, runs once the sink has stored Change, and never
	// otherwise. It may be called again after a failure.
	WriteBack func(ctx context.Context) error
}

// A FileVerifier is an [AttachmentHandler] that can check the copies that it has made, for [Pipeline.Verify].
type FileVerifier interface {
	// VerifyFiles is called in place of Handle, and writes nothing. It returns [ErrSkip] where Handle
	// would. At [DepthRevisions] it need not look at any file, nor change the body.
	VerifyFiles(ctx context.Context, req AttachmentRequest, depth Depth) (VerifiedFiles, error)
}

// VerifiedFiles is the result of a [FileVerifier].
type VerifiedFiles struct {
	// Change is what Handle would give the sink, with [AnyValue] for each value that it
	// could not make again.
	Change Change
	// Missing counts the linked files whose copy is absent, or has another size or digest.
	Missing int
	// Unknown counts those about which the store cannot be asked.
	Unknown int
}

// A LinkRequirer is an [AttachmentHandler] whose write-backs can remove whole documents
// from the source. Only the sink's copy then says where their files are, so [New] refuses
// a [LinkChecker] that would leave the links out.
type LinkRequirer interface {
	// RequiredLinks returns the top-level member of a body that holds the links, or ""
	// if the write-backs remove no document.
	RequiredLinks() (field string)
}

// A LinkChecker is a [Sink] that may store only parts of a document. Any other sink is
// taken to store whole bodies.
type LinkChecker interface {
	// CheckLinks returns nil if the sink stores the links of every document that it
	// stores, and otherwise an error that says what to change. It does no I/O.
	CheckLinks(q LinkQuery) error
}

// A LinkQuery is the question put to a [LinkChecker].
type LinkQuery struct {
	// Field is the top-level member that holds the links. It is an object with a member
	// for each file, which has the file's "url" and "key".
	Field string
	// AllDocuments also requires that the sink skips no document. A fan-out sets it when
	// another of its sinks stores documents without their links.
	AllDocuments bool
}
