package couchflow_test

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// sequenced makes a Sequencer of a feedLog.
type sequenced struct{ *feedLog }

func (sequenced) Address() string                 { return "host/db" }
func (sequenced) Sequence(position string) string { return cmp.Or(position, "0") }
func (sequenced) CheckComplete() error            { return nil }

// A keeper is a sink that keeps progress.
type keeper struct {
	couchflow.Sink

	mu       sync.Mutex
	progress couchflow.FeedProgress
	saves    int
	fault    error
}

func newKeeper(sink couchflow.Sink, sequence string) *keeper {
	return &keeper{Sink: sink, progress: couchflow.FeedProgress{Sequence: sequence}}
}

func (k *keeper) KeepsProgress() bool { return true }

func (k *keeper) LoadProgress(context.Context) (string, error) {
	progress, _ := k.state()
	return progress.Sequence, nil
}

func (k *keeper) SaveProgress(_ context.Context, p couchflow.FeedProgress) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.fault == nil {
		k.progress = p
		k.saves++
	}
	return k.fault
}

func (k *keeper) state() (couchflow.FeedProgress, int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.progress, k.saves
}

func (k *keeper) setFault(err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.fault = err
}

// wrappedKeeper hides all the optional interfaces of a sink behind Unwrap.
type wrappedKeeper struct{ couchflow.Sink }

func (w wrappedKeeper) Unwrap() couchflow.Sink { return w.Sink }

func (r *rig) buildSequenced(sink couchflow.Sink, opts ...couchflow.Option) *couchflow.Pipeline {
	r.t.Helper()
	p, err := couchflow.New(job, append(opts, couchflow.WithSource(sequenced{r.log}), couchflow.WithSink(sink), couchflow.WithCheckpoints(r.checkpoints))...)
	require.NoError(r.t, err)
	return p
}

func TestOnlyAJobWithoutACheckpointTakesOver(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		r.log.fill(3)
		require.NoError(t, r.buildSequenced(wrappedKeeper{newKeeper(r, "2")}).CatchUp(t.Context()))
		r.log.put("a")
		ahead := newKeeper(r, "4")
		require.NoError(t, r.buildSequenced(ahead).CatchUp(t.Context()))
		require.Equal(t, []string{"doc3@3", "a@4"}, r.writes())
		progress, _ := ahead.state()
		require.Equal(t, couchflow.FeedProgress{Sequence: "4", PendingKnown: true}, progress)
	})
}

func TestProgressFollowsTheCheckpointAndIsRepeatedOnlyWhileHealthy(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		sink := newKeeper(r, "")
		r.log.fill(2)
		testenv.Run(t, r.buildSequenced(sink))
		pass(2 * time.Second)
		progress, savesBefore := sink.state()
		require.Equal(t, "2", progress.Sequence)
		pass(time.Minute)
		_, saves := sink.state()
		require.Equal(t, savesBefore+12, saves)

		release := make(chan struct{})
		r.setFault(blockUntil(release))
		r.log.put("slow")
		pass(6 * time.Second)
		progress, _ = sink.state()
		require.Equal(t, couchflow.FeedProgress{Sequence: "2", Pending: 1, PendingKnown: true}, progress)
		close(release)
		pass(2 * time.Second)

		r.setFault(always(errors.New("the sink is down")))
		r.log.put("failing")
		synctest.Wait()
		_, savesBefore = sink.state()
		pass(time.Minute)
		progress, saves = sink.state()
		require.Equal(t, "3", progress.Sequence)
		require.Equal(t, savesBefore, saves)
		r.setFault(nil)
	})
}

func TestProgressThatCannotBeSavedHaltsOnlyIfAPersonMustAct(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		sink := newKeeper(r, "")
		outage := errors.New("the table is locked")
		sink.setFault(outage)
		p := r.buildSequenced(sink)
		running := testenv.Run(t, p)
		r.log.fill(2)
		pass(10 * time.Second)
		require.Equal(t, "2", r.position())
		require.ErrorIs(t, p.Status().LastError, outage)

		sink.setFault(nil)
		pass(10 * time.Second)
		progress, _ := sink.state()
		require.Equal(t, "2", progress.Sequence)

		denied := couchflow.Fatal(errors.New("permission denied"))
		sink.setFault(denied)
		require.ErrorIs(t, running.Wait(), denied)
	})
}

// grantingLeaser grants every lease.
type grantingLeaser struct{}

func (grantingLeaser) Acquire(_ context.Context, l couchflow.Lease) (int64, error) {
	return max(l.Epoch, 2), nil
}
func (grantingLeaser) Renew(context.Context, couchflow.Lease) error { return nil }

func TestAPositionThatTheSourceRefusesIsNotRecorded(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		require.NoError(t, r.checkpoints.Save(t.Context(), couchflow.Checkpoint{Job: job, Position: "99", Epoch: 1}))
		sink := newKeeper(r, "0")
		err := r.buildSequenced(sink, couchflow.WithLease(grantingLeaser{}, time.Minute)).CatchUp(t.Context())
		require.ErrorIs(t, err, couchflow.ErrSourceReset)
		_, saves := sink.state()
		require.Zero(t, saves)
	})
}

func TestFanOutTakesOverOnlyFromASequenceThatEveryMemberHas(t *testing.T) {
	for name, tt := range map[string]struct {
		other func(couchflow.Sink) couchflow.Sink
		want  string
	}{
		"the same sequence": {func(s couchflow.Sink) couchflow.Sink { return newKeeper(s, "2") }, "doc3@3"},
		"another sequence":  {func(s couchflow.Sink) couchflow.Sink { return newKeeper(s, "1") }, "doc1@1 doc2@2 doc3@3"},
		"no progress":       {func(s couchflow.Sink) couchflow.Sink { return s }, "doc1@1 doc2@2 doc3@3"},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, r *rig) {
				r.log.fill(3)
				sink := newKeeper(&testenv.Recorder{}, "2")
				both, err := couchflow.FanOut(tt.other(r), sink)
				require.NoError(t, err)
				require.NoError(t, r.buildSequenced(both, couchflow.WithSequential()).CatchUp(t.Context()))
				require.Equal(t, tt.want, describe(r.stored.Changes()))
				progress, _ := sink.state()
				require.Equal(t, "3", progress.Sequence)
			})
		})
	}
}
