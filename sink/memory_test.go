package sink_test

import (
	"context"
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink"
	"github.com/couchflow/couchflow/sink/sinktest"
)

func TestMemoryConformance(t *testing.T) {
	sinktest.Run(t, func(*testing.T) sinktest.Target {
		memory := sink.NewMemory()
		lookup := func(_ context.Context, key couchflow.DocKey) (json.RawMessage, error) {
			for _, c := range memory.Docs() {
				if c.Key() == key {
					return c.Doc, nil
				}
			}
			return nil, nil
		}
		return sinktest.Target{Sink: memory, Lookup: lookup, SeparatesOrigins: true}
	})
}

func TestMemoryShowsDocumentsAndChangesUntilTheyAreErased(t *testing.T) {
	memory := sink.NewMemory()
	b, a1, a2 := upsert("b", `{"n":1}`), upsert("a", `{"n":2}`), upsert("a", `{"n":3}`)
	elsewhere := upsert("a", `{"n":4}`)
	elsewhere.Origin = "elsewhere"
	require.NoError(t, memory.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{b, a1, a2, elsewhere}}))

	// What the caller is given is a copy.
	clear(memory.Doc("a"))
	clear(memory.Docs()[0].Doc)
	clear(memory.Changes()[0].Doc)
	require.Equal(t, a2.Doc, memory.Doc("a"))
	require.Nil(t, memory.Doc("c"))
	require.Equal(t, []couchflow.Change{a2, elsewhere, b}, memory.Docs())
	require.Equal(t, []couchflow.Change{b, a1, a2, elsewhere}, memory.Changes())

	erasure, err := memory.Erase(t.Context(), []couchflow.Change{{ID: "a", Op: couchflow.Remove}, {ID: "c", Op: couchflow.Remove}})
	require.NoError(t, err)
	require.Equal(t, couchflow.Erasure{Rows: 1}, erasure)
	require.Equal(t, []couchflow.Change{b, elsewhere}, memory.Changes())
}
