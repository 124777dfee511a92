package couchflow

import (
	"cmp"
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

// A BatchTransformerFunc is a [Transformer] that gets up to 500 changes at a time, so that one
// lookup can serve them all. It edits the elements of changes, under the rules of Transform, and
// must keep their order. A batch holds a document once, and also has deletes and removals.
//
// The function names the changes that it fails, skips or does not select in a [*BatchError], with the
// errors that Transform would return. Any other error is about the whole batch. Without a class it
// is transient, so a lookup that is down loses nothing. If it is a rejection, the pipeline splits
// the batch to find the changes at fault.
type BatchTransformerFunc func(ctx context.Context, changes []Change) error

// Transform calls f with a batch of one. The pipeline uses it only if f is inside a transformer of your own.
func (f BatchTransformerFunc) Transform(ctx context.Context, c Change) (Change, error) {
	changes := []Change{c}
	failed, err := f.call(ctx, changes)
	return changes[0], cmp.Or(err, failed[0])
}

// call tells the failures of single changes from the failure of the whole batch, which it gives a class.
func (f BatchTransformerFunc) call(ctx context.Context, changes []Change) (failed map[int]error, err error) {
	failed, err = splitBatchError(f(ctx, changes), len(changes))
	if classificationOf(err).class == "" {
		err = Transient(err)
	}
	return failed, err
}
