package flow

import "context"

type verifyingKey struct{}

// Verifying returns the context for a change that is transformed only to be compared with its copy.
func Verifying(ctx context.Context) context.Context {
	return context.WithValue(ctx, verifyingKey{}, true)
}

// IsVerifying reports whether ctx comes from [Verifying].
func IsVerifying(ctx context.Context) bool { return ctx.Value(verifyingKey{}) != nil }
