package couchflow_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/engine/flow"
)

func TestSharedDestinationKeepsUnmatchedDocumentsUnlessRemovalIsAskedFor(t *testing.T) {
	for action, want := range map[couchflow.UnmatchedAction]string{
		"":                        "upsert a, upsert b, remove revoked",
		couchflow.RemoveUnmatched: "upsert a, upsert b, remove a, remove b, remove revoked",
	} {
		inBubble(t, func(t *testing.T, r *rig) {
			r.log.putKind("a", "open")
			r.log.putKind("b", "open")
			sink := &mirror{}
			r.catchUpInto(sink, couchflow.WithSequential())

			r.log.putKind("a", "closed")
			r.log.add(couchflow.Change{ID: "b", Op: couchflow.Remove, Unmatched: true})
			r.log.add(couchflow.Change{ID: "revoked", Op: couchflow.Remove})
			p := r.buildFor(sink, openOrders, couchflow.WithSequential(), couchflow.WithCheckpoints(r.checkpoints), couchflow.WithUnmatched(action))
			require.NoError(t, p.CatchUp(flow.WithSharingCheck(t.Context(), func() bool { return true })))
			require.Equal(t, want, operations(sink.Changes()))
		})
	}
}
