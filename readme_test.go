package couchflow_test

import (
	"context"
	"log/slog"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/source/couch"
)

func syncOrders(ctx context.Context) error {
	source, err := couch.New(couch.Config{URL: "http://admin:secret@localhost:5984/orders"})
	if err != nil {
		return err
	}
	sink, err := postgres.New(postgres.Config{URL: "postgres://localhost/shop"})
	if err != nil {
		return err
	}
	defer func() { _ = sink.Close() }()

	pipeline, err := couchflow.New("orders",
		couchflow.WithSource(source),
		couchflow.WithSink(sink),
		couchflow.WithCheckpoints(checkpoint.NewSQL(sink.DB())),
		couchflow.WithDLQ(dlq.NewSQL(sink.DB())),
		couchflow.WithLogger(slog.Default()),
	)
	if err != nil {
		return err
	}
	return pipeline.Run(ctx) // Follows the feed until ctx ends, then drains.
}

var _ = syncOrders // Compiled, but never run: its addresses are not ours.

func TestREADMEShowsTheFunctionAbove(t *testing.T) {
	readme, err := os.ReadFile("README.md")
	require.NoError(t, err)
	self, err := os.ReadFile("readme_test.go")
	require.NoError(t, err)
	_, example, found := strings.Cut(string(readme), "```go\n")
	require.True(t, found)
	example, _, _ = strings.Cut(example, "```")
	require.Contains(t, string(self), example)
}
