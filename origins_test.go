package couchflow_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

func TestOriginsResumeFromTheirOwnPositions(t *testing.T) {
	withOrigins(t, func(t *testing.T, r *rig, server *logServer) {
		server.fill("a", 25)
		server.fill("b", 3)
		server.put("empty")
		require.NoError(t, r.build().CatchUp(t.Context()))
		require.Equal(t, "origins parts=1", r.position())
		require.Equal(t, "25", r.origin("a").Position)
		require.Equal(t, "3", r.origin("b").Position)

		server.put("b", "new")
		server.takeRequests()
		p, _ := r.start()
		pass(2 * time.Second)
		require.Equal(t, map[string]int{"b": 2}, server.takeRequests(), "only the origin that moved is read")
		require.EqualValues(t, 1, p.Status().Counts.Written)
		require.Equal(t, &couchflow.OriginSummary{Current: 3}, p.Status().Origins)
		require.Equal(t, couchflow.StateFollowing, p.Status().State)
		require.True(t, p.Status().Ready())

		server.put("c", "first")
		require.NoError(t, p.Sync(t.Context()))
		pass(2 * time.Second)
		origins, err := p.Origins(t.Context(), couchflow.OriginQuery{After: "b", Limit: 1})
		require.NoError(t, err)
		require.Len(t, origins, 1)
		require.Equal(t, "c", origins[0].Origin)
		require.Equal(t, "1", origins[0].Position)
		require.Equal(t, couchflow.OriginCurrent, origins[0].State)
	})
}
