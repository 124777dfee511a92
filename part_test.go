package couchflow_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

const clusterDatabases = 12

// A cluster is what the processes of a job with parts share. Its sink fences as the SQL sinks do, and
// fails the test if a database's epoch falls, or if two parts use the same epoch.
type cluster struct {
	t      *testing.T
	server *logServer
	store  *checkpoint.Memory

	mu          sync.Mutex
	leases      map[string]*leaseClient
	deleted     map[string]bool  // the checkpoints that were deleted by hand
	sinkFences  map[string]int64 // by lease
	queueFences map[string]int64
	epochs      map[string]int64 // by database
	writers     map[int64]string // the lease of each epoch
	written     []couchflow.Change
	deliveries  int // of each database, so far
}

func inCluster(t *testing.T, test func(*testing.T, *cluster)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		test(t, &cluster{
			t: t, server: newLogServer(10), store: checkpoint.NewMemory(), leases: map[string]*leaseClient{}, deleted: map[string]bool{},
			sinkFences: map[string]int64{}, queueFences: map[string]int64{}, epochs: map[string]int64{}, writers: map[int64]string{},
		})
	})
}

func (c *cluster) edit(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
}

func (c *cluster) lease(name string) (lease *leaseClient) {
	c.edit(func() {
		if c.leases[name] == nil {
			c.leases[name] = &leaseClient{leases: &leases{}}
		}
		lease = c.leases[name]
	})
	return lease
}

// writeEverywhere adds a document to each database.
func (c *cluster) writeEverywhere() {
	c.deliveries++
	for i := range clusterDatabases {
		c.server.put(fmt.Sprint("user", i), fmt.Sprint("doc", c.deliveries))
	}
}

// takeWritten returns the changes that the sink has stored since it was last called.
func (c *cluster) takeWritten() (written []couchflow.Change) {
	c.edit(func() { written, c.written = c.written, nil })
	return written
}

// requireWritten checks that each database has delivered its latest documents once, and nothing else.
func (c *cluster) requireWritten(latest int) []couchflow.Change {
	c.t.Helper()
	var want, got []string
	for i := range clusterDatabases {
		for n := range latest {
			want = append(want, fmt.Sprintf("user%d/doc%d", i, c.deliveries-n))
		}
	}
	written := c.takeWritten()
	for _, change := range written {
		got = append(got, change.Origin+"/"+change.ID)
	}
	require.ElementsMatch(c.t, want, got)
	return written
}

func (c *cluster) checkpoint(index int) couchflow.Checkpoint {
	saved, err := c.store.Load(c.t.Context(), couchflow.PartName(job, index))
	require.NoError(c.t, err)
	return saved
}

// A replica runs one part. It is its own sink, leaser and checkpoint store, so that a test can stop it at any call.
type replica struct {
	*cluster
	pipeline *couchflow.Pipeline
	running  *testenv.Running
	// before, if it is set, may delay or fail each call.
	before atomic.Pointer[func(call string) error]
}

func (c *cluster) build(index, count int) *replica {
	p := &replica{cluster: c}
	var err error
	p.pipeline, err = couchflow.New(job, couchflow.WithSource(c.server), couchflow.WithSink(p), couchflow.WithCheckpoints(replicaStore{c.store, p}),
		couchflow.WithDLQ(replicaQueue{dlq.NewMemory(), c}), couchflow.WithLease(p, leaseTime), couchflow.WithPart(index, count))
	require.NoError(c.t, err)
	return p
}

func (p *replica) start() *replica {
	p.running = testenv.Run(p.t, p.pipeline)
	return p
}

func (c *cluster) startAll(count int) (parts []*replica) {
	for index := range count {
		parts = append(parts, c.build(index, count).start())
	}
	return parts
}

func stopAll(parts ...*replica) {
	for _, p := range parts {
		require.NoError(p.t, p.running.Stop())
	}
}

// catchUpAll runs each part in turn.
func (c *cluster) catchUpAll(count int) {
	c.t.Helper()
	for index := range count {
		require.NoError(c.t, c.build(index, count).pipeline.CatchUp(c.t.Context()))
	}
}

