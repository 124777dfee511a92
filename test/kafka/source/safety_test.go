package kafka_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/kafka"
	"github.com/couchflow/couchflow/test/testkafka"
)

type mirror struct{ *testenv.Recorder }

func (mirror) Mirrors() bool { return true }

func TestOnlyAWorkerThatMirrorsGetsUnmatchedRemovals(t *testing.T) {
	t.Parallel()
	g := newGroup(t, testkafka.New(t, 1))
	require.NoError(t, g.out.Write(t.Context(), couchflow.Batch{Changes: []couchflow.Change{
		{Origin: "db", ID: "unmatched", Rev: "2-a", Op: couchflow.Remove, Unmatched: true, Doc: []byte(`{"_removed":true}`)},
		{Origin: "db", ID: "revoked", Rev: "2-b", Op: couchflow.Remove, Doc: []byte(`{"_removed":true}`)},
	}}))
	deliveredIDs := func(job string, recorder *testenv.Recorder, sink couchflow.Sink) (ids []string) {
		source, err := kafka.New(kafka.Config{Brokers: g.Brokers, Topic: g.Name})
		require.NoError(t, err)
		p, err := couchflow.New(job, couchflow.WithSource(source), couchflow.WithSink(sink))
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))
		require.Equal(t, 2, g.Committed(job))
		for _, c := range recorder.Changes() {
			ids = append(ids, c.ID)
		}
		return ids
	}
	events, table := &testenv.Recorder{}, &testenv.Recorder{}
	assert.Equal(t, []string{"revoked"}, deliveredIDs(g.Name+"-events", events, events))
	assert.ElementsMatch(t, []string{"unmatched", "revoked"}, deliveredIDs(g.Name+"-table", table, mirror{table}))
}

func TestAnExpiringTopicRaisesAnAlarm(t *testing.T) {
	t.Parallel()
	for _, tt := range []struct {
		name                             string
		isAllowed, isForbidden, hasAlarm bool
	}{
		{name: "by default", hasAlarm: true},
		{name: "unless expiry is allowed", isAllowed: true},
		{name: "unless the account may not read the settings", isForbidden: true},
	} {
		t.Run(tt.name, func(t *testing.T) {
			topic := testkafka.NewFake(t, 1)
			topic.RecreateWith(1, map[string]string{"retention.ms": "3600000"})
			if tt.isForbidden {
				topic.Fail(kmsg.DescribeConfigs, kerr.TopicAuthorizationFailed, -1)
			}
			g := newGroup(t, topic)
			g.publish(3)
			p := g.worker(nil, kafka.Config{AllowExpiringTopic: tt.isAllowed})

			checkErr := p.Check(t.Context())
			testenv.Run(t, p)
			g.awaitDone()
			warnings := p.Status().Warnings
			if !tt.hasAlarm {
				assert.NoError(t, checkErr)
				assert.Empty(t, warnings)
				return
			}
			assert.ErrorContains(t, checkErr, "retention.ms=3600000")
			require.Len(t, warnings, 1)
			assert.Contains(t, warnings[0], "retention.ms=3600000")
		})
	}
}

func TestAPasswordGoesToAnotherMachineInTheClearOnlyIfAllowed(t *testing.T) {
	t.Parallel()
	cluster := testkafka.NewDistant(t, kfake.EnableSASL(), kfake.Superuser("PLAIN", "app", "hunter2"))
	catchUp := func(isAllowed bool) error {
		source, err := kafka.New(kafka.Config{
			Brokers: []string{cluster.Advertised}, Topic: cluster.Topic, ClientOptions: []kgo.Opt{kgo.Dialer(cluster.Dial)},
			SASLMechanism: "plain", Username: "app", Password: "hunter2", AllowCleartextLogin: isAllowed,
		})
		require.NoError(t, err)
		p, err := couchflow.New("worker", couchflow.WithSource(source), couchflow.WithSink(&testenv.Recorder{}))
		require.NoError(t, err)
		return p.CatchUp(t.Context())
	}
	err := catchUp(false)
	require.ErrorContains(t, err, "AllowCleartextLogin")
	assert.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	assert.Zero(t, cluster.Logins.Load())

	require.NoError(t, catchUp(true))
	assert.NotZero(t, cluster.Logins.Load())
}
