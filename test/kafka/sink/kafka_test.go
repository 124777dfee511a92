package kafka_test

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/kafkakit"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/sink/sinktest"
	"github.com/couchflow/couchflow/test/testkafka"
)

func newSink(t *testing.T, topic *testkafka.Topic, cfg kafka.Config) *kafka.Sink {
	cfg.Brokers = topic.Brokers
	if cfg.Topic == "" {
		cfg.Topic = topic.Name
	}
	sink, err := kafka.New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	return sink
}

func TestConformance(t *testing.T) {
	sinktest.Run(t, func(t *testing.T) sinktest.Target {
		topic := testkafka.NewFake(t, 3, kfake.BrokerConfigs(map[string]string{"message.max.bytes": "8000000"}))
		var compacted map[string][]byte
		var read int
		cutOff := func() (restore func()) { return topic.Fail(kmsg.Produce, kerr.NotLeaderForPartition, -1).Remove }
		return sinktest.Target{Sink: newSink(t, topic, kafka.Config{MaxRecordBytes: 8_000_000}), SeparatesOrigins: true, CutOff: cutOff, Lookup: func(_ context.Context, key couchflow.DocKey) (json.RawMessage, error) {
			if size := topic.Size(); size != read {
				compacted, read = map[string][]byte{}, size
				for _, record := range topic.Records() {
					compacted[string(record.Key)] = record.Value
				}
			}
			return compacted[string(kafkakit.Key(key))], nil
		}}
	})
}

// What this holds is stored in users' topics, and may never change.
func TestVersion1OfTheRecords(t *testing.T) {
	topic, space := testkafka.New(t, 12), couchflow.Keyspace{Database: "db", Scope: "s", Collection: "c"}
	const id, key = "a\"\\\n<é\u2028", `["db.s.c","a\"\\\u000a<é` + "\u2028" + `"]`
	changes := []couchflow.Change{
		{
			ID: id, Origin: "db.s.c", Rev: "1-a", Seq: "7", Keyspace: space, Doc: []byte(`{ "n": 1.10 }`),
			Attachments: []couchflow.Attachment{{Name: "f", ContentType: "text/plain", Digest: "md5-x", Length: 2, RevPos: 1}},
		},
		{ID: id, Origin: "db.s.c", Rev: "2-b", Op: couchflow.Delete, Doc: []byte(`{"_deleted":true}`)},
		{ID: id, Origin: "db.s.c", Rev: "2-b", Op: couchflow.Remove, Doc: []byte("{ }")},
	}
	want := []struct {
		value  []byte
		header string
	}{
		{changes[0].Doc, `{"version":1,"op":"upsert","rev":"1-a","seq":"7","database":"db","scope":"s","collection":"c","attachments":[{"name":"f","content_type":"text/plain","digest":"md5-x","length":2,"revpos":1}]}`},
		{nil, `{"version":1,"op":"delete","rev":"2-b","doc":{"_deleted":true}}`},
		{nil, `{"version":1,"op":"remove","rev":"2-b","doc_base64":"eyB9"}`},
	}
	sink := newSink(t, topic, kafka.Config{})
	for _, c := range changes {
		require.NoError(t, sink.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{c}}))
	}
	records := topic.Records()
	require.Len(t, records, len(want))
	for i, record := range records {
		assert.Equal(t, key, string(record.Key))
		assert.EqualValues(t, 3, record.Partition)
		assert.Equal(t, want[i].value, record.Value)
		assert.Equal(t, []kgo.RecordHeader{{Key: "couchflow", Value: []byte(want[i].header)}}, record.Headers)
		decoded, err := kafkakit.Decode(record)
		require.NoError(t, err)
		assert.Equal(t, changes[i], decoded)
	}
}

func TestARecordThatIsTooLargeIsDeadLetteredAlone(t *testing.T) {
	topic, source := testkafka.New(t, 1), testenv.FakeCouch(t)
	source.Fill("before", 20)
	source.Put("huge", fmt.Sprintf(`"text":"%x"`, randomBytes(600_000)))
	source.Fill("after", 20)
	p, deadLetters := testsql.MemoryPipeline(t, source.URL, newSink(t, topic, kafka.Config{}))
	require.NoError(t, p.CatchUp(t.Context()))
	dead, err := deadLetters.List(t.Context(), couchflow.DLQQuery{Job: p.Status().Job})
	require.NoError(t, err)
	require.Len(t, dead, 1)
	assert.Contains(t, dead[0].Change.ID+dead[0].Cause, "hugekafka: topic")
	assert.EqualValues(t, 40, p.Status().Counts.Written)
}

func randomBytes(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.Read(data)
	return data
}

func TestAWriteThatIsNeverAnsweredEndsWithItsContext(t *testing.T) {
	topic := testkafka.NewFake(t, 1)
	ctx, cancel := context.WithCancel(t.Context())
	topic.Fake.ControlKey(kmsg.Produce.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		topic.Fake.KeepControl()
		cancel()
		return nil, nil, true
	})
	result := make(chan error)
	go func() { result <- newSink(t, topic, kafka.Config{}).Write(ctx, testsql.Batch(`{"_id":"a"}`)) }()
	select {
	case err := <-result:
		require.ErrorIs(t, err, context.Canceled)
	case <-time.After(10 * time.Second): // The client's own timeout is longer.
		t.Fatal("the write has outlived its context")
	}
}

