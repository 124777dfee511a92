package checkpoint_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
)

func TestALeaseHasOneHolderAtATime(t *testing.T) {
	t.Parallel()
	for name, open := range testsql.Databases() {
		t.Run(name, func(t *testing.T) {
			store, ctx, lease := checkpoint.NewSQL(open(t)), t.Context(), couchflow.Lease{Job: "job", Epoch: 100, Duration: time.Hour}
			if name == "SQLite" {
				_, err := store.Acquire(ctx, lease)
				require.ErrorContains(t, err, "needs PostgreSQL")
				return
			}
			race := func() (epoch int64) {
				var winners, won atomic.Int64
				var racing sync.WaitGroup
				for range 8 {
					racing.Go(func() {
						if epoch, err := store.Acquire(ctx, lease); !errors.Is(err, couchflow.ErrLeaseHeld) && assert.NoError(t, err) {
							winners.Add(1)
							won.Store(epoch)
						}
					})
				}
				racing.Wait()
				require.EqualValues(t, 1, winners.Load())
				return won.Load()
			}
			require.EqualValues(t, 100, race())
			require.NoError(t, store.Renew(ctx, lease))
			require.NoError(t, store.Renew(ctx, couchflow.Lease{Job: "job", Epoch: 100}))
			require.ErrorIs(t, store.Renew(ctx, lease), couchflow.ErrFenced, "a late renewal does not bring it back")
			require.EqualValues(t, 101, race())
			require.ErrorIs(t, store.Renew(ctx, lease), couchflow.ErrFenced)

			require.NoError(t, store.Renew(ctx, couchflow.Lease{Job: "job", Epoch: 101, Duration: 50 * time.Millisecond}))
			testenv.Eventually(t, "it has ended by itself", func() bool {
				epoch, _ := store.Acquire(ctx, lease)
				return epoch == 102
			})
		})
	}
}
