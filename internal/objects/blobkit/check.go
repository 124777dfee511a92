package blobkit

import (
	"context"
	"errors"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// Check runs a store's check, if the store is a [couchflow.Checker].
func Check(ctx context.Context, store blob.Store) error {
	if checker, ok := optional.As[couchflow.Checker](store); ok {
		return Classify(checker.Check(ctx))
	}
	return nil
}

// CheckAtStart is like [Check], but accepts an account that may only write.
func CheckAtStart(ctx context.Context, store blob.Store) error {
	err := Check(ctx, store)
	if ReasonOf(err) == blob.ReasonAccessDenied {
		couchflow.EnvFrom(ctx).Logger.InfoContext(ctx, "the store could not be checked, since access was denied; "+
			"assuming that the account may write", "error", err)
		return nil
	}
	return err
}

// ReasonOf returns the reason of a store's error, or "" for any other error.
func ReasonOf(err error) blob.Reason {
	if failure, ok := errors.AsType[*blob.Error](err); ok {
		return failure.Reason
	}
	return ""
}