func TestLoginsAndTLS(t *testing.T) {
	testenv.FullOnly(t)
	t.Parallel()
	certified := httptest.NewTLSServer(nil)
	certified.Close()
	trust := certified.Client().Transport.(*http.Transport).TLSClientConfig
	for _, mechanism := range []string{"PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"} {
		topic := testkafka.NewFake(t, 1, kfake.TLS(&tls.Config{Certificates: certified.TLS.Certificates}), kfake.EnableSASL(), kfake.Superuser(mechanism, "app", "hunter2"))
		cfg := kafka.Config{TLS: trust, SASLMechanism: mechanism, Username: "app", Password: "hunter2"}
		require.NoError(t, newSink(t, topic, cfg).Write(t.Context(), testsql.Batch(`{"_id":"a"}`)), mechanism)
		for cause, spoil := range map[string]func(*kafka.Config){
			"certificate": func(c *kafka.Config) { c.TLS = &tls.Config{} },
			"no topic":    func(c *kafka.Config) { c.Topic = "none" },
			"SASL": func(*kafka.Config) { // Where a broker says this, kfake would hang up.
				topic.Fake.ControlKey(kmsg.SASLAuthenticate.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
					refusal := req.ResponseKind().(*kmsg.SASLAuthenticateResponse)
					refusal.ErrorCode = kerr.SaslAuthenticationFailed.Code
					return refusal, nil, true
				})
			},
		} {
			spoiled := cfg
			spoil(&spoiled)
			err := newSink(t, topic, spoiled).Check(t.Context())
			require.ErrorContains(t, err, cause, mechanism)
			assert.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err), "%s: %v", mechanism, err)
			assert.NotContains(t, err.Error(), "hunter")
		}
	}
}

func TestCompression(t *testing.T) {
	// The numbers are those of the Kafka protocol.
	for compression, want := range map[string]uint8{"": 2, "none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "ZSTD": 4} {
		topic := testkafka.New(t, 1)
		doc := `{"_id":"a","text":"` + strings.Repeat("x", 5000) + `"}`
		require.NoError(t, newSink(t, topic, kafka.Config{Compression: compression}).Write(t.Context(), testsql.Batch(doc)))
		record := topic.Records()[0]
		assert.Equal(t, want, record.Attrs.CompressionType(), compression)
		assert.Equal(t, doc, string(record.Value), compression)
	}
}

func TestInvalidFieldsAreReportedTogether(t *testing.T) {
	_, err := kafka.New(kafka.Config{Brokers: []string{"kafka://host"}, Topic: "a b", Username: "u", Password: "p", MaxRecordBytes: 5, Compression: "brotli"})
	for _, field := range []string{"Brokers", "Topic", "SASLMechanism", "MaxRecordBytes", "Compression"} {
		assert.ErrorContains(t, err, field)
	}
	_, err = kafka.New(kafka.Config{Brokers: []string{"127.0.0.1:1"}, Topic: "t", ClientOptions: []kgo.Opt{kgo.DisableIdempotentWrite()}})
	assert.ErrorContains(t, err, "idempotent")
}

func TestAChangeThatIsSentAnewHasANewOccurrence(t *testing.T) {
	topic := testkafka.New(t, 1)
	sink := newSink(t, topic, kafka.Config{})
	batch := testsql.Batch(`{"_id":"a"}`)
	batch.Changes[0].Occurrence = "x"
	for _, resetID := range []int64{0, 7, 7, 8} {
		batch.Changes[0].ResetID = resetID
		require.NoError(t, sink.Write(t.Context(), batch))
	}
	var occurrences []string
	for _, record := range topic.Records() {
		c, err := kafkakit.Decode(record)
		require.NoError(t, err)
		occurrences = append(occurrences, c.Occurrence)
	}
	require.Equal(t, []string{"x", "x@7", "x@7", "x@8"}, occurrences)
}

func TestVersionFollowsTheTopic(t *testing.T) {
	topic := testkafka.New(t, 1)
	sink := newSink(t, topic, kafka.Config{})
	require.False(t, sink.HoldsState())
	require.Equal(t, sink.Version(), newSink(t, topic, kafka.Config{Compression: "zstd", MaxRecordBytes: 2000}).Version())
	require.NotEqual(t, sink.Version(), newSink(t, topic, kafka.Config{Topic: "other"}).Version())
}

func TestVersionFollowsTheClusterAndNotItsAddress(t *testing.T) {
	versionIn := func(clusterID string) string {
		cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.ClusterID(clusterID), kfake.SeedTopics(1, "changes"))
		require.NoError(t, err)
		t.Cleanup(cluster.Close)
		sink := newSink(t, &testkafka.Topic{Brokers: cluster.ListenAddrs(), Name: "changes"}, kafka.Config{})
		require.NoError(t, sink.Start(t.Context(), couchflow.Env{}))
		return sink.Version()
	}
	east := versionIn("east")
	require.Equal(t, east, versionIn("east"))
	require.NotEqual(t, east, versionIn("west"))
}
