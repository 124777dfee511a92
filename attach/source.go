package attach

import (
	"context"

	"github.com/couchflow/couchflow/attach/attachsource"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// A Source is a database with attachments, such as a *couch.Source. To run any [Action],
// it must also be a [Writer].
type Source interface {
	// Features describes the server. It is called for each document with files, so it
	// should not make a request.
	Features(ctx context.Context) (attachsource.Features, error)
	// ReadAttachments calls found for each requested file, one file at a time, and stops at
	// the first error. It leaves out a file only if the revision certainly lacks it.
	ReadAttachments(ctx context.Context, q attachsource.Query, found func(attachsource.Content) error) error
	// ReadDocument returns the current winning revision of a document.
	ReadDocument(ctx context.Context, id string) (attachsource.Revision, error)
}

// A Writer is a [Source] that accepts write-backs.
type Writer interface {
	Source
	// WriteDocument replaces the revision that next.Doc names, or deletes the document if next.Doc
	// has _deleted. If another write came first, the error wraps [attachsource.ErrConflict].
	WriteDocument(ctx context.Context, next attachsource.Revision) error
}

// A ReplicatedSource is a [Source] whose answers can come from a replica that lags.
type ReplicatedSource interface {
	Source
	// ReadDocumentAfter is like ReadDocument, for a document that was seen at the revision
	// seenRev. It fails transiently while the answer is older than seenRev.
	ReadDocumentAfter(ctx context.Context, id, seenRev string) (attachsource.Revision, error)
}

// An Admin is a [Source] with the right to purge documents.
type Admin interface {
	Source
	// CheckPurge returns an error if the account may not purge. It changes nothing.
	CheckPurge(ctx context.Context) error
	// Purge removes the document. If the document has changed since ReadDocument returned
	// current, it stays, and the error wraps [attachsource.ErrConflict].
	Purge(ctx context.Context, current attachsource.Revision) error
}

// readDocument returns the winning revision, which is no older than seenRev. A stale answer
// must never count as proof that a file or a document is gone.
func readDocument(ctx context.Context, source Source, id, seenRev string) (attachsource.Revision, error) {
	if replicated, ok := optional.As[ReplicatedSource](source); ok {
		return replicated.ReadDocumentAfter(ctx, id, seenRev)
	}
	return source.ReadDocument(ctx, id)
}
