package couchflow_test

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

const leaseTime = 10 * time.Second

type leases struct {
	mu    sync.Mutex
	epoch int64
	ends  time.Time
}

// A leaseClient is one process's way to the leases.
type leaseClient struct {
	*leases
	isCutOff atomic.Bool
}

func (c *leaseClient) Acquire(ctx context.Context, l couchflow.Lease) (int64, error) {
	if c.isCutOff.Load() {
		return 0, waitFor[bool](ctx, nil)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Now().Before(c.ends) {
		return 0, couchflow.ErrLeaseHeld
	}
	c.epoch, c.ends = max(l.Epoch, c.epoch+1), time.Now().Add(l.Duration)
	return c.epoch, nil
}

func (c *leaseClient) Renew(ctx context.Context, l couchflow.Lease) error {
	if c.isCutOff.Load() {
		return waitFor[bool](ctx, nil)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if l.Epoch != c.epoch || !time.Now().Before(c.ends) {
		return couchflow.ErrFenced
	}
	c.ends = time.Now().Add(l.Duration)
	return nil
}

func TestAStandbyTakesOverAsSoonAsTheHolderHasDrained(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		lease := couchflow.WithLease(&leaseClient{leases: &leases{}}, leaseTime)
		r.log.put("a")
		first, holder := r.start(lease, couchflow.WithDrainTimeout(time.Hour))
		second, _ := r.start(lease, couchflow.WithDLQ(r.queue))
		pass(10 * leaseTime)
		require.Equal(t, couchflow.StateStandby, second.Status().State)
		_, err := second.Replay(t.Context())
		require.ErrorIs(t, err, couchflow.ErrNotRunning)

		const writeTime = 3*leaseTime + leaseTime/20 // The drain ends between two of the standby's polls.
		r.setFault(func(context.Context, couchflow.Batch) error { <-time.After(writeTime); return nil })
		r.log.put("b")
		synctest.Wait()
		epoch := first.Status().Epoch
		require.NoError(t, holder.Stop())
		require.Equal(t, couchflow.StateStandby, second.Status().State, "the lease is kept through a drain that outlasts it")
		pass(leaseTime / 10)
		require.Equal(t, couchflow.StateFollowing, second.Status().State)
		require.Greater(t, second.Status().Epoch, epoch)
		require.Equal(t, []string{"a@1", "b@2"}, r.writes())
	})
}

func TestAHolderThatCannotRenewStopsWritingBeforeItsLeaseEnds(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		client := &leaseClient{leases: &leases{}}
		cancelled := make(chan time.Time, 1)
		r.setFault(func(ctx context.Context, b couchflow.Batch) error {
			require.Equal(t, couchflow.Lease{Job: job, Epoch: b.Epoch, Duration: leaseTime}, couchflow.EnvFrom(ctx).Lease)
			<-ctx.Done()
			cancelled <- time.Now()
			return ctx.Err()
		})
		r.log.put("a")
		p, _ := r.start(couchflow.WithLease(client, leaseTime), couchflow.WithDLQ(r.queue))
		client.isCutOff.Store(true)
		require.Equal(t, leaseTime/5, client.ends.Sub(<-cancelled))
		pass(5 * leaseTime)
		require.Equal(t, couchflow.StateRetrying, p.Status().State)
		require.Len(t, r.writes(), 1)

		r.setFault(nil)
		client.isCutOff.Store(false)
		pass(leaseTime)
		require.Equal(t, "1", r.position())
		require.Empty(t, r.deadLetters())
	})
}

func TestAFencedWriteIsNeverDeadLettered(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		options := []couchflow.Option{couchflow.WithDLQ(r.queue), couchflow.WithPolicy(couchflow.StageSink, couchflow.Policy{OnFatal: couchflow.ActionDeadLetter})}
		r.setFault(always(couchflow.ErrFenced))
		r.log.put("a")
		require.ErrorIs(t, r.build(options...).Run(t.Context()), couchflow.ErrFenced)

		r.start(append(options, couchflow.WithLease(&leaseClient{leases: &leases{}}, leaseTime))...)
		r.setFault(nil)
		pass(leaseTime)
		require.Equal(t, "1", r.position(), "under a lease it has stood by, and then tried again")
		require.Empty(t, r.deadLetters())
	})
}

func TestALeaseRisesAboveACheckpointFromAFastClock(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		ahead := time.Now().Add(time.Hour).UnixMicro()
		require.NoError(t, r.checkpoints.Save(t.Context(), couchflow.Checkpoint{Job: job, Epoch: ahead}))
		r.log.put("a")
		require.NoError(t, r.build(couchflow.WithLease(&leaseClient{leases: &leases{}}, leaseTime)).CatchUp(t.Context()))
		require.Greater(t, r.batches[0].Epoch, ahead)
	})
}

// A sharedLog is a source whose feed the test hands over.
type sharedLog struct {
	*feedLog
	couchflow.CheckpointStore
	feed *logFeed
}

func (s *sharedLog) Holds(key couchflow.DocKey) bool { return key.ID != "another's" }

func (s *sharedLog) Open(ctx context.Context, req couchflow.OpenRequest) (couchflow.Feed, error) {
	feed, err := s.feedLog.Open(ctx, req)
	s.feed = feed.(*logFeed)
	return feed, err
}