func requireStates(want couchflow.State, parts ...*replica) {
	for _, p := range parts {
		p.t.Helper()
		require.Equal(p.t, want, p.pipeline.Status().State)
	}
}

func (p *replica) call(name string) error {
	if before := p.before.Load(); before != nil {
		return (*before)(name)
	}
	return nil
}

// freezeAt makes every call wait, from the first for which isMoment is true until thaw is called.
func (p *replica) freezeAt(isMoment func(call string) bool) (isFrozen *atomic.Bool, thaw func()) {
	isFrozen = &atomic.Bool{}
	thawed := make(chan struct{})
	p.before.Store(new(func(call string) error {
		if isFrozen.Load() || isMoment(call) {
			isFrozen.Store(true)
			<-thawed
		}
		return nil
	}))
	thaw = sync.OnceFunc(func() { close(thawed) })
	return isFrozen, thaw
}

func (p *replica) Acquire(ctx context.Context, l couchflow.Lease) (int64, error) {
	if err := p.call("acquire"); err != nil {
		return 0, err
	}
	return p.lease(l.Job).Acquire(ctx, l)
}

func (p *replica) Renew(ctx context.Context, l couchflow.Lease) error {
	if err := p.call("renew"); err != nil {
		return err
	}
	return p.lease(l.Job).Renew(ctx, l)
}

func (p *replica) Start(_ context.Context, env couchflow.Env) error {
	err := p.call("start")
	if err == nil {
		p.edit(func() { p.sinkFences[env.Lease.Job] = max(p.sinkFences[env.Lease.Job], env.Lease.Epoch) })
	}
	return err
}

func (p *replica) Write(ctx context.Context, b couchflow.Batch) error {
	if err := p.call("write"); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	lease := couchflow.EnvFrom(ctx).Lease
	if lease.Epoch < p.sinkFences[lease.Job] {
		return couchflow.ErrFenced
	}
	if other := p.writers[b.Epoch]; other != "" && other != lease.Job {
		p.t.Errorf("%s and %s share an epoch", other, lease.Job)
	}
	p.writers[b.Epoch] = lease.Job
	for _, change := range b.Changes {
		if b.Epoch < p.epochs[change.Origin] {
			p.t.Errorf("the epoch of %s has fallen", change.Origin)
		}
		p.epochs[change.Origin] = b.Epoch
		p.written = append(p.written, couchflow.Change{Origin: change.Origin, ID: change.ID, ResetID: change.ResetID})
	}
	return nil
}

type replicaStore struct {
	*checkpoint.Memory
	p *replica
}

func (s replicaStore) Load(ctx context.Context, name string) (couchflow.Checkpoint, error) {
	err := s.p.call("load")
	s.p.edit(func() {
		if err == nil && s.p.deleted[name] {
			err = couchflow.ErrNoCheckpoint
		}
	})
	if err != nil {
		return couchflow.Checkpoint{}, err
	}
	return s.Memory.Load(ctx, name)
}

func (s replicaStore) Save(ctx context.Context, c couchflow.Checkpoint) error {
	return s.SaveWithOrigins(ctx, c, nil)
}

func (s replicaStore) SaveWithOrigins(ctx context.Context, c couchflow.Checkpoint, origins []couchflow.OriginCheckpoint) error {
	if err := s.p.call("save"); err != nil {
		return err
	}
	err := s.Memory.SaveWithOrigins(ctx, c, origins)
	if err == nil {
		s.p.edit(func() { delete(s.p.deleted, c.Job) })
	}
	return err
}

func (s replicaStore) DeleteOrigins(ctx context.Context, c couchflow.Checkpoint) error {
	if err := s.p.call("delete"); err != nil {
		return err
	}
	return s.Memory.DeleteOrigins(ctx, c)
}

type replicaQueue struct {
	*dlq.Memory
	c *cluster
}

func (q replicaQueue) Start(_ context.Context, env couchflow.Env) error {
	q.c.edit(func() { q.c.queueFences[env.Lease.Job] = max(q.c.queueFences[env.Lease.Job], env.Lease.Epoch) })
	return nil
}

