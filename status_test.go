package couchflow_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

func TestReadyOnlyFromCatchingUpUntilTheStop(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		release := make(chan struct{})
		r.setFault(blockUntil(release))
		r.log.fill(25)
		require.False(t, r.build().Status().Ready())

		p, running := r.start()
		require.Equal(t, couchflow.StateFollowing, p.Status().State)
		require.False(t, p.Status().Ready(), "the first load is read, but not written")
		close(release)
		synctest.Wait()
		require.True(t, p.Status().Ready())
		pass(time.Hour)
		require.True(t, p.Status().Ready(), "an idle pipeline is ready")

		require.NoError(t, running.Stop())
		require.False(t, p.Status().Ready())
	})
}

func TestReadyInTrouble(t *testing.T) {
	busy := errors.New("busy")
	failEach := func(_ context.Context, b couchflow.Batch) error {
		var failed couchflow.BatchError
		for i := range b.Changes {
			failed.Add(i, busy)
		}
		return failed.Err()
	}
	hangOnFirst := func(ctx context.Context, b couchflow.Batch) error {
		if b.Changes[0].ID == "first" {
			return waitFor(ctx, time.After(2*time.Minute))
		}
		return nil
	}
	slow := func(ctx context.Context, _ couchflow.Batch) error { return waitFor(ctx, time.After(8*time.Second)) }
	locked := func(ctx context.Context, _ couchflow.Batch) error { return waitFor(ctx, time.After(2*time.Minute)) }

	for _, tt := range []struct {
		claim   string
		fault   func(context.Context, couchflow.Batch) error
		later   int // documents that follow the first
		options []couchflow.Option
		isReady bool
	}{
		{claim: "one document is retried", fault: failing("first", busy), isReady: true},
		{claim: "one document is retried while others pass", fault: failing("first", busy), later: 20, isReady: true},
		{claim: "one write hangs while later writes end", fault: hangOnFirst, later: 20, isReady: true},
		{claim: "the sink is slow but steady", fault: slow, later: 500, options: []couchflow.Option{couchflow.WithLimits(couchflow.Limits{MaxChanges: 10})}, isReady: true},
		{claim: "the table is locked", fault: locked},
		{claim: "the sink is down", fault: always(busy)},
		{claim: "the sink fails each document", fault: failEach, later: 20},
		{claim: "one document is told to wait", fault: failing("first", couchflow.RetryAfter(busy, 2*time.Minute)), isReady: true},
		{claim: "the others must wait with it", fault: failing("first", couchflow.RetryAfter(busy, 2*time.Minute)), later: 1},
		{claim: "a retried document blocks a sequential pipeline", fault: failing("first", busy), later: 1, options: []couchflow.Option{couchflow.WithSequential()}},
	} {
		t.Run(tt.claim, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				p, _ := r.start(tt.options...)
				r.setFault(tt.fault)
				r.log.put("first")
				synctest.Wait()
				r.log.fill(tt.later)
				pass(9 * time.Second)
				require.True(t, p.Status().Ready(), "a short stall does not count")
				for range 60 {
					pass(time.Second)
					require.Equal(t, tt.isReady, p.Status().Ready(), "stalled for %v", p.Status().StalledFor)
				}

				r.setFault(nil)
				pass(5 * time.Minute)
				require.True(t, p.Status().Ready())
			})
		})
	}
}

func TestReadyAlthoughADocumentOfTheFirstLoadIsRetried(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setFault(failing("doc3", errors.New("busy")))
		r.log.fill(25)
		p, _ := r.start()
		pass(time.Minute)
		require.Equal(t, couchflow.StateRetrying, p.Status().State)
		require.True(t, p.Status().Ready())
		r.setFault(nil)
	})
}

func TestReadyAlthoughARetriedDocumentKeepsChanging(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		p, _ := r.start()
		r.setFault(failing("a", errors.New("busy")))
		for range 30 {
			r.log.put("a")
			pass(time.Minute)
			require.True(t, p.Status().Ready())
		}
		r.setFault(nil)
	})
}

// A slowLeaser takes a second to answer a request for the lease.
type slowLeaser struct{ couchflow.Leaser }

func (l slowLeaser) Acquire(ctx context.Context, lease couchflow.Lease) (int64, error) {
	if err := waitFor(ctx, time.After(time.Second)); err != nil {
		return 0, err
	}
	return l.Leaser.Acquire(ctx, lease)
}

func TestNotReadyUntilItIsKnownWhoHasTheLease(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		lease := couchflow.WithLease(slowLeaser{&leaseClient{leases: &leases{}}}, leaseTime)
		for _, state := range []couchflow.State{couchflow.StateFollowing, couchflow.StateStandby} {
			p, _ := r.start(lease)
			require.False(t, p.Status().Ready())
			pass(2 * time.Second)
			require.Equal(t, state, p.Status().State)
			require.True(t, p.Status().Ready())
		}
	})
}

func TestNotReadyWhileTheSourceIsDown(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		var isDown atomic.Bool
		r.log.beforeNext = func(context.Context) error {
			if isDown.Load() {
				return errors.New("connection refused")
			}
			return nil
		}
		p, _ := r.start()
		isDown.Store(true)
		r.log.put("a")
		pass(11 * time.Second)
		require.False(t, p.Status().Ready())
		isDown.Store(false)
		pass(time.Minute)
		require.True(t, p.Status().Ready())
	})
}
