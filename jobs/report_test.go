package jobs

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

func TestJobOnSeveralReplicasHasEachWarningOnce(t *testing.T) {
	sum := couchflow.Status{Warnings: []string{"a", "b"}}
	addPipelineStatus(&sum, couchflow.Status{})
	addPipelineStatus(&sum, couchflow.Status{Warnings: []string{"b", "c"}})
	require.Equal(t, []string{"a", "b", "c"}, sum.Warnings)
}
