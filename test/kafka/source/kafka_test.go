package kafka_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/protocol/kafkakit"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/process"
	sink "github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/sink/stream"
	"github.com/couchflow/couchflow/source/kafka"
	"github.com/couchflow/couchflow/test/testkafka"
)

// A group is workers with one destination, which notes if two ever have a document at once.
type group struct {
	*testkafka.Topic
	t           *testing.T
	deadLetters *dlq.Memory
	out         *sink.Sink
	size        int

	mu             sync.Mutex
	latest, stored map[string]string
	writing        map[string]bool
}

func newGroup(t *testing.T, topic *testkafka.Topic) *group {
	out, err := sink.New(sink.Config{Brokers: topic.Brokers, Topic: topic.Name})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, out.Close()) })
	return &group{
		Topic: topic, t: t, deadLetters: dlq.NewMemory(), out: out,
		latest: map[string]string{}, stored: map[string]string{}, writing: map[string]bool{},
	}
}

// publish gives n documents a new revision. Every fourth is new, and never comes again.
func (g *group) publish(n int) {
	var b couchflow.Batch
	for i := range n {
		g.size++
		c := couchflow.Change{Origin: "db", ID: fmt.Sprint("doc", i), Rev: strconv.Itoa(g.size), Doc: []byte("{}")}
		if i%4 == 3 {
			c.ID = "once" + c.Rev
		}
		b.Changes, g.latest[c.ID] = append(b.Changes, c), c.Rev
	}
	require.NoError(g.t, g.out.Write(g.t.Context(), b))
}

// worker calls before, unless that is nil, within each write.
func (g *group) worker(before couchflow.SinkFunc, cfg kafka.Config, more ...couchflow.Option) *couchflow.Pipeline {
	cfg.Brokers, cfg.Topic, cfg.SessionTimeout = g.Brokers, g.Name, g.SessionTimeout
	source, err := kafka.New(cfg)
	require.NoError(g.t, err)
	each := func(b couchflow.Batch, do func(couchflow.Change)) {
		g.mu.Lock()
		defer g.mu.Unlock()
		for _, c := range b.Changes {
			do(c)
		}
	}
	write := couchflow.SinkFunc(func(ctx context.Context, b couchflow.Batch) (err error) {
		each(b, func(c couchflow.Change) {
			assert.False(g.t, g.writing[c.ID], "two workers have %s", c.ID)
			g.writing[c.ID] = true
		})
		if before != nil {
			err = before(ctx, b)
		}
		each(b, func(c couchflow.Change) {
			g.writing[c.ID] = false
			if err == nil {
				g.stored[c.ID] = c.Rev
			}
		})
		return err
	})
	p, err := couchflow.New(g.Name, append(more, couchflow.WithSource(source), couchflow.WithSink(write), couchflow.WithDLQ(g.deadLetters),
		couchflow.WithCheckpointInterval(20*time.Millisecond), couchflow.WithDrainTimeout(time.Second))...)
	require.NoError(g.t, err)
	return p
}

func (g *group) awaitMembers(n int) {
	g.t.Helper()
	testenv.Eventually(g.t, fmt.Sprint("the group has ", n), func() bool { return g.Members(g.Name) == n })
}

func (g *group) awaitDone() {
	g.t.Helper()
	testenv.Eventually(g.t, "all is committed", func() bool { return g.Committed(g.Name) == g.size })
	g.mu.Lock()
	defer g.mu.Unlock()
	require.Equal(g.t, g.latest, g.stored)
}

func hang(entered chan<- struct{}) couchflow.SinkFunc {
	enter := sync.OnceFunc(func() { close(entered) })
	return func(ctx context.Context, _ couchflow.Batch) error {
		enter()
		<-ctx.Done()
		return ctx.Err()
	}
}

func TestCatchUpResumesFromTheGroupsOffsets(t *testing.T) {
	g := newGroup(t, testkafka.New(t, 5))
	p := g.worker(nil, kafka.Config{})
	require.NoError(t, p.Check(t.Context()))
	require.NoError(t, p.CatchUp(t.Context()), "the topic is empty")
	g.publish(1700)
	dry := g.worker(nil, kafka.Config{}, couchflow.WithDryRun())
	require.NoError(t, dry.CatchUp(t.Context()))
	require.Equal(t, [2]int{1700, 0}, [2]int{int(dry.Status().Counts.Read), g.Committed(g.Name)})

	require.NoError(t, p.CatchUp(t.Context()))
	require.Equal(t, 1700, g.Committed(g.Name))
	g.publish(2)
	require.NoError(t, p.CatchUp(t.Context()))
	assert.EqualValues(t, 1702, p.Status().Counts.Read)
	g.awaitDone()
}

