package kafkadriver_test

import (
	"database/sql"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
	"github.com/couchflow/couchflow/jobs/driver/alldrivers"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/sink/stream"
	"github.com/couchflow/couchflow/source/kafka"
	"github.com/couchflow/couchflow/test/testkafka"
)

func TestAWorkerReplaysByItselfOnlyDeadLettersThatAllWorkersShare(t *testing.T) {
	topic := testkafka.New(t, 1)
	file, err := sqlite.New(sqlite.Config{Path: filepath.Join(t.TempDir(), "state.db")})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, file.Close()) })

	for isShared, state := range map[bool]*sql.DB{false: file.DB(), true: testsql.OpenPostgres(t, testsql.Postgres(t))} {
		change := couchflow.Change{Origin: "db", ID: "old", Doc: []byte("{}")}
		for _, job := range []string{"code", "config"} {
			entry := couchflow.DeadLetter{Job: job, Change: change, Original: &change, Stage: couchflow.StageSink}
			require.NoError(t, dlq.NewSQL(state).Put(t.Context(), []couchflow.DeadLetter{entry}))
		}
		manager, err := jobs.New(jobs.Config{DB: state})
		require.NoError(t, err)
		source, err := kafka.New(kafka.Config{Brokers: topic.Brokers, Topic: topic.Name})
		require.NoError(t, err)
		sink, err := stream.New(stream.Config{Writer: io.Discard})
		require.NoError(t, err)
		require.NoError(t, manager.Add(jobs.Job{ID: "code", Options: []couchflow.Option{couchflow.WithSource(source), couchflow.WithSink(sink)}}))
		config := fmt.Sprintf(`{"name":"config","gateway":{"src":"kafka","kafka":{"brokers":%q,"topic":%q}},"output":{"mode":"stdout"}}`,
			strings.Join(topic.Brokers, ","), topic.Name)
		loaded, err := jobs.Parse("config.json", []byte(config), alldrivers.New(io.Discard))
		require.NoError(t, err)
		require.NoError(t, manager.Apply(loaded))

		require.NoError(t, manager.CatchUp(t.Context()))
		require.Len(t, manager.Statuses(), 2)
		for _, status := range manager.Statuses() {
			require.Equal(t, isShared, status.Pipeline.Counts.Replayed == 1, status.ID)
		}
	}
}

func TestARecordOverItsLimitIsRejected(t *testing.T) {
	source, topic := testenv.FakeCouch(t), testkafka.New(t, 1)
	source.Put("large", `"text":"`+strings.Repeat("x", 2000)+`"`)
	source.Put("small", `"n":1`)
	manager := newManager(t, fmt.Sprintf(`{"gateway":{"url":%q},"output":{"mode":"kafka","brokers":%q,"topic":%q,"max_record_bytes":1024,"data_error_action":"dlq"}}`,
		source.URL, strings.Join(topic.Brokers, ","), topic.Name), io.Discard)
	require.NoError(t, manager.CatchUp(t.Context()))
	counts := manager.Statuses()[0].Pipeline.Counts
	require.Equal(t, []int64{1, 1}, []int64{counts.Written, counts.DeadLettered})
}

func TestAWorkersDeadLettersNeedTheirBodies(t *testing.T) {
	const config = `{"gateway":{"src":"kafka","kafka":{"brokers":"127.0.0.1:1","topic":"t"}},"output":{"mode":"stdout","dlq":{"omit_bodies":true}}}`
	_, err := jobs.Parse("config.json", []byte(config), alldrivers.New(io.Discard))
	require.ErrorContains(t, err, "output.dlq.omit_bodies: the source kafka cannot read a document again")
}
