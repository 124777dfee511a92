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

func TestJobOnSeveralReplicasHasTheSumOfTheirDrift(t *testing.T) {
	withDrift := func(paths ...couchflow.DriftPath) (s couchflow.Status) {
		s.Copy.Drift.Paths = paths
		return s
	}
	first := withDrift(couchflow.DriftPath{Path: "$.b", Count: 1})
	sum := first
	addPipelineStatus(&sum, withDrift(couchflow.DriftPath{Path: "$.a", Count: 2}, couchflow.DriftPath{Path: "$.b", Count: 3}))
	require.Equal(t, []couchflow.DriftPath{{Path: "$.a", Count: 2}, {Path: "$.b", Count: 4}}, sum.Copy.Drift.Paths)
	require.EqualValues(t, 1, first.Copy.Drift.Paths[0].Count)
}
