package leaks_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/kafka"
	"github.com/couchflow/couchflow/sink/object"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/sink/stream"
	"github.com/couchflow/couchflow/sink/webhook"
	"github.com/couchflow/couchflow/test/testkafka"
)

// Each of these opens a sink, and makes what it stores part of the fixture's search. Files
// in the fixture's dir are searched anyway.
var sinks = []named[func(*testing.T, *fixture) couchflow.Sink]{
	{"SQLite", openSQLite},
	{"PostgreSQL", openPostgres},
	{"stream", openStream},
	{"webhook", openWebhook},
	{"objects", func(t *testing.T, f *fixture) couchflow.Sink { return openObjects(t, f, nil) }},
	{"batches", func(t *testing.T, f *fixture) couchflow.Sink {
		return openObjects(t, f, &object.Batch{MaxWait: time.Millisecond})
	}},
	{"Kafka", openKafka},
	{"fan-out", func(t *testing.T, f *fixture) couchflow.Sink {
		sink, err := couchflow.FanOut(openSQLite(t, f), openStream(t, f), openWebhook(t, f))
		require.NoError(t, err)
		return sink
	}},
}

func openSQLite(t *testing.T, f *fixture) couchflow.Sink {
	sink, err := sqlite.New(sqlite.Config{Path: filepath.Join(f.dir, "copy.db"), SoftDelete: true})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	return sink
}

func openPostgres(t *testing.T, f *fixture) couchflow.Sink {
	sink, err := postgres.New(postgres.Config{URL: testsql.Postgres(t), SoftDelete: true})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	f.places["PostgreSQL"] = func() string {
		return testsql.Value[string](t, sink.DB(), "SELECT string_agg(d::text, ' ') FROM documents d")
	}
	return sink
}

func openStream(t *testing.T, f *fixture) couchflow.Sink {
	sink, err := stream.New(stream.Config{Writer: f.newBuffer("the stream")})
	require.NoError(t, err)
	return sink
}

func openWebhook(t *testing.T, f *fixture) couchflow.Sink {
	requests := f.newBuffer("the webhook's requests")
	server := httptest.NewServer(http.HandlerFunc(func(reply http.ResponseWriter, r *http.Request) {
		dump, err := httputil.DumpRequest(r, true)
		if err != nil {
			reply.WriteHeader(http.StatusInternalServerError)
		}
		_, _ = requests.Write(dump)
	}))
	t.Cleanup(server.Close)
	sink, err := webhook.New(webhook.Config{URL: server.URL + "/{doc_id}", SendDeleteBody: true})
	require.NoError(t, err)
	return sink
}

func openObjects(t *testing.T, f *fixture, batch *object.Batch) couchflow.Sink {
	sink, err := object.New(object.Config{Store: f.newStore(t, "objects"), Batch: batch})
	require.NoError(t, err)
	return sink
}

func openKafka(t *testing.T, f *fixture) couchflow.Sink {
	topic := testkafka.NewFake(t, 2)
	sink, err := kafka.New(kafka.Config{Brokers: topic.Brokers, Topic: topic.Name})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	f.places["Kafka"] = func() string {
		var text []byte
		for _, record := range topic.Records() {
			text = fmt.Appendf(text, "%s %s %s\n", record.Key, record.Value, record.Headers)
		}
		return string(text)
	}
	return sink
}
