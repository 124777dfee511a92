package couchflow_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
)

func TestResetReadsWhatTheStartingPointSkipped(t *testing.T) {
	runningOrNot(t, func(t *testing.T, r *copyRig, load func(...couchflow.Option) *couchflow.Pipeline) {
		r.db.startsAtEnd = true
		p := load()
		require.Empty(t, r.table.all())
		before := r.saved()

		require.NoError(t, p.Reset(t.Context()))
		if err := p.CatchUp(t.Context()); errors.Is(err, couchflow.ErrRunning) {
			require.NoError(t, p.Sync(t.Context()))
		} else {
			require.NoError(t, err)
		}
		r.requireRightCopy()
		require.Greater(t, r.saved().ResetID, before.ResetID)
		require.EqualValues(t, 200, r.verify(p, couchflow.VerifyOptions{}).Checked, "the job now answers for every document")
	})
}

func TestResetOutlastsItsProcess(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		require.NoError(t, r.build().Reset(t.Context()))
		require.EqualValues(t, 200, r.load().Status().Counts.Written)
	})
}

func TestResetCuresACheckpointOfAnotherDatabase(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.db.instance = "first"
		p := r.load()
		r.db.instance = "second"
		require.ErrorIs(t, p.CatchUp(t.Context()), couchflow.ErrSourceReset)
		require.NoError(t, p.Reset(t.Context()))
		require.Empty(t, p.Status().Position)
		require.NoError(t, p.CatchUp(t.Context()))
	})
}

func TestResetIsNotUndoneByAWriteThatWasUnderWay(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		p, running := r.start(couchflow.WithLease(&leaseClient{leases: &leases{}}, leaseTime))
		r.setFault(delayed(5 * time.Second))
		r.log.put("b")
		pass(time.Second)

		require.NoError(t, p.Reset(t.Context()))
		require.Empty(t, r.position())
		require.NoError(t, p.Sync(t.Context()))
		require.Equal(t, []string{"a@1", "b@2", "a@1 b@2"}, r.writes())
		require.NoError(t, running.Stop())
		require.Equal(t, "2", r.position())
	})
}

func TestResetWorksWhileTheSourceIsDown(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		require.NoError(t, r.build().CatchUp(t.Context()))
		r.log.beforeNext = func(context.Context) error { return errors.New("connection refused") }
		p, _ := r.start()
		require.NoError(t, p.Reset(t.Context()))
		require.Empty(t, r.position())
	})
}

func TestResetFencesOffAnotherProcessWithoutALease(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.put("a")
		_, other := r.start()
		pass(time.Minute)
		require.NoError(t, r.build().Reset(t.Context()))
		r.log.put("b")
		require.ErrorIs(t, other.Wait(), couchflow.ErrFenced)
		require.Empty(t, r.position())
	})
}

func TestAResetThatFailsLeavesTheJobRunningWhereItWas(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		full := errors.New("the disk is full")
		r.checkpoints = hookedStore{r.checkpoints, func(_ context.Context, c couchflow.Checkpoint) error {
			if c.FromBeginning {
				return full
			}
			return nil
		}}
		r.log.put("a")
		p, _ := r.start()
		require.ErrorIs(t, p.Reset(t.Context()), full)
		r.log.put("b")
		require.NoError(t, p.Sync(t.Context()))
		require.Equal(t, []string{"a@1", "b@2"}, r.writes())
	})
}

func TestAResetThatIsGivenUpDoesNotHappenLater(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.setFault(delayed(10 * time.Second))
		r.log.put("a")
		p, _ := r.start()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, p.Reset(ctx), context.DeadlineExceeded)
		pass(time.Minute)
		require.Equal(t, []string{"a@1"}, r.writes())
		require.True(t, p.Status().Ready())
	})
}

func TestADryRunCannotReset(t *testing.T) {
	withCopy(t, func(t *testing.T, r *copyRig) {
		r.load()
		require.ErrorContains(t, r.build(couchflow.WithDryRun()).Reset(t.Context()), "dry run")
		require.NotEmpty(t, r.saved().Position)
	})
}
