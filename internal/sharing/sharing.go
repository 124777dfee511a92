// Package sharing lets the caller of a pipeline tell it that another job writes the same
// documents to its destination. What one job's filter refuses may then be the other's document.
package sharing

import "context"

// A Check reports whether the destination is shared at this moment. The pipeline calls it,
// perhaps concurrently, before each removal of an unmatched document. It must not block.
type Check func() bool

type checkKey struct{}

// WithCheck returns a context for a run that keeps unmatched documents while check returns true.
func WithCheck(ctx context.Context, check Check) context.Context {
	return context.WithValue(ctx, checkKey{}, check)
}

// CheckFrom returns the context's check, or nil.
func CheckFrom(ctx context.Context) Check {
	check, _ := ctx.Value(checkKey{}).(Check)
	return check
}
