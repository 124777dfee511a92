package driverutil

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"

	"github.com/couchflow/couchflow"
)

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
