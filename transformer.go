package couchflow

import (
	"context"
	"errors"
	"fmt"
)

// ErrSkip drops a change on purpose. A transformer or an attachment handler
// returns it, and a sink names it in a [BatchError].
var ErrSkip = errors.New("change skipped")

// ErrUnmatched is what a transformer returns for a document that its filter does not
// select. It is an [ErrSkip], but the document may have matched before, so the pipeline
// also removes it from a sink that mirrors; see [WithUnmatched]. For a Delete or a
// Remove it drops only the body.
var ErrUnmatched = fmt.Errorf("the document does not match: %w", ErrSkip)

// A Transformer filters or reshapes changes. It must be safe for concurrent
// use, but never has the same document in two calls at once.
type Transformer interface {
	// Transform returns the change to deliver, [ErrUnmatched] for a document that its
	// filter does not select, or [ErrSkip] to drop this change alone. It must keep the
	// ID and Origin, so that a later tombstone finds what to delete, and must
	// not modify c.Doc or c.Attachments in place. An error without a class
	// rejects the document, unless it wraps that of a network, a timeout or a
	// database, which is transient.
	Transform(ctx context.Context, c Change) (Change, error)
}

// TransformerFunc makes a [Transformer] of a function.
type TransformerFunc func(ctx context.Context, c Change) (Change, error)

// Transform calls f.
func (f TransformerFunc) Transform(ctx context.Context, c Change) (Change, error) { return f(ctx, c) }
