package flow

import "context"

// A SharingCheck reports whether the destination is shared at this moment. The pipeline calls it,
// perhaps concurrently, before each removal of an unmatched document. It must not block.
type SharingCheck func() bool

type checkKey struct{}

// WithSharingCheck returns a context for a run that keeps unmatched documents while check returns true.
func WithSharingCheck(ctx context.Context, check SharingCheck) context.Context {
	return context.WithValue(ctx, checkKey{}, check)
}

// SharingCheckFrom returns the context's check, or nil.
func SharingCheckFrom(ctx context.Context) SharingCheck {
	check, _ := ctx.Value(checkKey{}).(SharingCheck)
	return check
}
