package process

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/rawjson"
)

// Typed decodes each document into a T with encoding/json, and lets edit change
// it, or return [couchflow.ErrUnmatched] or [couchflow.ErrSkip]. Edit is not called for
// a tombstone, which keeps only _id, _rev, and _deleted or _removed.
//
// Only what edit changed is written back, so T need not know every field. If edit
// changes an array, other than by appending, the fields that T lacks must follow
// the right elements. Give the element type a field that tells them apart and that
// edit leaves alone. A document is rejected if no field does, or if two disagree.
//
// Numbers decode into an interface as [json.Number]. A document that does not
// fit T is rejected.
func Typed[T any](edit func(ctx context.Context, doc *T) error) couchflow.Transformer {
	apply := editing(func(ctx context.Context, body string) (string, error) {
		doc, err := driverutil.Decode[T](body)
		if err != nil {
			return "", fmt.Errorf("process: %w", err)
		}
		before, err := encodeTyped(doc)
		if err != nil {
			return "", err
		}
		if err := edit(ctx, doc); err != nil {
			return "", err
		}
		after, err := encodeTyped(doc)
		if err != nil {
			return "", err
		}
		if !strings.HasPrefix(after, "{") {
			return "", couchflow.Reject(fmt.Errorf("process: the edited %T is not a JSON object", *doc))
		}
		return patch(body, before, after)
	})
	return newStep("Typed", func(ctx context.Context, c couchflow.Change) (couchflow.Change, error) {
		if c.Op != couchflow.Upsert {
			return driverutil.BareTombstone(c), nil
		}
		return apply(ctx, c)
	}, errorIf(edit == nil, "the function is nil"))
}

// encodeTyped leaves out the encoder's message, which may quote a value.
func encodeTyped[T any](doc *T) (string, error) {
	text, err := rawjson.Marshal(doc)
	if err == nil {
		return text, nil
	}
	if unsupported, ok := errors.AsType[*json.UnsupportedTypeError](err); ok {
		return "", couchflow.Reject(fmt.Errorf("process: %T cannot be encoded: %w", *doc, unsupported))
	}
	return "", couchflow.Reject(fmt.Errorf("process: %T cannot be encoded: a field failed with a %T", *doc, err))
}