func TestPartOfNeverChanges(t *testing.T) {
	// The SHA-256 of "abc" begins with ba7816bf8f01cfea.
	for _, count := range []int{1, 2, 3, 7, 256} {
		require.EqualValues(t, uint64(0xba7816bf8f01cfea)%uint64(count), couchflow.PartOf("abc", count))
	}
}

func TestPartsAreRefusedWithTheRemedy(t *testing.T) {
	inCluster(t, func(t *testing.T, c *cluster) {
		p := &replica{cluster: c}
		build := func(source couchflow.Source, opts ...couchflow.Option) (*couchflow.Pipeline, error) {
			return couchflow.New(job, append(opts, couchflow.WithSource(source), couchflow.WithSink(p))...)
		}
		store, lease := couchflow.WithCheckpoints(c.store), couchflow.WithLease(p, leaseTime)
		for want, opts := range map[string][]couchflow.Option{
			"from 0 to 1, not 2":           {store, lease, couchflow.WithPart(2, 2)},
			"from 1 to 256, not 0":         {store, lease, couchflow.WithPart(0, 0)},
			"from 1 to 256, not 257":       {store, lease, couchflow.WithPart(0, 257)},
			"otherwise use one part":       {store, couchflow.WithPart(0, 2)},
			"use a file or a SQL database": {couchflow.WithCheckpoints(checkpoint.NewLocal(nil))},
		} {
			_, err := build(c.server, opts...)
			require.ErrorContains(t, err, want)
		}
		_, err := build(newFeedLog(1), store, lease, couchflow.WithPart(0, 2))
		require.ErrorContains(t, err, "only a job of many databases")

		c.catchUpAll(2)
		withoutLease, err := build(c.server, store)
		require.NoError(t, err)
		require.ErrorContains(t, withoutLease.CatchUp(t.Context()), "start the job once with WithLease")

		other := couchflow.Checkpoint{Job: couchflow.PartName(job, 2), Position: "7"}
		require.NoError(t, c.store.Save(t.Context(), other))
		require.ErrorContains(t, c.build(0, 3).pipeline.CatchUp(t.Context()), "belongs to another job")
		require.ErrorContains(t, c.build(2, 3).pipeline.Reset(t.Context()), "belongs to another job")
		require.Equal(t, other, c.checkpoint(2))
		c.catchUpAll(2)
	})
}

func TestChangingTheNumberOfPartsLosesNothingAndRereadsNothing(t *testing.T) {
	inCluster(t, func(t *testing.T, c *cluster) {
		for _, count := range []int{3, 1, 2, 5, 2, 1} {
			c.writeEverywhere()
			parts := c.startAll(count)
			pass(leaseTime)
			requireStates(couchflow.StateFollowing, parts...)
			c.requireWritten(1)

			for index, p := range parts {
				own := 0
				for i := range clusterDatabases {
					if couchflow.PartOf(fmt.Sprint("user", i), count) == index {
						own++
					}
				}
				require.Equal(t, couchflow.OriginSummary{Current: own}, *p.pipeline.Status().Origins)
				require.Empty(t, p.pipeline.Status().Warnings)
			}
			stopAll(parts...)
		}
	})
}

func TestEpochsRiseAlthoughAnOldPartHadAFastClock(t *testing.T) {
	for _, count := range []int{1, 2, 4} {
		inCluster(t, func(_ *testing.T, c *cluster) {
			c.catchUpAll(3)
			c.lease(couchflow.PartName(job, 2)).epoch = time.Now().Add(time.Hour).UnixMicro()
			c.writeEverywhere()
			c.catchUpAll(3)
			c.writeEverywhere()
			c.catchUpAll(count)
			c.requireWritten(2)
		})
	}
}

