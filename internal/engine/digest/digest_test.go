package digest

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

func key(i int) Key { return Key{"db", strconv.Itoa(i)} }

// filled returns a comparison whose sink was listed in the opposite order, and has more documents than there are buckets.
func filled(sinkRev string) *Comparison {
	const documents = 200_000
	c := New(1)
	for i := range documents {
		c.AddToSource(key(i), "1-a")
		c.AddToSink(0, key(documents-1-i), sinkRev)
	}
	return c
}

func TestEqualSidesHaveNoCandidates(t *testing.T) {
	for _, sinkRev := range []string{"1-a", ""} {
		c := filled(sinkRev)
		require.False(t, c.AnyMayDiffer())
		require.False(t, c.AnyMayBeExtra(0))
	}
}

func TestEveryDifferenceIsACandidate(t *testing.T) {
	c := filled("1-a")
	missing, stale, extra := key(-1), key(-2), key(-3)
	c.AddToSource(missing, "1-a")
	c.AddToSource(stale, "2-a")
	c.AddToSink(0, stale, "1-a")
	require.True(t, c.MayDiffer(missing))
	require.True(t, c.MayDiffer(stale))

	c.NoteAbsent(missing)
	require.False(t, c.AnyMayBeExtra(0))
	c.AddToSink(0, extra, "1-a")
	require.True(t, c.MayBeExtra(0, extra))

	c.ClearSink(0)
	require.True(t, c.MayDiffer(key(0)))
	require.False(t, c.AnyMayBeExtra(0))
}

func TestSmallComparisonIsCheapAndExact(t *testing.T) {
	c := New(1)
	c.AddToSource(key(1), "1-a")
	c.AddToSink(0, key(1), "1-a")
	require.False(t, c.AnyMayDiffer())

	c.AddToSink(0, key(2), "1-a")
	require.True(t, c.AnyMayDiffer())
	require.True(t, c.AnyMayBeExtra(0))
	require.Nil(t, c.source.dense)
	require.Nil(t, c.sinks[0].dense)
}