func TestHandOverWaitsForTheDrainOrTheGraceAndKeepsTheFeed(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		source := &sharedLog{feedLog: r.log, CheckpointStore: r.checkpoints}
		var isMoving, failsOnce atomic.Bool
		moved := make(chan struct{})
		r.log.beforeNext = func(ctx context.Context) error {
			if failsOnce.Swap(false) {
				return errors.New("a passing failure")
			} else if !isMoving.Load() {
				return nil
			}
			err := waitFor(ctx, moved)
			source.feed.at, _ = strconv.Atoi(r.position())
			isMoving.Store(false)
			return err
		}
		handOver := func(grace time.Duration) (position string) {
			synctest.Wait()
			isMoving.Store(true)
			r.log.opens[0].HandOver(grace)
			defer func() { moved <- struct{}{} }()
			return r.position()
		}
		p, err := couchflow.New(job, couchflow.WithSource(source), couchflow.WithSink(r), couchflow.WithDLQ(r.queue), couchflow.WithCheckpointInterval(time.Hour))
		require.NoError(t, err)
		r.setFault(func(ctx context.Context, _ couchflow.Batch) error { return waitFor(ctx, time.After(3*time.Second)) })
		failsOnce.Store(true)
		running := testenv.Run(t, p)
		pass(time.Second)

		r.log.put("a")
		require.Equal(t, "1", handOver(5*time.Second))
		r.log.put("b")
		require.Equal(t, "1", handOver(time.Second))
		pass(time.Minute)
		require.Equal(t, []string{"a@1", "b@2", "b@2"}, r.writes())

		deadLetter := func(id string) couchflow.DeadLetter {
			c := couchflow.Change{ID: id, Origin: "db", Rev: "0"}
			return couchflow.DeadLetter{Job: job, Change: c, Original: &c}
		}
		require.NoError(t, r.queue.Put(t.Context(), []couchflow.DeadLetter{deadLetter("another's"), deadLetter("ours"), deadLetter("c")}))
		r.log.put("c")
		pass(time.Minute)
		require.Len(t, r.deadLetters(), 2, "a delivery deletes a dead letter that another process has made")
		result, err := p.Replay(t.Context())
		require.NoError(t, err)
		require.Equal(t, couchflow.ReplayResult{Resolved: 1}, result)
		require.Equal(t, "another's", r.deadLetters()[0].Change.ID)

		require.NoError(t, running.Stop())
		require.Equal(t, [2]int{1, 0}, [2]int{len(r.log.opens), r.log.open})
	})
}

// A doubtedLog is a shared source whose share the test can put in doubt.
type doubtedLog struct {
	*sharedLog
	isInDoubt atomic.Bool
}

func (d *doubtedLog) CheckShare() error {
	if d.isInDoubt.Load() {
		return errInjected
	}
	return nil
}

func TestWorkerWhoseShareIsInDoubtWritesNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		source := &doubtedLog{sharedLog: &sharedLog{feedLog: r.log, CheckpointStore: r.checkpoints}}
		source.isInDoubt.Store(true)
		r.log.put("good")
		r.log.put("bad")
		p, err := couchflow.New(job, couchflow.WithSource(source), couchflow.WithSink(&r.stored), couchflow.WithDLQ(r.queue),
			rejectWhere(func(place int) bool { return place == 2 }))
		require.NoError(t, err)
		testenv.Run(t, p)
		pass(time.Minute)
		require.Empty(t, r.stored.Changes())
		require.Empty(t, r.deadLetters(), "a late dead letter would roll its document back")

		source.isInDoubt.Store(false)
		pass(time.Minute)
		require.Len(t, r.stored.Changes(), 1)
		require.Len(t, r.deadLetters(), 1)
	})
}

// beside grants a lease only while this process runs the first job. It is from docs/service.md.
type beside struct {
	couchflow.Leaser
	first *couchflow.Pipeline
}

func (b beside) Acquire(ctx context.Context, l couchflow.Lease) (int64, error) {
	if b.first.Status().Epoch == 0 {
		return 0, couchflow.ErrLeaseHeld
	}
	return b.Leaser.Acquire(ctx, l)
}

func (b beside) Renew(ctx context.Context, l couchflow.Lease) error {
	if b.first.Status().Epoch == 0 && l.Duration > 0 {
		return couchflow.ErrFenced
	}
	return b.Leaser.Renew(ctx, l)
}

func TestASecondJobCanFollowTheLeaseOfTheFirst(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig) {
		firstLeases, secondLeases := &leases{}, &leaseClient{leases: &leases{}}
		startReplica := func() (*leaseClient, *couchflow.Pipeline) {
			client := &leaseClient{leases: firstLeases}
			first, _ := r.start(couchflow.WithLease(client, leaseTime))
			second, err := couchflow.New("places", couchflow.WithSource(r.log), couchflow.WithCheckpoints(r.checkpoints),
				couchflow.WithSink(couchflow.SinkFunc(func(ctx context.Context, _ couchflow.Batch) error { return first.Sync(ctx) })),
				couchflow.WithLease(beside{secondLeases, first}, leaseTime))
			require.NoError(t, err)
			testenv.Run(t, second)
			return client, second
		}
		requireRuns := func(active, standby *couchflow.Pipeline) {
			pass(3 * leaseTime)
			r.log.put("place")
			require.NoError(t, active.Sync(t.Context()))
			require.Equal(t, couchflow.StateStandby, standby.Status().State)
		}
		client, a := startReplica()
		_, b := startReplica()
		requireRuns(a, b)
		client.isCutOff.Store(true)
		requireRuns(b, a)
	})
}
