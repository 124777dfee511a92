package couch_test

import (
	"context"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

func TestSinceNowNeedsADurableCheckpointStore(t *testing.T) {
	t.Parallel()
	build := func(cfg couch.Config, opts ...couchflow.Option) error {
		cfg.URL = "http://127.0.0.1:1/db"
		_, err := couchflow.New("test", append(opts, couchflow.WithSource(newSource(t, cfg)), couchflow.WithSink(&testenv.Recorder{}))...)
		return err
	}
	local := checkpoint.NewLocal(newSource(t, couch.Config{URL: "http://127.0.0.1:1/db"}))
	for name, opts := range map[string][]couchflow.Option{
		"none":   nil,
		"memory": {couchflow.WithCheckpoints(checkpoint.NewMemory())},
		"local":  {couchflow.WithCheckpoints(local)},
	} {
		require.ErrorContains(t, build(couch.Config{Since: "now"}, opts...), "LiveOnly", name)
		require.NoError(t, build(couch.Config{Since: "now", LiveOnly: true}, opts...), name)
		require.NoError(t, build(couch.Config{Since: "now"}, append(opts, couchflow.WithDryRun())...), name)
		require.NoError(t, build(couch.Config{}, opts...), name)
	}
	file := checkpoint.NewFile(filepath.Join(t.TempDir(), "checkpoints"))
	require.NoError(t, build(couch.Config{Since: "now"}, couchflow.WithCheckpoints(file)))
}

// savedPositions records the position of each save.
type savedPositions struct {
	*checkpoint.Memory
	positions []string
}

func (s *savedPositions) Save(ctx context.Context, c couchflow.Checkpoint) error {
	s.positions = append(s.positions, c.Position)
	return s.Memory.Save(ctx, c)
}

func TestSinceNowIsInTheFirstCheckpoint(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	db.Put("before", `"n":1`)
	store := &savedPositions{Memory: checkpoint.NewMemory()}
	source := newSource(t, couch.Config{URL: db.URL, Since: "now", LiveOnly: true})
	p, err := couchflow.New("test", couchflow.WithSource(source), couchflow.WithSink(&testenv.Recorder{}), couchflow.WithCheckpoints(store))
	require.NoError(t, err)
	require.NoError(t, p.CatchUp(t.Context()))
	require.Regexp(t, "^1-", store.positions[0])
}
