package blobkit

import (
	"context"

	"golang.org/x/sync/errgroup"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/engine/optional"
)

// This file is for the callers of stores: the object sink and package attach.

// Check runs a store's check, if the store is a [couchflow.Checker].
func Check(ctx context.Context, store blob.Store) error {
	if checker, ok := optional.As[couchflow.Checker](store); ok {
		return Classify(checker.Check(ctx))
	}
	return nil
}

// Start is like [Check], but accepts an account that may only write. It also makes the store's
// series appear before their first event.
func Start(ctx context.Context, store blob.Store) error {
	if named, ok := optional.As[blob.NamedStore](store); ok {
		countRetries(ctx, named.Provider(), 0)
	}
	err := Check(ctx, store)
	if ReasonOf(err) == blob.ReasonAccessDenied {
		couchflow.EnvFrom(ctx).Logger.InfoContext(ctx, "the store could not be checked, since access was denied; "+
			"assuming that the account may write", "error", err)
		return nil
	}
	return err
}

// Location returns a text that tells a store from others, for a version. It is the address of a
// made-up key, which holds no credentials, or empty if the store gives no addresses. A store whose
// addresses do not show where it uploads to gives its own text, as a [couchflow.Versioner].
func Location(ctx context.Context, store blob.Store) string {
	if versioner, ok := optional.As[couchflow.Versioner](store); ok {
		return versioner.Version()
	}
	address, err := store.URL(ctx, "Couchflow") // The capital shows whether the store encodes names.
	if err != nil {
		return ""
	}
	return address
}

// Each calls work for up to limit items at once, and returns the error of each item. A failure
// stops no other item. A single item needs no goroutine; otherwise a panic becomes a fatal error.
func Each[T any](ctx context.Context, items []T, limit int, work func(T) error) []error {
	if len(items) == 1 {
		return []error{work(items[0])}
	}
	results := make([]error, len(items))
	var group errgroup.Group
	group.SetLimit(limit)
	for i, item := range items {
		group.Go(func() error {
			results[i] = driverutil.CallRecovering(ctx, func() error { return work(item) })
			return nil
		})
	}
	_ = group.Wait()
	return results
}
