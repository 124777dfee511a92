package jobs

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

func TestJobOnSeveralReplicasHasEachWarningOnce(t *testing.T) {
	var s snapshot
	s.take(sighting{Pipeline: couchflow.Status{Warnings: []string{"a", "b"}}})
	s.add(sighting{})
	s.add(sighting{Pipeline: couchflow.Status{Warnings: []string{"b", "c"}}})
	require.Equal(t, []string{"a", "b", "c"}, s.Pipeline.Warnings)
}
