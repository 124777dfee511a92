// Package driverutil holds helpers for sources, sinks, stores and transformers.
package driverutil

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/errs"
)

// RejectUnlessOutage marks err as a rejection, unless it tells of an outage or has another class.
// The pipeline does the same with the errors of a transformer.
func RejectUnlessOutage(err error) error {
	if errs.IsOutage(err) {
		return err
	}
	return couchflow.Reject(err)
}

// CallRecovering calls work, turns a panic into a fatal error, and logs the stack. It always returns:
// work has a goroutine of its own, so that runtime.Goexit cannot pass for success.
func CallRecovering(ctx context.Context, work func() error) error {
	result := make(chan error, 1)
	go func() {
		var err error
		var hasReturned bool
		defer func() {
			if cause := recover(); cause != nil {
				err = couchflow.Fatal(fmt.Errorf("panic: %v", cause))
				couchflow.EnvFrom(ctx).Logger.ErrorContext(ctx, "recovered from a panic", "error", err, "stack", string(debug.Stack()))
			} else if !hasReturned {
				err = couchflow.Fatal(errors.New("the call ended its goroutine"))
			}
			result <- err
		}()
		err = work()
		hasReturned = true
	}()
	return <-result
}

// BareTombstone returns a Delete or Remove without attachments, whose body has only _id, _rev, and
// _deleted or _removed.
func BareTombstone(c couchflow.Change) couchflow.Change {
	c.Doc = flow.TombstoneBody(c.ID, c.Rev, c.Op == couchflow.Remove)
	c.Attachments = nil
	return c
}

// CloneChange returns a copy of c that shares no slice with it.
func CloneChange(c couchflow.Change) couchflow.Change {
	c.Doc = slices.Clone(c.Doc)
	c.Conflicts = slices.Clone(c.Conflicts)
	c.Attachments = slices.Clone(c.Attachments)
	return c
}
