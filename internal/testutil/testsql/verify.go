package testsql

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

// Verdict compares one document, as [Batch] takes it, with what a sink holds.
func Verdict(t testing.TB, sink couchflow.Verifier, depth couchflow.Depth, doc string) couchflow.Verdict {
	t.Helper()
	verdicts, err := sink.Compare(t.Context(), Batch(doc).Changes, depth)
	require.NoError(t, err, "%.100s", doc)
	return verdicts[0]
}

// RequireTellsApart writes a document whose member v has a value. It requires the sink to
// find that document the same, and to find it stale with each of the other values and with null.
func RequireTellsApart(t testing.TB, sink interface {
	couchflow.Sink
	couchflow.Verifier
}, value string, others ...string,
) {
	t.Helper()
	doc := func(value string) string { return `{"_id":"a","v":` + value + `}` }
	require.NoError(t, sink.Write(t.Context(), Batch(doc(value))), value)
	require.Equal(t, couchflow.VerdictSame, Verdict(t, sink, couchflow.DepthContents, doc(value)), "%.100s", value)
	for _, other := range append(others, "null") {
		require.Equal(t, couchflow.VerdictStale, Verdict(t, sink, couchflow.DepthContents, doc(other)), "%.100s and %.100s", value, other)
	}
}