func TestDocumentsEndAtTheirLatestWhileWorkersComeAndGo(t *testing.T) {
	testenv.FullOnly(t)
	g := newGroup(t, testkafka.New(t, 6))
	slow := func(ctx context.Context, _ couchflow.Batch) error {
		select {
		case <-time.After(rand.N(60 * time.Millisecond)):
		case <-ctx.Done():
		}
		if rand.N(10) == 0 {
			return errors.New("a passing failure")
		}
		return ctx.Err()
	}
	var running []*testenv.Running
	for _, size := range []int{1, 3, 2, 4, 1, 2} {
		for len(running) < size {
			running = append(running, testenv.Run(t, g.worker(slow, kafka.Config{}, couchflow.WithLimits(couchflow.Limits{MaxChanges: 20}))))
		}
		for ; len(running) > size; running = running[1:] {
			g.publish(200)
			if err := running[0].Stop(); !errors.Is(err, couchflow.ErrDrainTimeout) {
				require.NoError(t, err)
			}
		}
		for n, pace := 0, time.Tick(30*time.Millisecond); n < 10 || g.Members(g.Name) != size; n++ {
			<-pace
			g.publish(100)
		}
	}
	g.awaitDone()
}

func TestAWorkerWhoseSinkIsDownGivesUpItsChangesAndCommitsNone(t *testing.T) {
	g, entered := newGroup(t, testkafka.New(t, 4)), make(chan struct{})
	var isMended atomic.Bool
	down := hang(entered)
	g.publish(100)
	testenv.Run(t, g.worker(func(ctx context.Context, b couchflow.Batch) error {
		if isMended.Load() {
			return nil
		}
		return down(ctx, b)
	}, kafka.Config{}))
	<-entered
	assert.Zero(t, g.Committed(g.Name))
	isMended.Store(true) // Only for later calls, which need the hand-over to end this one.
	testenv.Run(t, g.worker(nil, kafka.Config{}))
	g.awaitMembers(2)
	g.awaitDone()
}

func TestAWorkerThatIsCutOffStopsWritingBeforeAnotherBegins(t *testing.T) {
	testenv.FullOnly(t)
	g, entered := newGroup(t, testkafka.NewFake(t, 4, kfake.NumBrokers(1))), make(chan struct{})
	link, down := testenv.NewLink(t, g.Brokers[0]), hang(entered)
	dial := kgo.Dialer(func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, link.Address())
	})
	var hangs atomic.Bool
	testenv.Run(t, g.worker(func(ctx context.Context, b couchflow.Batch) error {
		if hangs.Load() {
			return down(ctx, b)
		}
		return nil
	}, kafka.Config{ClientOptions: []kgo.Opt{dial}}))
	testenv.Run(t, g.worker(nil, kafka.Config{}))
	g.awaitMembers(2)
	hangs.Store(true)
	g.publish(100)
	<-entered
	link.Flow.Lock()
	g.publish(100)
	g.awaitDone()

	hangs.Store(false)
	link.Flow.Unlock()
	g.awaitMembers(2)
	g.publish(100)
	g.awaitDone()
}

func TestEachDeadLetterIsReplayedByTheWorkerThatHoldsIt(t *testing.T) {
	g := newGroup(t, testkafka.New(t, 4))
	var isMended atomic.Bool
	refuse := func(context.Context, couchflow.Batch) error {
		if isMended.Load() {
			return nil
		}
		return couchflow.Reject(errors.New("no"))
	}
	noReplay := couchflow.WithDLQOptions(couchflow.DLQOptions{NoReplayAtStart: true})
	workers := []*couchflow.Pipeline{g.worker(refuse, kafka.Config{}, noReplay), g.worker(refuse, kafka.Config{}, noReplay)}
	for _, p := range workers {
		testenv.Run(t, p)
	}
	g.awaitMembers(2)
	g.publish(40)
	testenv.Eventually(t, "all have failed", func() bool { return g.Committed(g.Name) == 40 })
	isMended.Store(true)
	for _, p := range workers {
		failedHere := p.Status().Counts.DeadLettered
		result, err := p.Replay(t.Context())
		require.NoError(t, err)
		assert.Positive(t, failedHere)
		assert.EqualValues(t, failedHere, result.Resolved)
	}
	g.awaitDone()
}

