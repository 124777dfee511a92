package blobkit

import (
	"context"
	"errors"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// Check checks a store, if that can be checked.
func Check(ctx context.Context, store blob.Store) error {
	if checker, ok := optional.As[couchflow.Checker](store); ok {
		return Classify(checker.Check(ctx))
	}
	return nil
}

// CheckAtStart is Check, except that an account which may only write passes.
func CheckAtStart(ctx context.Context, store blob.Store) error {
	err := Check(ctx, store)
	if ReasonOf(err) == blob.ReasonAccessDenied {
		couchflow.EnvFrom(ctx).Logger.InfoContext(ctx, "the store could not be checked, and is taken on trust", "error", err)
		return nil
	}
	return err
}

// ReasonOf returns the reason of a store's error, or none for any other.
func ReasonOf(err error) blob.Reason {
	if failure, ok := errors.AsType[*blob.Error](err); ok {
		return failure.Reason
	}
	return ""
}
