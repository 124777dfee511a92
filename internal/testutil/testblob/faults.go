package testblob

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/blobtest"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testmetrics"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/object"
)

// Faults injects failures. newTarget returns a store whose requests pass the
// gate, while those of Read and Leftovers do not.
func Faults(t *testing.T, newTarget func(*testing.T, *Gate) blobtest.Target) {
	for name, test := range map[string]func(*testing.T, *Gate, blobtest.Target){
		"each failure has its class and is not retried": classes,
		"a large upload that fails leaves nothing":      failedParts,
		"a pipeline gets through":                       getsThrough,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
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
		401: {blob.ReasonAuth, couchflow.ClassFatal},
		403: {blob.ReasonAccessDenied, couchflow.ClassFatal},
		408: {blob.ReasonConnection, couchflow.ClassTransient},
		413: {blob.ReasonClientError, couchflow.ClassRejected},
		429: {blob.ReasonRateLimit, couchflow.ClassTransient},
		500: {blob.ReasonServerError, couchflow.ClassTransient},
		501: {blob.ReasonClientError, couchflow.ClassFatal},
		503: {blob.ReasonServerError, couchflow.ClassTransient},
		cut: {blob.ReasonConnection, couchflow.ClassTransient},
	} {
		gate.set(func(int64, *http.Request) int { return fault })
		_, statErr := target.Store.Stat(t.Context(), "a")
		deleteErr := target.Store.Delete(t.Context(), "a")
		putErr := target.Store.Put(t.Context(), blob.Object{Key: "a", Body: strings.NewReader("x")})
		for _, err := range []error{statErr, deleteErr, putErr} {
			Fails(t, err, want.reason, want.class)
			require.NotContains(t, err.Error(), "sig=")
		}
		if fault != cut { // Go's transport sends some requests again on a fresh connection.
			require.EqualValues(t, 3, gate.requests.Load(), "status %d", fault)
		}
	}
}

// threeParts is a body in which a part that is lost, repeated or out of place would show.
func threeParts() []byte { return noise(2*blobkit.PartSize + 1000) }

func noise(size int) []byte {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	return content
}

func put(ctx context.Context, target blobtest.Target, content []byte) error {
	return target.Store.Put(ctx, blob.Object{Key: "a", Body: bytes.NewReader(content)})
}

// countRequests returns the number of requests in an upload that meets no fault.
func countRequests(t *testing.T, gate *Gate, target blobtest.Target, content []byte) int64 {
	gate.failRequest(0, 0)
	require.NoError(t, put(t.Context(), target, content))
	requests := gate.requests.Load()
	require.NoError(t, target.Store.Delete(t.Context(), "a"))
	return requests
}

func requireNothingStored(t *testing.T, target blobtest.Target) {
	t.Helper()
	_, err := target.Read(t.Context(), "a")
	require.ErrorIs(t, err, blob.ErrNotFound)
	requireNoLeftovers(t, target)
}

func requireNoLeftovers(t *testing.T, target blobtest.Target) {
	t.Helper()
	if target.Leftovers == nil {
		return
	}
	left, err := target.Leftovers(t.Context())
	require.NoError(t, err)
	require.Empty(t, left)
}

// failedParts uses the faults after which a request is not sent again.
func failedParts(t *testing.T, gate *Gate, target blobtest.Target) {
	testenv.FullOnly(t)
	content := threeParts()
	faults := map[int]couchflow.Class{http.StatusForbidden: couchflow.ClassFatal, busyForAnHour: couchflow.ClassTransient}
	for step := range countRequests(t, gate, target, content) {
		for fault, class := range faults {
			gate.failRequest(step+1, fault)
			err := put(t.Context(), target, content)
			require.Error(t, err, "request %d failed", step+1)
			require.Equal(t, class, couchflow.ClassOf(err), err)
			requireNothingStored(t, target)
		}
	}
}

func getsThrough(t *testing.T, gate *Gate, target blobtest.Target) {
	source := testenv.FakeCouch(t)
	source.Fill("doc", 40)
	sink, err := object.New(object.Config{Store: target.Store})
	require.NoError(t, err)
	provider, scrape := testmetrics.Prometheus(t)
	p, _ := testsql.MemoryPipeline(t, source.URL, sink, couchflow.WithMeterProvider(provider),
		couchflow.WithPolicy(couchflow.StageSink, couchflow.Policy{MinBackoff: time.Millisecond, MaxBackoff: 10 * time.Millisecond}))
	gate.set(func(n int64, _ *http.Request) int {
		return []int{0, 0, 429, 0, 500, 0, cut, 0, 503, 0, lostReply}[n%11]
	})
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
