package couchflow_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func TestWhetherAnAbsentSourceHaltsDependsOnEarlierRuns(t *testing.T) {
	const outage = time.Hour
	for _, tt := range []struct {
		name               string
		cause              error
		hasRun, startsOver bool
		// haltsAfter is the least time until the job halts, or outage if it outlasts that.
		haltsAfter time.Duration
	}{
		{"a proxy's reply at first set-up halts at once", couchflow.ErrNotSource, false, false, 0},
		{"a proxy's reply later is an outage", couchflow.ErrNotSource, true, false, outage},
		{"a missing database at first set-up halts at once", couchflow.ErrSourceMissing, false, true, 0},
		{"a missing database later halts after the longest backoff", couchflow.ErrSourceMissing, true, false, 30 * time.Second},
		{"a job that may start over waits for its database", couchflow.ErrSourceMissing, true, true, outage},
	} {
		t.Run(tt.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				source := newFeedLog(10)
				source.fill(1)
				options := []couchflow.Option{
					couchflow.WithSource(source), couchflow.WithSink(&testenv.Recorder{}), couchflow.WithCheckpoints(checkpoint.NewMemory()),
				}
				if tt.startsOver {
					options = append(options, couchflow.WithStartOver())
				}
				catchUp := func() error {
					p, err := couchflow.New(job, options...)
					require.NoError(t, err)
					return p.CatchUp(t.Context())
				}
				if tt.hasRun {
					require.NoError(t, catchUp())
				}

				began := time.Now()
				source.beforeNext = func(context.Context) error {
					if time.Since(began) < outage {
						return fmt.Errorf("read the feed: %w", tt.cause)
					}
					return nil
				}
				err := catchUp()
				require.GreaterOrEqual(t, time.Since(began), tt.haltsAfter)
				require.LessOrEqual(t, time.Since(began), 3*tt.haltsAfter)
				if tt.haltsAfter == outage {
					require.NoError(t, err)
					return
				}
				require.ErrorIs(t, err, tt.cause)
				require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
			})
		})
	}
}

func TestMissingSourceGetsItsGraceAgainAfterAnotherOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := newFeedLog(1)
		source.fill(2)
		results := []error{nil, couchflow.ErrSourceMissing}
		for range 20 { // Their delays add up to minutes.
			results = append(results, errors.New("connection refused"))
		}
		results = append(results, couchflow.ErrSourceMissing, nil)
		source.beforeNext = func(context.Context) error {
			result := results[0]
			results = results[1:]
			return result
		}
		p, err := couchflow.New(job, couchflow.WithSource(source), couchflow.WithSink(&testenv.Recorder{}))
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))
		require.Empty(t, results)
	})
}