func TestInARollingDeployOneLayoutRunsAndTheOtherSaysWhyItWaits(t *testing.T) {
	inCluster(t, func(t *testing.T, c *cluster) {
		old := c.startAll(2)
		pass(leaseTime)
		next := c.startAll(3)
		spare := c.build(1, 2).start()
		requireWorks := func(working, waiting []*replica, change string) {
			t.Helper()
			pass(10 * leaseTime)
			c.writeEverywhere()
			pass(time.Second)
			c.requireWritten(1)
			requireStates(couchflow.StateFollowing, working...)
			requireStates(couchflow.StateStandby, waiting...)
			for _, p := range waiting {
				require.Contains(t, strings.Join(p.pipeline.Status().Warnings, ""), change)
			}
		}
		requireWorks(old, next, "from 2 to 3")

		stopAll(old[1]) // The waiting layout must not keep the lease from a spare.
		requireWorks([]*replica{old[0], spare}, next, "from 2 to 3")

		stopAll(old[0], spare)
		pass(leaseTime)
		late := c.startAll(2)
		requireWorks(next, late, "from 3 to 2")
		require.ErrorIs(t, c.build(0, 1).pipeline.Reset(t.Context()), couchflow.ErrLeaseHeld)
	})
}

func TestOfTwoLayoutsThatStartTogetherOneRuns(t *testing.T) {
	inCluster(t, func(_ *testing.T, c *cluster) {
		c.writeEverywhere()
		layouts := map[string][]*replica{"origins parts=2": c.startAll(2), "origins parts=3": c.startAll(3)}
		pass(leaseTime)
		winner := c.checkpoint(0).Position
		pass(10 * leaseTime)
		c.requireWritten(1)
		for position, parts := range layouts {
			if position == winner {
				requireStates(couchflow.StateFollowing, parts...)
			} else {
				requireStates(couchflow.StateStandby, parts...)
			}
		}
	})
}

func TestAFrozenPartThatNoLongerExistsIsFencedEverywhere(t *testing.T) {
	for _, call := range []string{"write", "save"} {
		inCluster(t, func(t *testing.T, c *cluster) {
			old := c.startAll(3)
			pass(leaseTime)
			frozenEpoch := old[2].pipeline.Status().Epoch
			isFrozen, thaw := old[2].freezeAt(func(name string) bool { return name == call })
			defer thaw()
			c.writeEverywhere()
			pass(2 * time.Second)
			require.True(t, isFrozen.Load())
			stopAll(old[:2]...)

			c.startAll(2)
			pass(2 * leaseTime)
			c.writeEverywhere()
			pass(2 * time.Second)
			c.takeWritten()
			thaw()
			pass(2 * leaseTime)

			require.Empty(t, c.takeWritten())
			requireStates(couchflow.StateStandby, old[2])
			c.edit(func() { require.Greater(t, c.queueFences[couchflow.PartName(job, 2)], frozenEpoch) })
			origins, err := c.store.ListOrigins(t.Context(), couchflow.OriginQuery{Job: job})
			require.NoError(t, err)
			require.Len(t, origins, clusterDatabases)
			for _, origin := range origins {
				require.Equal(t, "2", origin.Position, origin.Origin)
			}
		})
	}
}

// A process that is frozen for good is one that has crashed. Here it also wakes later.
func TestAChangeoverCanStopAtAnyCall(t *testing.T) {
	for _, tt := range []struct {
		from, to, next int
		isReset        bool
	}{{3, 2, 2, false}, {3, 2, 3, false}, {2, 4, 2, false}, {2, 4, 1, false}, {3, 1, 3, false}, {1, 2, 1, false}, {3, 2, 3, true}, {3, 2, 1, true}} {
		for stopAt, isOver := int32(1), false; !isOver && !t.Failed(); stopAt++ {
			inCluster(t, func(t *testing.T, c *cluster) {
				defer func() {
					if t.Failed() {
						t.Logf("in %+v, at call %d", tt, stopAt)
					}
				}()
				c.writeEverywhere()
				c.catchUpAll(tt.from)
				c.requireWritten(1)
				c.addNotes(tt.from-1, `{"drift":{"paths":[{"table":"t","path":"$.a","count":5}]}}`)
				if tt.isReset {
					require.NoError(t, c.build(tt.from-1, tt.from).pipeline.Reset(t.Context()))
				}

				var calls atomic.Int32
				changer := c.build(tt.to-1, tt.to)
				isFrozen, thaw := changer.freezeAt(func(string) bool {
					isOver = isOver || changer.pipeline.Status().Epoch != 0
					return calls.Add(1) == stopAt || isOver
				})
				defer thaw()
				changer.start()
				synctest.Wait()
				require.True(t, isFrozen.Load())

				parts := c.startAll(tt.next)
				pass(3 * leaseTime)
				thaw()
				pass(2 * leaseTime)
				c.writeEverywhere()
				pass(2 * time.Second)
				requireStates(couchflow.StateFollowing, parts...)
				requireStates(couchflow.StateStandby, changer)
				if tt.isReset {
					c.requireWritten(2)
					return
				}
				c.requireWritten(1)
				require.EqualValues(t, 5, countDrift(parts))
			})
		}
	}
}

