package webhook_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob/httpblob"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/object"
	"github.com/couchflow/couchflow/sink/webhook"
)

func TestRequestsCarryTheSpanOfTheirStage(t *testing.T) {
	db := testenv.FakeCouch(t)
	db.Fill("doc", 20) // That is two pages.
	var mu sync.Mutex
	var ofPages []string
	source := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.URL.Query().Has("include_docs") {
			mu.Lock()
			ofPages = append(ofPages, r.Header.Get("Traceparent"))
			mu.Unlock()
		}
		server.ServeHTTP(w, r)
	})
	s := serve(t, nil)
	store, err := httpblob.New(httpblob.Config{URL: s.url + "/store"})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, store.Close()) })
	objects, err := object.New(object.Config{Store: store})
	require.NoError(t, err)
	both, err := couchflow.FanOut(newSink(t, webhook.Config{URL: s.url + "/hook/{doc_id}"}), objects)
	require.NoError(t, err)

	recorder := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))
	p, _ := testsql.MemoryPipeline(t, source, both, couchflow.WithTracerProvider(provider))
	require.NoError(t, p.CatchUp(t.Context()))

	spanNames := map[string]string{}
	for _, span := range recorder.Ended() {
		spanNames[fmt.Sprintf("00-%s-%s-01", span.SpanContext().TraceID(), span.SpanContext().SpanID())] = span.Name()
	}
	writes := map[string]int{}
	for _, r := range s.all() {
		if r.Method == http.MethodPut {
			require.Contains(t, spanNames[r.Header.Get("Traceparent")], "sink")
			writes[strings.Split(r.URL.Path, "/")[1]]++
		}
	}
	require.Equal(t, map[string]int{"hook": 20, "store": 20}, writes)
	mu.Lock()
	defer mu.Unlock()
	require.GreaterOrEqual(t, distinct(ofPages), 2)
	for _, header := range ofPages {
		require.Contains(t, spanNames[header], "source")
	}
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func TestTheUsersTraceparentWins(t *testing.T) {
	s := serve(t, nil)
	transport := roundTripper(func(r *http.Request) (*http.Response, error) {
		r = r.Clone(r.Context())
		r.Header.Set("Traceparent", "theirs")
		return http.DefaultTransport.RoundTrip(r)
	})
	ctx, span := sdktrace.NewTracerProvider().Tracer("test").Start(t.Context(), "test")
	defer span.End()
	batch := couchflow.Batch{Changes: []couchflow.Change{change("a", couchflow.Upsert)}}
	for i, cfg := range []webhook.Config{
		{URL: s.url, Client: &http.Client{Transport: transport}},
		{URL: s.url, Header: http.Header{"traceparent": {"theirs"}}},
	} {
		require.NoError(t, newSink(t, cfg).Write(ctx, batch))
		require.Equal(t, []string{"theirs"}, s.all()[i].Header.Values("Traceparent"))
	}
	require.NoError(t, newSink(t, webhook.Config{URL: s.url}).Write(t.Context(), batch))
	require.NotContains(t, s.all()[2].Header, "Traceparent", "there is no span")
}
