package jobs_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/sink/stream"
	"github.com/couchflow/couchflow/source/kafka"
	"github.com/couchflow/couchflow/test/testkafka"
)

func TestAWorkerReplaysByItselfOnlyLettersThatAllWorkersShare(t *testing.T) {
	topic := testkafka.New(t, 1)
	for _, isShared := range []bool{false, true} {
		r := newRig(t)
		if isShared {
			r.state = testsql.Postgres(t)
			r.open()
		}
		letters, change := dlq.NewSQL(r.cfg.DB), couchflow.Change{Origin: "db", ID: "old", Doc: []byte("{}")}
		for _, job := range []string{"code", "config"} {
			require.NoError(t, letters.Put(t.Context(), []couchflow.DeadLetter{{Job: job, Change: change, Original: &change, Stage: couchflow.StageSink}}))
		}
		source, err := kafka.New(kafka.Config{Brokers: topic.Brokers, Topic: topic.Name})
		require.NoError(t, err)
		sink, err := stream.New(stream.Config{Writer: &r.stdout})
		require.NoError(t, err)
		require.NoError(t, r.Add(jobs.Job{ID: "code", Options: []couchflow.Option{couchflow.WithSource(source), couchflow.WithSink(sink)}}))
		require.NoError(t, r.catchUp(fmt.Sprintf(`{"name":"config","gateway":{"src":"kafka","kafka":{"brokers":%q,"topic":%q}},"output":{"mode":"stdout"}}`, strings.Join(topic.Brokers, ","), topic.Name)))
		for _, status := range r.Statuses() {
			require.Equal(t, isShared, status.Pipeline.Counts.Replayed == 1, status.ID)
		}
	}
}

func TestARecordOverItsLimitIsRejected(t *testing.T) {
	r, topic := newRig(t), testkafka.New(t, 1)
	r.db.Put("large", `"text":"`+strings.Repeat("x", 2000)+`"`)
	r.db.Put("small", `"n":1`)
	require.NoError(t, r.catchUp(fmt.Sprintf(`{`+gateway+`"output":{"mode":"kafka","brokers":%q,"topic":%q,"max_record_bytes":1024,"data_error_action":"dlq"}}`, strings.Join(topic.Brokers, ","), topic.Name)))
	counts := r.Statuses()[0].Pipeline.Counts
	require.Equal(t, []int64{1, 1}, []int64{counts.Written, counts.DeadLettered})
}

func TestAWorkersLettersNeedTheirBodies(t *testing.T) {
	_, err := newRig(t).load(`{"gateway":{"src":"kafka","kafka":{"brokers":"127.0.0.1:1","topic":"t"}},"output":{"mode":"stdout","dlq":{"omit_bodies":true}}}`)
	require.ErrorContains(t, err, "output.dlq.omit_bodies: the source kafka cannot read a document again")
}
