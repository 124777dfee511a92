package flow_test

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/engine/flow"
)

func TestSetHasWhatWasAddedAndLittleElse(t *testing.T) {
	const documents = 10_000
	set := flow.NewIDSet(2 * documents)
	for i := range documents {
		set.Add("db", strconv.Itoa(i))
	}
	falsePositives := 0
	for i := range documents {
		require.True(t, set.MayContain("db", strconv.Itoa(i)))
		if set.MayContain("other", strconv.Itoa(i)) {
			falsePositives++
		}
	}
	require.Less(t, falsePositives, documents/25)
}
