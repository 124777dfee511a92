package couchflow_test

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// inBackground returns a channel with the call's result, once nothing more happens at this instant.
func inBackground(t *testing.T, call func(context.Context) error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call(t.Context()) }()
	synctest.Wait()
	return result
}

func TestSyncWaitsForAChangeThatTheFeedHasYetToShow(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.beforeNext = func(ctx context.Context) error { return waitFor(ctx, time.After(time.Second)) }
		p, _ := r.start(couchflow.WithLimits(couchflow.Limits{MaxWait: time.Hour}))
		began := time.Now()
		for i := range 50 {
			id := "doc" + strconv.Itoa(i)
			r.log.put(id)
			require.NoError(t, p.Sync(t.Context()))
			require.Len(t, r.writes(), i+1)
		}
		require.Less(t, time.Since(began), time.Hour, "a batch does not wait to fill")
	})
}

func TestSyncWaitsForEarlierChangesOnly(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p, _ := r.start()
		r.setFault(failing("early", errors.New("busy")))
		r.log.put("early")
		synced := inBackground(t, p.Sync)
		pass(time.Minute)
		require.Empty(t, synced)

		r.setFault(failing("late", errors.New("busy")))
		r.log.put("late")
		pass(time.Minute)
		require.NoError(t, <-synced)
		require.Equal(t, 1, p.Status().Pending)
		r.setFault(nil)
	})
}

func TestSyncWaitsForTheChangeThatReplacesOne(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p, _ := r.start()
		r.setFault(failing("a", errors.New("busy")))
		r.log.put("a", "a")
		synced := inBackground(t, p.Sync)
		r.log.put("a", "a")
		pass(time.Minute)
		require.Empty(t, synced)
		r.setFault(nil)
		require.NoError(t, <-synced)
		require.Equal(t, "a@4", r.writes()[len(r.writes())-1])
	})
}

func TestSyncReturnsOnceARejectedChangeIsInTheDLQ(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		slowQueue := hookedQueue{r.queue, func(ctx context.Context) error { return waitFor(ctx, time.After(time.Second)) }}
		p, _ := r.start(couchflow.WithDLQ(slowQueue))
		r.setFault(failing("bad", couchflow.Reject(errors.New("too long"))))
		r.log.put("bad")
		require.NoError(t, p.Sync(t.Context()))
		require.Len(t, r.deadLetters(), 1)
	})
}

func TestConcurrentSyncsShareOneFeed(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.beforeNext = func(ctx context.Context) error { return waitFor(ctx, time.After(time.Second)) }
		p, _ := r.start()
		pass(time.Minute) // The feed catches up.
		var results []<-chan error
		for range 100 {
			results = append(results, inBackground(t, p.Sync))
		}
		for _, result := range results {
			require.NoError(t, <-result)
		}
		require.Len(t, r.log.opens, 3, "one feed for the run, one for the first call, and one for the calls that came meanwhile")
	})
}

func TestSyncWithoutARun(t *testing.T) {
	t.Run("it waits for a run that is about to begin", func(t *testing.T) {
		inBubble(t, func(t *testing.T, r *rig) {
			r.log.fill(25)
			p := r.build()
			synced := inBackground(t, p.Sync)
			testenv.Run(t, p)
			require.NoError(t, <-synced)
			require.EqualValues(t, 25, p.Status().Counts.Written)
		})
	})
	t.Run("it waits for the run that follows a CatchUp", func(t *testing.T) {
		inBubble(t, func(t *testing.T, r *rig) {
			p := r.build()
			require.NoError(t, p.CatchUp(t.Context()))
			synced := inBackground(t, p.Sync)
			testenv.Run(t, p)
			require.NoError(t, <-synced)
		})
	})
	t.Run("it gives up on a run that never begins", func(t *testing.T) {
		inBubble(t, func(t *testing.T, r *rig) {
			require.ErrorIs(t, r.build().Sync(t.Context()), couchflow.ErrNotRunning)
		})
	})
	t.Run("it gives the cause of a halt, during it and after it", func(t *testing.T) {
		inBubble(t, func(t *testing.T, r *rig) {
			p := r.build()
			halted := inBackground(t, p.Run)
			cause := couchflow.Fatal(errors.New("no such table"))
			r.setFault(always(cause))
			r.log.put("a")
			for range 2 {
				err := p.Sync(t.Context())
				require.ErrorIs(t, err, couchflow.ErrNotRunning)
				require.ErrorIs(t, err, cause)
			}
			require.ErrorIs(t, <-halted, cause)
		})
	})
}

func TestSyncEndsWithItsContextDuringAnOutage(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.beforeNext = func(context.Context) error { return errors.New("connection refused") }
		p, _ := r.start()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		err := p.Sync(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorContains(t, err, "connection refused")
	})
}

func TestASyncThatIsGivenUpLetsBatchesFillAgain(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p, _ := r.start(couchflow.WithLimits(couchflow.Limits{MaxWait: time.Hour}))
		r.setFault(failing("stuck", errors.New("busy")))
		r.log.put("stuck")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, p.Sync(ctx), context.DeadlineExceeded)

		r.log.put("a")
		pass(time.Minute)
		require.Zero(t, p.Status().Counts.Written)
		r.setFault(nil)
	})
}

func TestSyncWaitsForTheBackfillOfANewDestination(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		r.table.drop(docs(0, 200)...)
		r.table.version = "another table"
		r.table.fault = delayed(time.Second)
		p, _ := r.start()
		require.NoError(t, p.Sync(t.Context()))
		r.requireRightCopy()
	})
}

func TestAStandbyIsReadyButCannotSyncOrReset(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		lease := couchflow.WithLease(&leaseClient{leases: &leases{}}, leaseTime)
		r.log.put("a")
		_, holder := r.start(lease)
		standby, _ := r.start(lease)
		require.True(t, standby.Status().Ready())
		require.ErrorIs(t, standby.Sync(t.Context()), couchflow.ErrLeaseHeld)
		require.ErrorIs(t, standby.Reset(t.Context()), couchflow.ErrLeaseHeld)
		require.ErrorIs(t, r.build(lease).Reset(t.Context()), couchflow.ErrLeaseHeld)
		require.Equal(t, "1", r.position())

		require.NoError(t, holder.Stop())
		pass(leaseTime)
		require.NoError(t, standby.Sync(t.Context()))
	})
}
