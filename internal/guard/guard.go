// Package guard is for a driver's own goroutines, since the pipeline guards only those that it has started.
package guard

import (
	"context"
	"fmt"
	"runtime/debug"

	"github.com/couchflow/couchflow"
)

// Call makes a fatal error of a panic in work, and logs its stack.
func Call(ctx context.Context, work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = couchflow.Fatal(fmt.Errorf("panic: %v", cause))
			couchflow.EnvFrom(ctx).Logger.ErrorContext(ctx, "recovered from a panic", "error", err, "stack", string(debug.Stack()))
		}
	}()
	return work()
}