// A part that starts while the changeover is frozen has a lease that the changeover believes to be its own.
func TestAChangeoverThatWakesLeavesAloneAPartThatIsStarting(t *testing.T) {
	inCluster(t, func(t *testing.T, c *cluster) {
		c.catchUpAll(2)
		pass(time.Second)
		changer := c.build(0, 3)
		_, thawChanger := changer.freezeAt(func(call string) bool { return call == "save" })
		defer thawChanger()
		changer.start()
		pass(2 * leaseTime)
		old := c.build(1, 2)
		_, thawOld := old.freezeAt(func(call string) bool { return call == "start" })
		defer thawOld()
		old.start()
		synctest.Wait()

		thawChanger()
		synctest.Wait()
		require.Equal(t, "origins parts=2", c.checkpoint(0).Position)
	})
}

// addNotes sets members of the notes of a part that is not running.
func (c *cluster) addNotes(index int, members string) {
	saved := c.checkpoint(index)
	var notes map[string]json.RawMessage
	require.NoError(c.t, errors.Join(json.Unmarshal([]byte(saved.Notes), &notes), json.Unmarshal([]byte(members), &notes)))
	text, err := json.Marshal(notes)
	require.NoError(c.t, err)
	saved.Notes = string(text)
	require.NoError(c.t, c.store.Save(c.t.Context(), saved))
}

func countDrift(parts []*replica) (count int64) {
	for _, p := range parts {
		for _, path := range p.pipeline.Status().Copy.Drift.Paths {
			count += path.Count
		}
	}
	return count
}

func TestWhatIsDueReachesEveryPartAndWhatWasFoundIsCountedOnce(t *testing.T) {
	inCluster(t, func(t *testing.T, c *cluster) {
		c.catchUpAll(3)
		c.addNotes(1, `{"backfill":{"reason":"the mapping changed","resume":"user7"},"drift":{"paths":[{"table":"t","path":"$.a","count":2}]}}`)
		c.addNotes(2, fmt.Sprintf(`{"doubts":[{"doubt":%q,"raised_at":"2000-01-01T00:00:00Z"}],
			"unrepaired_contents":3,"last_verification":{"checked":9,"unrepaired":3},
			"drift":{"paths":[{"table":"t","path":"$.a","count":5}]}}`, couchflow.DoubtRollback))
		c.addNotes(0, `{"last_verification":{"checked":1}}`)
		for _, count := range []int{2, 4, 1} {
			parts := c.startAll(count)
			pass(leaseTime)
			var unrepaired, checked int64
			for index, p := range parts {
				status := p.pipeline.Status().Copy
				require.Equal(t, "the mapping changed", status.NeedsBackfill)
				require.Equal(t, []couchflow.Doubt{couchflow.DoubtRollback}, status.Doubts)
				require.NotContains(t, c.checkpoint(index).Notes, "user7")
				unrepaired += status.UnrepairedContents
				if status.LastVerification != nil {
					checked += status.LastVerification.Checked
				}
			}
			require.Equal(t, []int64{7, 3, 10}, []int64{countDrift(parts), unrepaired, checked})
			stopAll(parts...)
		}
	})
}

