package couchflow

import (
	"bytes"
	"context"
	"encoding/json"

	"github.com/couchflow/couchflow/internal/engine/filerefs"
	"github.com/couchflow/couchflow/internal/engine/optional"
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
	// Removed has the attachments that Change no longer lists because a transformer removed
	// their stubs or blobs from the body. A handler should not copy or name them.
	Removed []Attachment
	// Transform runs the transformers on another state of the same document, to learn which
	// attachments they would keep. It is valid only during Handle, and may be nil.
	Transform func(ctx context.Context, c Change) (Change, error)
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

// splitAttachments takes out of c.Attachments those whose stubs or blobs are in the source's
// body and no longer in c's, and returns them.
func splitAttachments(sourceDoc json.RawMessage, c Change) (_ Change, removed []Attachment) {
	if len(c.Attachments) == 0 || bytes.Equal(sourceDoc, c.Doc) {
		return c, nil
	}
	edit := filerefs.Compare(sourceDoc, c.Doc)
	var kept []Attachment
	for _, a := range c.Attachments {
		if edit.KeepsAttachment(a.Name) {
			kept = append(kept, a)
		} else {
			removed = append(removed, a)
		}
	}
	c.Attachments = kept
	return c, removed
}

// transformOnTrial is [AttachmentRequest.Transform]. Its errors have the class that they
// would have in the transform stage.
func (r *run) transformOnTrial(ctx context.Context, c Change) (Change, error) {
	var result Change
	err := r.policies[StageTransform].attempt(ctx, func(ctx context.Context) (err error) {
		result, err = r.applyTransformers(ctx, c)
		return err
	})
	if err != nil {
		return c, err
	}
	result, _ = splitAttachments(c.Doc, result)
	return result, nil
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

func checkLinks(sink Sink, q LinkQuery) error {
	if checker, ok := optional.As[LinkChecker](sink); ok {
		return checker.CheckLinks(q)
	}
	return nil
}

// validateLinks refuses a write-back that would leave files which nothing names.
func (c *config) validateLinks() {
	requirer, ok := optional.As[LinkRequirer](c.attachments)
	if !ok || requirer.RequiredLinks() == "" {
		return
	}
	err := checkLinks(c.sink, LinkQuery{Field: requirer.RequiredLinks()})
	c.require(err == nil, "WithAttachments",
		"the write-back removes documents from the source, so the sink must store the links to their files: %w", err)
}
