package flow

import "context"

// A Revision names one revision of a document.
type Revision struct{ Origin, ID, Rev string }

type rereadsKey struct{}

// WithRereads returns the context for a write in which some changes do not come from the feed. A
// replay, a backfill or a repair has read them as their documents' present state.
func WithRereads(ctx context.Context, rereads map[Revision]bool) context.Context {
	return context.WithValue(ctx, rereadsKey{}, rereads)
}

// Rereads returns what was given to [WithRereads], or nil.
func Rereads(ctx context.Context) map[Revision]bool {
	rereads, _ := ctx.Value(rereadsKey{}).(map[Revision]bool)
	return rereads
}
