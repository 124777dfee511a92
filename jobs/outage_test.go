package jobs_test

import (
	"math"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/jobs"
)

// startLinkedCopy starts a job that copies 30 documents and soon runs out of retries, and returns the links to its servers.
func (r *rig) startLinkedCopy() map[string]*testenv.Link {
	r.db = testenv.RealCouch(r.t)
	r.db.Fill("doc", 30)
	source, sourceURL := testenv.Through(r.t, r.db.URL)
	destination, destinationURL := testenv.Through(r.t, testsql.Postgres(r.t))
	r.db.URL, sourceURL = sourceURL, r.db.URL
	r.create("job", postgresOutput(destinationURL), `,"system":{"retry":{"max_retries":1}}`)
	r.db.URL = sourceURL
	r.api.OK("POST /api/jobs/job/start")
	r.api.Await("job", "counts.written", "30")
	r.api.Await("job", "checkpoint_age_seconds", "0")
	return map[string]*testenv.Link{"source": source, "destination": destination}
}

func TestALongOperationOutlivesAnOutage(t *testing.T) {
	t.Parallel()
	for _, tt := range []struct{ status, server, kind, count string }{
		{"running", "source", "backfill", "delivered"},
		{"running", "destination", "backfill", "delivered"},
		{"running", "destination", "verify", "checked"},
		{"stopped", "source", "verify", "checked"},
		{"stopped", "destination", "backfill", "delivered"},
	} {
		t.Run(tt.status+" "+tt.server+" "+tt.kind, func(t *testing.T) {
			t.Parallel()
			r := newRig(t).run()
			links := r.startLinkedCopy()
			if tt.status == "stopped" {
				r.api.OK("POST /api/jobs/job/stop")
			}
			restore := links[tt.server].CutOff()
			route := r.begin(tt.kind)
			testenv.Eventually(t, "the operation shows the outage", func() bool {
				op := r.api.OK("GET" + route)
				require.NotEqual(t, "failed", op.Get("state").Str, op.Raw)
				return op.Get("error.class").Str == "transient"
			})
			restore()
			require.Equal(t, "[30,null]", r.awaitOperation(route, "succeeded").Get("[result."+tt.count+",error]").Raw)
		})
	}
}

func TestALongOperationFailsAfterATimeWithoutProgress(t *testing.T) {
	t.Parallel()
	for _, status := range []string{"running", "stopped"} {
		t.Run(status, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			jobs.SetMaxStall(r.Manager, time.Millisecond)
			links := r.run().startLinkedCopy()
			if status == "stopped" {
				r.api.OK("POST /api/jobs/job/stop")
			}
			links["source"].CutOff()
			failure := r.awaitOperation(r.begin("backfill"), "failed").Get("error")
			require.Contains(t, failure.Get("message").Str, "no progress for 1ms: ")
			require.Equal(t, `["transient","source"]`, failure.Get("[class,stage]").Raw)
		})
	}
}

func TestARejectedDocumentIsNamedByTheBackfillThatItEnds(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	rows := r.startCopy()
	testsql.Exec(t, rows, "DELETE FROM documents WHERE id = 'doc1'", "ALTER TABLE documents ADD CHECK (id <> 'doc1')")
	r.api.OK("PUT /api/jobs/job", r.fill(`{"inputs":[{"url":"SOURCE","changes_feed":{"selector":{"n":{"$lt":10}}}}]}`))
	unasked := r.api.OK("GET" + r.awaitUnasked("backfill", "canceled"))
	require.Contains(t, unasked.Get("error.message").Str, "the job's error")

	asked := r.awaitOperation(r.begin("backfill"), "failed")
	require.Equal(t, "doc1", asked.Get("error.doc_id").Str, asked.Raw)
}

func TestABackfillGoesOnFromItsProgressAfterAnOutage(t *testing.T) {
	t.Parallel()
	r := newRig(t).run()
	r.db = testenv.RealCouch(t)
	r.db.Fill("doc", 30)
	var readsLeft atomic.Int64
	readsLeft.Store(math.MaxInt32)
	source := testenv.Proxy(t, r.db.URL, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
		if strings.HasSuffix(req.URL.Path, "/_bulk_get") && readsLeft.Add(-1) < 0 {
			panic(http.ErrAbortHandler)
		}
		server.ServeHTTP(w, req)
	})
	r.api.Call(http.StatusCreated, "POST /api/jobs",
		`{"name":"job","inputs":[{"url":"`+source+`","changes_feed":{"limit":10}}],"outputs":[{"mode":"stdout"}]}`)
	r.api.OK("POST /api/jobs/job/start")
	r.api.Await("job", "counts.written", "30")
	r.api.OK("POST /api/jobs/job/stop")

	readsLeft.Store(2)
	route := r.begin("backfill")
	testenv.Eventually(t, "the backfill has failed part of the way", func() bool {
		op := r.api.OK("GET" + route)
		return op.Get("error.class").Str == "transient" && op.Get("progress.done").Int() > 0
	})
	readsLeft.Store(math.MaxInt32)
	require.EqualValues(t, 30, r.awaitOperation(route, "succeeded").Get("result.delivered").Int())
	require.Equal(t, 60, strings.Count(r.stdout.String(), "\n"), "the feed and the backfill each deliver a document once")
}