func TestForeignRecordsAreDeadLetteredAndLaterVersionsHalt(t *testing.T) {
	g := newGroup(t, testkafka.New(t, 1))
	produce := func(header string) {
		record := &kgo.Record{Key: kafkakit.Key(couchflow.DocKey{Origin: "db", ID: "doc0"}), Value: []byte("{}"), Headers: []kgo.RecordHeader{{Key: "couchflow", Value: []byte(header)}}}
		require.NoError(t, g.Client.ProduceSync(t.Context(), record).FirstErr())
	}
	produce("rubbish")
	g.publish(1)
	p := g.worker(nil, kafka.Config{})
	require.NoError(t, p.CatchUp(t.Context()))
	deadLetters, err := g.deadLetters.List(t.Context(), couchflow.DLQQuery{Job: g.Name})
	require.NoError(t, err)
	require.Len(t, deadLetters, 1)
	assert.Equal(t, g.Name+"/0/0", deadLetters[0].Change.ID)

	produce(`{"version":2}`)
	require.ErrorContains(t, p.CatchUp(t.Context()), "upgrade couchflow")
	assert.Equal(t, 2, g.Committed(g.Name))
}

func TestRecordsThatExpiredUnreadHaltTheJob(t *testing.T) {
	g := newGroup(t, testkafka.New(t, 1))
	p := g.worker(nil, kafka.Config{})
	require.NoError(t, p.CatchUp(t.Context()), "it has read nothing yet")
	g.publish(10)
	var before kadm.Offsets
	before.AddOffset(g.Name, 0, 9, -1)
	_, err := kadm.NewClient(g.Client).DeleteRecords(t.Context(), before)
	require.NoError(t, err)
	require.ErrorContains(t, p.CatchUp(t.Context()), "has lost records")
}

func TestBrokersThatAreGoneShowInTheStatus(t *testing.T) {
	g := newGroup(t, testkafka.NewFake(t, 1))
	p := g.worker(nil, kafka.Config{})
	testenv.Run(t, p)
	g.awaitMembers(1)
	g.Fake.Close()
	testenv.Eventually(t, "it is retrying", func() bool { return p.Status().State == couchflow.StateRetrying })
	assert.ErrorContains(t, p.Status().LastError, "kafka: topic")
}

func TestFetchesThatFailAreNeverTakenForTheEnd(t *testing.T) {
	testenv.FullOnly(t)
	g := newGroup(t, testkafka.NewFake(t, 1))
	g.publish(10)
	var isMended atomic.Bool
	g.Fake.ControlKey(kmsg.Fetch.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		g.Fake.KeepControl()
		return nil, errors.New("dropped"), !isMended.Load()
	})
	p, ended := g.worker(nil, kafka.Config{}), make(chan error)
	go func() { ended <- p.CatchUp(t.Context()) }()
	testenv.Eventually(t, "it shows", func() bool { return p.Status().LastError != nil })
	assert.ErrorContains(t, p.Status().LastError, "its leader sends none")
	isMended.Store(true)
	require.NoError(t, <-ended)
	g.awaitDone()
}

func TestASilentPartitionShowsWhileAnotherFlows(t *testing.T) {
	testenv.FullOnly(t)
	g := newGroup(t, testkafka.NewFake(t, 2, kfake.NumBrokers(2)))
	for n := range int32(2) {
		require.NoError(t, g.Fake.MoveTopicPartition(g.Name, n, n))
	}
	g.Fake.ControlKey(kmsg.Fetch.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		g.Fake.KeepControl()
		return nil, errors.New("dropped"), g.Fake.CurrentNode() == 1
	})
	p := g.worker(nil, kafka.Config{})
	testenv.Run(t, p)
	testenv.Eventually(t, "it shows", func() bool {
		g.publish(10)
		return p.Status().LastError != nil
	})
	assert.ErrorContains(t, p.Status().LastError, "partition 1 has a backlog")
	assert.NotZero(t, p.Status().Counts.Written)
}

func TestOffsetsThatAreSlowToComeCauseNoRebalance(t *testing.T) {
	testenv.FullOnly(t)
	g := newGroup(t, testkafka.NewFake(t, 1))
	var fetches, heartbeats atomic.Int32
	g.Fake.ControlKey(kmsg.OffsetFetch.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		g.Fake.KeepControl()
		g.Fake.SleepControl(func() { <-time.After(g.SessionTimeout * 7 / 10) })
		fetches.Add(1)
		return nil, nil, false
	})
	g.Fake.ControlKey(kmsg.Heartbeat.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		g.Fake.KeepControl()
		heartbeats.Add(1)
		return nil, nil, false
	})
	testenv.Run(t, g.worker(nil, kafka.Config{}))
	testenv.Eventually(t, "a session has passed", func() bool { return heartbeats.Load() > 20 || fetches.Load() > 1 })
	assert.EqualValues(t, 1, fetches.Load())
}

