package couchflow_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/engine/flow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/sink"
)

// refusingMember cannot keep origins apart.
type refusingMember struct{ couchflow.Sink }

func (refusingMember) CheckManyOrigins(context.Context) error { return errors.New("set KeyByOrigin") }

func fanOutPipeline(t *testing.T, source couchflow.Source, sinks ...couchflow.Sink) *couchflow.Pipeline {
	p, err := couchflow.New("orders", couchflow.WithSource(source), couchflow.WithSink(fanOut(t, sinks...)), couchflow.WithCheckpoints(checkpoint.NewMemory()))
	require.NoError(t, err)
	return p
}

func TestFanOutIsRefusedIfAMemberWouldMixOrigins(t *testing.T) {
	withOrigins(t, func(t *testing.T, _ *rig, server *logServer) {
		server.put("a", "doc")
		copies := sink.NewMemory()
		err := fanOutPipeline(t, server, copies, sink.Mirror(refusingMember{copies})).CatchUp(t.Context())
		require.ErrorContains(t, err, "sink 2 of the fan-out: set KeyByOrigin")
		require.Empty(t, copies.Changes())
	})
}

func TestAMemberOfAFanOutCanFailOneOrigin(t *testing.T) {
	withOrigins(t, func(t *testing.T, _ *rig, server *logServer) {
		server.put("a", "doc")
		server.fill("b", 50)
		lacksATopic := couchflow.SinkFunc(func(ctx context.Context, b couchflow.Batch) error {
			var failed couchflow.BatchError
			for i, c := range b.Changes {
				assert.NotEmpty(t, flow.Instances(ctx)[c.Origin], "a sink learns each origin's instance")
				if c.Origin == "a" {
					failed.Add(i, errs.OfOrigin(couchflow.Fatal(errors.New("there is no topic"))))
				}
			}
			return failed.Err()
		})
		p := fanOutPipeline(t, server, sink.NewMemory(), lacksATopic)
		require.ErrorContains(t, p.CatchUp(t.Context()), "there is no topic")
		require.EqualValues(t, 50, p.Status().Counts.Written)
		require.Equal(t, 1, p.Status().Origins.Failing)
	})
}
