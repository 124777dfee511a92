package kafka_test

import (
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/sink/kafka"
)

func TestEachOriginHasATopic(t *testing.T) {
	t.Parallel()
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1))
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	client, err := kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...))
	require.NoError(t, err)
	t.Cleanup(client.Close)
	admin := kadm.NewClient(client)
	create := func(policy, name string) {
		_, err := admin.CreateTopic(t.Context(), 1, 1, map[string]*string{"cleanup.policy": &policy}, name)
		require.NoError(t, err)
	}

	// Users' topics have these names, so they may never change.
	long := strings.Repeat("$", 100)
	topics := map[string]string{
		"userdb-6a": "couch.userdb-6a", "a/b": "couch.aX2Fb", "aX2Fb": "couch.aX582Fb", "a+b$(c)": "couch.aX2BbX24X28cX29",
		long: "couch." + strings.Repeat("X24", 70)[:209] + "XX1d1927c0b697689639b759cb5faa9c04",
	}
	b := couchflow.Batch{Changes: []couchflow.Change{{ID: "a", Origin: "late", Doc: []byte(`{}`)}}}
	for origin, name := range topics {
		create("compact", name)
		b.Changes = append(b.Changes, couchflow.Change{ID: "a", Origin: origin, Doc: []byte(`{}`)})
	}
	create("delete", "unrelated")

	sink, err := kafka.New(kafka.Config{Brokers: cluster.ListenAddrs(), Topic: "couch.{origin}"})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	env := couchflow.Env{Job: "j", ManyOrigins: true}
	ctx := couchflow.ContextWithEnv(t.Context(), env)
	require.NoError(t, sink.Check(ctx))
	require.NoError(t, sink.Start(ctx, env))

	var settingsRequests atomic.Int64
	cluster.ControlKey(int16(kmsg.DescribeConfigs), func(kmsg.Request) (kmsg.Response, error, bool) {
		settingsRequests.Add(1)
		return nil, nil, false
	})
	var failed *couchflow.BatchError
	require.ErrorAs(t, sink.Write(ctx, b), &failed)
	require.Len(t, failed.Failed, 1)
	requireFatal(t, failed.Failed[0], "there is no topic couch.late")
	require.True(t, errs.IsOfOrigin(failed.Failed[0]))
	require.EqualValues(t, 1, settingsRequests.Load())
	for _, name := range topics {
		ends, err := admin.ListEndOffsets(ctx, name)
		require.NoError(t, err)
		require.EqualValues(t, 1, ends[name][0].Offset, name)
	}

	create("delete", "couch.late")
	require.NoError(t, sink.Write(ctx, b))
	require.ErrorContains(t, sink.Check(ctx), "the topic couch.late deletes even the latest record")

	_, err = admin.DeleteTopic(ctx, "couch.late")
	require.NoError(t, err)
	create("compact", "couch.late")
	require.Eventually(t, func() bool { return errors.As(sink.Write(ctx, b), &failed) }, time.Minute, 100*time.Millisecond)
	require.Len(t, failed.Failed, 1)
	requireFatal(t, failed.Failed[0], "couch.late", "deleted and created again")

	single := couchflow.ContextWithEnv(t.Context(), couchflow.Env{Origin: "late"})
	requireFatal(t, sink.Check(single), "couch.late")
}