func TestWorkThatIsDueInOneOldPartStaysDue(t *testing.T) {
	inCluster(t, func(t *testing.T, c *cluster) {
		c.catchUpAll(3)
		const notes = `{"backfill":{"reason":"r","due":%t},"doubts":[{"doubt":"d","raised_at":"2000-01-01T00:00:00Z","due":%[1]t}]}`
		c.addNotes(1, fmt.Sprintf(notes, true))
		c.addNotes(2, fmt.Sprintf(notes, false))
		require.NoError(t, c.build(0, 4).pipeline.CatchUp(t.Context()))
		for index := 1; index < 4; index++ {
			require.Equal(t, 2, strings.Count(c.checkpoint(index).Notes, `"due":true`))
		}
	})
}

func TestAPartThatHasNotSeenNewSettingsPassesOnTheNeedForABackfill(t *testing.T) {
	inCluster(t, func(t *testing.T, c *cluster) {
		c.catchUpAll(3)
		c.addNotes(2, `{"settings":{"sink":"of an earlier mapping"}}`)
		parts := c.startAll(2)
		pass(leaseTime)
		for _, p := range parts {
			require.Contains(t, p.pipeline.Status().Copy.NeedsBackfill, "mapping")
		}
	})
}

func TestAResetReachesEveryPart(t *testing.T) {
	resets := map[string]func(c *cluster, p *replica, index int){
		"Reset": func(c *cluster, p *replica, _ int) { require.NoError(c.t, p.pipeline.Reset(c.t.Context())) },
		"ResetTo": func(c *cluster, _ *replica, index int) {
			require.NoError(c.t, c.store.Save(c.t.Context(), c.checkpoint(index).ResetTo("")))
		},
		"deletion": func(c *cluster, _ *replica, index int) {
			c.edit(func() { c.deleted[couchflow.PartName(job, index)] = true })
		},
	}
	for name, reset := range resets {
		for _, index := range []int{0, 2} {
			for _, running := range []string{"all run", "the others run", "none runs"} {
				t.Run(fmt.Sprintf("%s of part %d while %s", name, index, running), func(t *testing.T) {
					inCluster(t, func(t *testing.T, c *cluster) {
						c.writeEverywhere()
						parts := c.startAll(3)
						pass(leaseTime)
						c.requireWritten(1)
						stopped := map[string][]*replica{"the others run": parts[index : index+1], "none runs": parts}[running]
						stopAll(stopped...)

						reset(c, parts[index], index)
						c.writeEverywhere() // The running parts save their old positions once more.
						pass(leaseTime)
						for _, p := range stopped {
							p.start()
						}
						pass(leaseTime)

						requireStates(couchflow.StateFollowing, parts...)
						written := c.takeWritten()
						firsts := slices.DeleteFunc(written, func(change couchflow.Change) bool { return change.ID != "doc1" })
						require.Len(t, firsts, clusterDatabases)
						for _, change := range firsts {
							require.Equal(t, c.checkpoint(0).ResetID, change.ResetID)
							require.Equal(t, name == "deletion" && index == 0, change.ResetID == 0)
						}
					})
				})
			}
		}
	}
}

func TestAResetFencesTheOldPartsThatTheNewLayoutLacks(t *testing.T) {
	inCluster(t, func(_ *testing.T, c *cluster) {
		c.writeEverywhere()
		old := c.startAll(3)
		pass(leaseTime)
		_, thaw := old[2].freezeAt(func(call string) bool { return call == "save" })
		defer thaw()
		c.writeEverywhere()
		pass(2 * time.Second)
		stopAll(old[:2]...)
		c.takeWritten()

		c.edit(func() { c.deleted[job] = true })
		c.server.setFault(func(ctx context.Context, database string) error {
			if database == "" {
				return nil
			}
			return waitFor[bool](ctx, nil)
		})
		whole := c.build(0, 1).start()
		pass(2 * leaseTime)
		thaw()
		pass(leaseTime)
		stopAll(old[2], whole)
		c.server.setFault(nil)
		c.catchUpAll(1)
		c.requireWritten(2)
	})
}
