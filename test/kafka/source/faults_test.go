package kafka_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/kafka"
	"github.com/couchflow/couchflow/test/testkafka"
)

// haltAfter runs a worker until it has committed some changes, and then calls fault.
// It returns the fatal error with which the worker must halt.
func (g *group) haltAfter(worker *couchflow.Pipeline, fault func()) error {
	g.t.Helper()
	ctx, cancel := context.WithTimeout(g.t.Context(), 40*time.Second)
	defer cancel()
	ended := make(chan error, 1)
	go func() { ended <- worker.Run(ctx) }()
	g.publish(10)
	g.awaitDone()
	fault()
	err := <-ended
	require.Error(g.t, err, "the worker did not halt; its last error: %v", worker.Status().LastError)
	require.Equal(g.t, couchflow.ClassFatal, couchflow.ClassOf(err), "%v", err)
	return err
}

func TestARecreatedTopicHaltsTheWorker(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	g := newGroup(t, testkafka.NewFake(t, 2))
	worker := g.worker(nil, kafka.Config{})
	err := g.haltAfter(worker, func() { g.Recreate(2) })
	require.ErrorContains(t, err, g.Name+": it was deleted and created again")
	require.ErrorContains(t, worker.CatchUp(t.Context()), "deleted and created again")

	restarted := newGroup(t, g.Topic)
	restarted.publish(30)
	require.NoError(t, restarted.worker(nil, kafka.Config{}).CatchUp(t.Context()))
	restarted.awaitDone()
}

func TestADeletedTopicHaltsTheWorkerAndIsNotCreatedAgain(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	g := newGroup(t, testkafka.NewFake(t, 2, kfake.AllowAutoTopicCreation()))
	err := g.haltAfter(g.worker(nil, kafka.Config{}), g.Delete)
	require.ErrorContains(t, err, g.Name+": it was deleted")
	assert.Nil(t, g.Fake.TopicInfo(g.Name))
}

// Older brokers take a commit by the topic's name, whichever topic has that name by then.
func TestALateCommitSkipsNothingOfARecreatedTopic(t *testing.T) {
	t.Parallel()
	g := newGroup(t, testkafka.NewFake(t, 1, kfake.MaxVersions(kversion.V3_7_0())))
	g.publish(10)
	require.NoError(t, g.worker(nil, kafka.Config{}).CatchUp(t.Context()))
	admin := kadm.NewClient(g.Client)
	late, err := admin.FetchOffsets(t.Context(), g.Name)
	require.NoError(t, err)
	g.Recreate(1)
	require.NoError(t, admin.CommitAllOffsets(t.Context(), g.Name, late.Offsets()))
	require.Equal(t, 10, g.Committed(g.Name))

	restarted := newGroup(t, g.Topic)
	restarted.publish(30)
	require.NoError(t, restarted.worker(nil, kafka.Config{}).CatchUp(t.Context()))
	restarted.awaitDone()
}

// Earlier releases put the member's id in the metadata, and Kafka's tools put nothing there.
func TestAnOffsetWithoutATopicIDIsTrusted(t *testing.T) {
	for _, metadata := range []string{"", "couchflow-7d0c1a52-5b0e-4c1f-9d55-0e6f3a1b2c4d"} {
		g := newGroup(t, testkafka.New(t, 1))
		g.publish(10)
		var offsets kadm.Offsets
		offsets.Add(kadm.Offset{Topic: g.Name, At: 7, LeaderEpoch: -1, Metadata: metadata})
		require.NoError(t, kadm.NewClient(g.Client).CommitAllOffsets(t.Context(), g.Name, offsets))
		worker := g.worker(nil, kafka.Config{})
		require.NoError(t, worker.CatchUp(t.Context()))
		assert.EqualValues(t, 3, worker.Status().Counts.Read)
	}
}

func TestATopicThatIsBrieflyUnknownHaltsNoWorker(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	g := newGroup(t, testkafka.NewFake(t, 1))
	g.publish(10)
	topicIDs := g.Fail(kmsg.Fetch, kerr.UnknownTopicID, 6)
	g.Fail(kmsg.OffsetCommit, kerr.UnknownTopicOrPartition, 1)
	g.Fail(kmsg.Metadata, kerr.UnknownTopicOrPartition, 3)
	require.NoError(t, g.worker(nil, kafka.Config{}).CatchUp(t.Context()))
	g.awaitDone()
	assert.EqualValues(t, 6, topicIDs.Hits())
}

func TestARefusalThatOnlyAPersonCanCureHaltsTheWorker(t *testing.T) {
	t.Parallel()
	for code, request := range map[*kerr.Error]kmsg.Key{
		kerr.UnsupportedCompressionType: kmsg.Fetch,
		kerr.OffsetMetadataTooLarge:     kmsg.OffsetCommit,
	} {
		t.Run(code.Message, func(t *testing.T) {
			t.Parallel()
			g := newGroup(t, testkafka.NewFake(t, 1))
			err := g.haltAfter(g.worker(nil, kafka.Config{}), func() {
				g.Fail(request, code, -1)
				g.publish(10)
			})
			require.ErrorIs(t, err, code)
		})
	}
}
