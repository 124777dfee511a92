package kafka_test

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/test/testkafka"
)

// write writes one document, and gives up before the client's own timeout would.
func write(t *testing.T, sink *kafka.Sink) error {
	ctx, cancel := context.WithTimeout(t.Context(), 25*time.Second)
	defer cancel()
	return sink.Write(ctx, testsql.Batch(`{"_id":"a"}`))
}

// writeUntilFailure is for brokers that take records by the topic's name, where writes
// may succeed until the sink next checks the topic.
func writeUntilFailure(t *testing.T, sink *kafka.Sink) error {
	var err error
	testenv.Eventually(t, "a write fails", func() bool {
		err = write(t, sink)
		return err != nil
	})
	return err
}

func requireFatal(t *testing.T, err error, phrases ...string) {
	t.Helper()
	require.Error(t, err)
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err), "%v", err)
	for _, phrase := range phrases {
		require.ErrorContains(t, err, phrase)
	}
}

func TestARecreatedTopicIsFatal(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	for name, versions := range map[string]*kversion.Versions{
		"on brokers that take records by the topic's id":   kversion.Stable(),
		"on brokers that take records by the topic's name": kversion.V3_7_0(),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			topic := testkafka.NewFake(t, 1, kfake.MaxVersions(versions))
			sink := newSink(t, topic, kafka.Config{})
			require.NoError(t, write(t, sink))
			topic.Recreate(1)

			requireFatal(t, writeUntilFailure(t, sink), topic.Name, "deleted and created again", "reset the checkpoint")
			requireFatal(t, write(t, sink), "deleted and created again")
			requireFatal(t, sink.Start(t.Context(), couchflow.Env{}), "deleted and created again")
			require.NoError(t, write(t, newSink(t, topic, kafka.Config{})))
		})
	}
}

func TestATopicThatIsRecreatedBeforeTheFirstWriteIsFatal(t *testing.T) {
	topic := testkafka.NewFake(t, 1)
	sink := newSink(t, topic, kafka.Config{})
	require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
	topic.Recreate(1)
	requireFatal(t, write(t, sink), "deleted and created again")
}

// Such a broker may accept records for the new topic, and then no write fails.
func TestARecreatedTopicIsNoticedWhileWritesSucceed(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	topic := testkafka.NewFake(t, 1, kfake.MaxVersions(kversion.V3_7_0()))
	topic.Fake.ControlKey(kmsg.Produce.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		topic.Fake.KeepControl()
		reply := req.ResponseKind().(*kmsg.ProduceResponse)
		reply.Topics = []kmsg.ProduceResponseTopic{{Topic: topic.Name, Partitions: []kmsg.ProduceResponseTopicPartition{{}}}}
		return reply, nil, true
	})
	sink := newSink(t, topic, kafka.Config{})
	require.NoError(t, write(t, sink))
	topic.Recreate(1)
	requireFatal(t, writeUntilFailure(t, sink), "deleted and created again")
}

func TestADeletedTopicIsFatalAndIsNotCreatedAgain(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	topic := testkafka.NewFake(t, 1, kfake.AllowAutoTopicCreation())
	sink := newSink(t, topic, kafka.Config{ClientOptions: []kgo.Opt{kgo.UnknownTopicRetries(0)}})
	require.NoError(t, write(t, sink))
	topic.Delete()
	requireFatal(t, write(t, sink), topic.Name+": it was deleted", "reset the checkpoint")
	restarted := newSink(t, topic, kafka.Config{})
	requireFatal(t, restarted.Start(t.Context(), couchflow.Env{}), "there is no topic", "reset the checkpoint")
	assert.Nil(t, topic.Fake.TopicInfo(topic.Name))
}

func TestATopicThatTheBrokersCreateAgainIsFatal(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	topic := testkafka.NewFake(t, 1, kfake.AllowAutoTopicCreation())
	sink := newSink(t, topic, kafka.Config{ClientOptions: []kgo.Opt{kgo.AllowAutoTopicCreation()}})
	require.NoError(t, write(t, sink))
	topic.Delete()
	requireFatal(t, write(t, sink), topic.Name+": it was deleted")
}

func TestATopicThatIsBrieflyUnknownIsNotFatal(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	for _, code := range []*kerr.Error{kerr.UnknownTopicID, kerr.UnknownTopicOrPartition} {
		t.Run(code.Message, func(t *testing.T) {
			t.Parallel()
			topic := testkafka.NewFake(t, 1)
			sink := newSink(t, topic, kafka.Config{ClientOptions: []kgo.Opt{kgo.UnknownTopicRetries(0)}})
			topic.Fail(kmsg.Metadata, kerr.UnknownTopicOrPartition, 3)
			require.NoError(t, sink.Start(t.Context(), couchflow.Env{}), "just after its creation")
			require.NoError(t, write(t, sink))

			topic.Fail(kmsg.Produce, code, 1)
			topic.Fail(kmsg.Metadata, kerr.UnknownTopicOrPartition, 3)
			err := write(t, sink)
			require.Error(t, err)
			require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err), "%v", err)
			require.NoError(t, write(t, sink))
		})
	}
}

