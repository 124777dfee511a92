package testblob

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/blobtest"
	"github.com/couchflow/couchflow/internal/blobkit"
	"github.com/couchflow/couchflow/internal/testenv"
	"github.com/couchflow/couchflow/sink/object"
)

// Faults beside statuses: the connection is cut before the server sees the
// request, or after it has carried it out.
const (
	cut = iota + 1
	lostReply
)

// A Gate spoils the requests on their way to a server. It is given the number of
// each, from 1, and returns a status, a fault or 0.
type Gate struct {
	fault    atomic.Pointer[func(n int64) int]
	requests atomic.Int64
}

func (g *Gate) set(fault func(n int64) int) {
	g.requests.Store(0)
	g.fault.Store(&fault)
}

// Serve is for testenv.Proxy.
func (g *Gate) Serve(w http.ResponseWriter, r *http.Request, server http.Handler) {
	fault := 0
	if choose := g.fault.Load(); choose != nil {
		fault = (*choose)(g.requests.Add(1))
	}
	switch fault {
	case 0:
		server.ServeHTTP(w, r)
	case lostReply:
		testenv.Answer(server, r)
		fallthrough
	case cut:
		panic(http.ErrAbortHandler)
	default:
		_, _ = io.Copy(io.Discard, r.Body)
		w.WriteHeader(fault)
	}
}

// Faults injects failures. newTarget returns a store whose requests pass the
// gate, while those of Read and Leftovers do not.
func Faults(t *testing.T, newTarget func(*testing.T, *Gate) blobtest.Target) {
	for name, test := range map[string]func(*testing.T, *Gate, blobtest.Target){
		"each failure has its class and is not retried": classes,
		"a large upload that fails leaves nothing":      failedParts,
		"a pipeline gets through":                       getsThrough,
	} {
		t.Run(name, func(t *testing.T) {
			gate := &Gate{}
			test(t, gate, newTarget(t, gate))
		})
	}
}

func classes(t *testing.T, gate *Gate, target blobtest.Target) {
	for fault, want := range map[int]struct {
		reason blob.Reason
		class  couchflow.Class
	}{
		401: {blob.ReasonAuth, couchflow.ClassFatal}, 403: {blob.ReasonAccessDenied, couchflow.ClassFatal}, 501: {blob.ReasonClientError, couchflow.ClassFatal},
		413: {blob.ReasonClientError, couchflow.ClassRejected}, 429: {blob.ReasonRateLimit, couchflow.ClassTransient}, 408: {blob.ReasonConnection, couchflow.ClassTransient},
		500: {blob.ReasonServerError, couchflow.ClassTransient}, 503: {blob.ReasonServerError, couchflow.ClassTransient}, cut: {blob.ReasonConnection, couchflow.ClassTransient},
	} {
		gate.set(func(int64) int { return fault })
		_, statErr := target.Store.Stat(t.Context(), "a")
		for _, err := range []error{statErr, target.Store.Delete(t.Context(), "a"), target.Store.Put(t.Context(), blob.Object{Key: "a", Body: strings.NewReader("x")})} {
			Fails(t, err, want.reason, want.class)
			require.NotContains(t, err.Error(), "sig=")
		}
		if fault != cut { // Go's transport sends some requests again on a fresh connection.
			require.EqualValues(t, 3, gate.requests.Load(), "status %d", fault)
		}
	}
}

func failedParts(t *testing.T, gate *Gate, target blobtest.Target) {
	content := bytes.Repeat([]byte("0123456789"), blobkit.PartSize/4)
	put := func() error {
		return target.Store.Put(t.Context(), blob.Object{Key: "a", Body: bytes.NewReader(content)})
	}
	gate.set(func(int64) int { return 0 })
	require.NoError(t, put())
	steps := gate.requests.Load()
	require.NoError(t, target.Store.Delete(t.Context(), "a"))

	for step := range steps {
		gate.set(func(n int64) int {
			if n == step+1 {
				return []int{503, cut}[step%2]
			}
			return 0
		})
		err := put()
		require.Error(t, err, "request %d failed", step+1)
		require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err), err)
		_, err = target.Read(t.Context(), "a")
		require.ErrorIs(t, err, blob.ErrNotFound)
		if target.Leftovers != nil {
			left, err := target.Leftovers(t.Context())
			require.NoError(t, err)
			require.Empty(t, left)
		}
	}
}

func getsThrough(t *testing.T, gate *Gate, target blobtest.Target) {
	source := testenv.FakeCouch(t)
	source.Fill("doc", 40)
	sink, err := object.New(object.Config{Store: target.Store})
	require.NoError(t, err)
	provider, scrape := testenv.Prometheus(t)
	p, _ := testenv.MemoryPipeline(t, source.URL, sink, couchflow.WithMeterProvider(provider), couchflow.WithPolicy(couchflow.StageSink, couchflow.Policy{MinBackoff: time.Millisecond, MaxBackoff: 10 * time.Millisecond}))
	gate.set(func(n int64) int { return []int{0, 0, 429, 0, 500, 0, cut, 0, 503, 0, lostReply}[n%11] })
	require.NoError(t, p.CatchUp(t.Context()))
	source.Delete("doc0")
	require.NoError(t, p.CatchUp(t.Context()))

	for id, doc := range source.Docs() {
		content, err := target.Read(t.Context(), id+".json")
		require.NoError(t, err)
		require.Equal(t, doc.Body, testenv.Canonical(t, content))
	}
	_, err = target.Read(t.Context(), "doc0.json")
	require.ErrorIs(t, err, blob.ErrNotFound)
	require.Zero(t, p.Status().DeadLetters)
	labels := fmt.Sprintf(`job_id="test",pipeline="test",provider=%q\} `, target.Store.(blob.NamedStore).Provider())
	for _, line := range []string{
		`uploads_total\{` + labels + "40\n", `deletes_total\{` + labels + "1\n", `upload_time_seconds_count\{` + labels + "40\n",
		`bytes_uploaded_total\{` + labels + "[1-9]", `retries_total\{` + labels + "[1-9]", `errors_total\{class="rate_limit",` + labels + "[1-9]",
	} {
		require.Regexp(t, "changes_worker_cloud_"+line, scrape())
	}
}