func TestAPartitionWhoseOffsetCannotBeReadIsNotLeftOut(t *testing.T) {
	g := newGroup(t, testkafka.NewFake(t, 2))
	g.publish(100)
	g.Fake.ControlKey(kmsg.OffsetFetch.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		reply, asked := req.ResponseKind().(*kmsg.OffsetFetchResponse), req.(*kmsg.OffsetFetchRequest).Groups[0]
		reply.Groups = []kmsg.OffsetFetchResponseGroup{{Group: asked.Group, Topics: []kmsg.OffsetFetchResponseGroupTopic{{
			Topic: g.Name, TopicID: asked.Topics[0].TopicID,
			Partitions: []kmsg.OffsetFetchResponseGroupTopicPartition{{Offset: -1}, {Partition: 1, Offset: -1, ErrorCode: kerr.UnknownServerError.Code}},
		}}}}
		return reply, nil, true
	})
	p := g.worker(nil, kafka.Config{})
	require.NoError(t, p.CatchUp(t.Context()))
	assert.EqualValues(t, 100, p.Status().Counts.Written)
}

func TestASkippedDeleteLeavesTheLatestState(t *testing.T) {
	skipDeletes := func(_ context.Context, b couchflow.Batch) error {
		var skipped couchflow.BatchError
		for i, c := range b.Changes {
			if c.Op == couchflow.Delete {
				skipped.Add(i, couchflow.ErrSkip)
			}
		}
		return skipped.Err()
	}
	for name, options := range map[string][]couchflow.Option{"by the sink": nil, "by a transformer": {couchflow.WithTransformers(process.IgnoreDeletes())}} {
		g := newGroup(t, testkafka.New(t, 1))
		g.publish(1)
		g.publish(1)
		require.NoError(t, g.out.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{{Origin: "db", ID: "doc0", Op: couchflow.Delete}}}))
		require.NoError(t, g.worker(skipDeletes, kafka.Config{}, options...).CatchUp(t.Context()))
		require.Equal(t, g.latest, g.stored, name)
	}
}

func TestAFanOutWithHistoryHidesNoChangeFromItsOtherSinks(t *testing.T) {
	g := newGroup(t, testkafka.New(t, 1))
	for range 3 {
		g.publish(1)
	}
	source, err := kafka.New(kafka.Config{Brokers: g.Brokers, Topic: g.Name})
	require.NoError(t, err)
	history, err := stream.New(stream.Config{Writer: io.Discard})
	require.NoError(t, err)
	var revs []string
	latest := couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
		revs = append(revs, b.Changes[0].Rev)
		return nil
	})
	both, err := couchflow.FanOut(history, latest)
	require.NoError(t, err)
	p, err := couchflow.New(g.Name, couchflow.WithSource(source), couchflow.WithSink(both))
	require.NoError(t, err)
	require.NoError(t, p.CatchUp(t.Context()))
	require.Equal(t, []string{"1", "2", "3"}, revs)
}

func TestAHistorySinkGetsADocumentsChangesInFewBatches(t *testing.T) {
	g := newGroup(t, testkafka.New(t, 1))
	var want, revs []string
	for i := range 20 {
		g.publish(1)
		want = append(want, strconv.Itoa(i+1))
	}
	source, err := kafka.New(kafka.Config{Brokers: g.Brokers, Topic: g.Name})
	require.NoError(t, err)
	var batches int
	history := couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
		for _, c := range b.Changes {
			revs = append(revs, c.Rev)
		}
		batches++
		return nil
	})
	p, err := couchflow.New(g.Name, couchflow.WithSource(source), couchflow.WithSink(history), couchflow.WithLimits(couchflow.Limits{EveryChange: true}))
	require.NoError(t, err)
	require.NoError(t, p.CatchUp(t.Context()))
	require.Equal(t, want, revs)
	require.Less(t, batches, 10)
}

func TestItTakesNoOtherCheckpointStore(t *testing.T) {
	source, err := kafka.New(kafka.Config{Brokers: []string{"127.0.0.1:1"}, Topic: "t"})
	require.NoError(t, err)
	_, err = couchflow.New("job", couchflow.WithSource(source), couchflow.WithSink(&testenv.Recorder{}), couchflow.WithCheckpoints(checkpoint.NewMemory()))
	require.ErrorContains(t, err, "keeps its own position")
}