func TestTheClassOfARefusedWrite(t *testing.T) {
	for _, tt := range []struct {
		code   *kerr.Error
		want   couchflow.Class
		advice string
	}{
		{kerr.UnsupportedForMessageFormat, couchflow.ClassFatal, "set the sink's compression to none"},
		{kerr.UnsupportedCompressionType, couchflow.ClassFatal, "set the sink's compression to none"},
		{kerr.InvalidRecord, couchflow.ClassFatal, "schema validation"},
		{kerr.InvalidRequiredAcks, couchflow.ClassFatal, ""},
		{kerr.InvalidRequest, couchflow.ClassFatal, ""},
		{kerr.TopicAuthorizationFailed, couchflow.ClassFatal, ""},
		{kerr.MessageTooLarge, couchflow.ClassRejected, ""},
		{kerr.RecordListTooLarge, couchflow.ClassRejected, ""},
		{kerr.InvalidTimestamp, couchflow.ClassTransient, "clock"},
		{kerr.CorruptMessage, couchflow.ClassTransient, ""},
		{kerr.PolicyViolation, couchflow.ClassTransient, ""},
		{kerr.UnknownServerError, couchflow.ClassTransient, ""},
	} {
		t.Run(tt.code.Message, func(t *testing.T) {
			topic := testkafka.NewFake(t, 1)
			topic.Fail(kmsg.Produce, tt.code, -1)
			err := write(t, newSink(t, topic, kafka.Config{}))
			require.ErrorIs(t, err, tt.code)
			assert.Equal(t, tt.want, couchflow.ClassOf(err))
			assert.ErrorContains(t, err, topic.Name)
			assert.ErrorContains(t, err, tt.advice)
		})
	}
}

func TestAChangeIsNotRejectedForTheSizeOfAnother(t *testing.T) {
	topic := testkafka.NewFake(t, 1, kfake.BrokerConfigs(map[string]string{"message.max.bytes": "2000"}))
	sink := newSink(t, topic, kafka.Config{})
	require.NoError(t, write(t, sink))
	large := testsql.Batch(fmt.Sprintf(`{"_id":"large","text":"%x"}`, randomBytes(5000)))
	var writers sync.WaitGroup
	for range 50 { // Many of these share a batch of the client.
		writers.Go(func() {
			assert.Equal(t, couchflow.ClassRejected, couchflow.ClassOf(sink.Write(t.Context(), large)))
		})
		writers.Go(func() { assert.NoError(t, write(t, sink)) })
	}
	writers.Wait()
}

func TestWritesResumeAfterAProducerIDWasRefused(t *testing.T) {
	topic := testkafka.NewFake(t, 1)
	topic.Fail(kmsg.InitProducerID, kerr.UnknownServerError, 1)
	sink := newSink(t, topic, kafka.Config{})
	require.ErrorIs(t, write(t, sink), kerr.UnknownServerError)
	require.NoError(t, write(t, sink))
}

func TestALoginThatIsRefusedOnlyLaterIsFatal(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	topic := testkafka.NewFake(t, 1, kfake.EnableSASL(), kfake.Superuser("PLAIN", "app", "hunter2"),
		kfake.BrokerConfigs(map[string]string{"connections.max.reauth.ms": "1"}))
	sink := newSink(t, topic, kafka.Config{SASLMechanism: "plain", Username: "app", Password: "hunter2"})
	require.NoError(t, write(t, sink))
	topic.Fake.ControlKey(kmsg.SASLAuthenticate.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		topic.Fake.KeepControl()
		refusal := req.ResponseKind().(*kmsg.SASLAuthenticateResponse)
		refusal.ErrorCode = kerr.SaslAuthenticationFailed.Code
		return refusal, nil, true
	})
	requireFatal(t, write(t, sink), "SASL_AUTHENTICATION_FAILED")
}

func TestATopicThatWasReplacedWhileTheJobWasStoppedHaltsIt(t *testing.T) {
	topic, db := testkafka.NewFake(t, 1), testenv.FakeCouch(t)
	db.Fill("doc", 3)
	checkpoints := checkpoint.NewFile(filepath.Join(t.TempDir(), "checkpoints.json"))
	defer func() { require.NoError(t, checkpoints.Close()) }()
	newProcess := func() *couchflow.Pipeline {
		source, err := couch.New(couch.Config{URL: db.URL})
		require.NoError(t, err)
		sink, err := couchflow.FanOut(&testenv.Recorder{}, newSink(t, topic, kafka.Config{}))
		require.NoError(t, err)
		p, err := couchflow.New("job", couchflow.WithSource(source), couchflow.WithSink(sink), couchflow.WithCheckpoints(checkpoints))
		require.NoError(t, err)
		return p
	}
	require.NoError(t, newProcess().CatchUp(t.Context()))
	require.NoError(t, newProcess().CatchUp(t.Context()))

	topic.Recreate(1)
	for _, err := range []error{newProcess().Check(t.Context()), newProcess().CatchUp(t.Context()), newProcess().CatchUp(t.Context())} {
		require.ErrorIs(t, err, couchflow.ErrDestinationReset)
		require.ErrorContains(t, err, "the Kafka topic "+topic.Name+" was deleted and created again")
	}

	saved, err := checkpoints.Load(t.Context(), "job")
	require.NoError(t, err)
	saved.Position, saved.FromBeginning = "", true
	require.NoError(t, checkpoints.Save(t.Context(), saved))
	require.NoError(t, newProcess().CatchUp(t.Context()))
	require.NoError(t, newProcess().CatchUp(t.Context()))
	require.Len(t, topic.Records(), 3)
}
