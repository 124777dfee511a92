package webhook_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testsql"
	"github.com/couchflow/couchflow/sink/webhook"
)

// erasures returns what a pipeline gives to Erase.
func erasures(ids ...string) (docs []couchflow.Change) {
	for _, id := range ids {
		c := change(id, couchflow.Remove)
		c.Rev = ""
		c.Doc = []byte(`{"_id":"` + id + `","_rev":"","_removed":true}`)
		docs = append(docs, c)
	}
	return docs
}

func TestOnlyPutAndDeleteByIDMirror(t *testing.T) {
	for name, tt := range map[string]struct {
		cfg     webhook.Config
		mirrors bool
	}{
		"by id":              {webhook.Config{URL: "/{doc_id}"}, true},
		"by id in the query": {webhook.Config{URL: "/?id={doc_id}", SendDeleteBody: true}, true},
		"by revision":        {cfg: webhook.Config{URL: "/{doc_id}/{rev}"}},
		"POST by id":         {cfg: webhook.Config{URL: "/{doc_id}", Method: "POST"}},
		"deletes by PUT":     {cfg: webhook.Config{URL: "/{doc_id}", DeleteMethod: "PUT"}},
		"one address":        {cfg: webhook.Config{URL: "/"}},
		"batches":            {cfg: webhook.Config{URL: "/", Batch: true, Method: "PUT"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, nil)
			tt.cfg.URL = s.url + "/secret" + tt.cfg.URL
			sink := newSink(t, tt.cfg)
			assert.Equal(t, tt.mirrors, sink.Mirrors())

			erasure, err := sink.Erase(t.Context(), erasures("a"))
			require.NoError(t, err)
			require.Len(t, erasure.Unreachable, 1)
			assert.Contains(t, erasure.Unreachable[0], s.url)
			assert.NotContains(t, erasure.Unreachable[0], "secret")
			assert.Equal(t, tt.mirrors, len(s.all()) == 1, "only a mirror is sent a DELETE")
		})
	}
}

func TestADocumentThatStopsMatchingIsRemovedWithoutItsBody(t *testing.T) {
	const secret = "whsec_MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIzNDU2Nzg5"
	onlyPublic := couchflow.TransformerFunc(func(_ context.Context, c couchflow.Change) (couchflow.Change, error) {
		if strings.Contains(string(c.Doc), "private") {
			return c, couchflow.ErrUnmatched
		}
		return c, nil
	})
	for name, tt := range map[string]struct {
		cfg    webhook.Config
		action couchflow.UnmatchedAction
		want   string
	}{
		"a mirror":           {cfg: webhook.Config{URL: "/{doc_id}"}, want: "PUT DELETE"},
		"a signed mirror":    {cfg: webhook.Config{URL: "/{doc_id}", Secret: secret}, want: "PUT DELETE"},
		"with delete bodies": {cfg: webhook.Config{URL: "/{doc_id}", SendDeleteBody: true}, want: "PUT DELETE"},
		"events":             {cfg: webhook.Config{URL: "/"}, want: "POST"},
		"events on request":  {cfg: webhook.Config{URL: "/"}, action: couchflow.RemoveUnmatched, want: "POST POST"},
		"batches on request": {cfg: webhook.Config{URL: "/", Batch: true}, action: couchflow.RemoveUnmatched, want: "POST POST"},
	} {
		t.Run(name, func(t *testing.T) {
			s, source := serve(t, nil), testenv.FakeCouch(t)
			tt.cfg.URL = s.url + tt.cfg.URL
			p, _ := testsql.MemoryPipeline(t, source.URL, newSink(t, tt.cfg), couchflow.WithTransformers(onlyPublic), couchflow.WithUnmatched(tt.action))
			for _, kind := range []string{"public", "private"} {
				source.Put("a", `"kind":"`+kind+`"`)
				require.NoError(t, p.CatchUp(t.Context()))
			}
			var methods []string
			for _, r := range s.all() {
				methods = append(methods, r.Method)
				assert.NotContains(t, r.body, "private")
			}
			assert.Equal(t, tt.want, strings.Join(methods, " "))
		})
	}
}

func TestEachErasureHasANewIdempotencyKey(t *testing.T) {
	s := serve(t, nil)
	sink := newSink(t, webhook.Config{URL: s.url + "/{doc_id}"})
	for range 2 {
		_, err := sink.Erase(t.Context(), erasures("a"))
		require.NoError(t, err)
	}
	requests := s.all()
	require.Len(t, requests, 2)
	assert.NotEqual(t, requests[0].Header.Get("Idempotency-Key"), requests[1].Header.Get("Idempotency-Key"))
}

// inMemory serves requests without a network, for tests on a fake clock.
type inMemory http.HandlerFunc

func (handle inMemory) RoundTrip(r *http.Request) (*http.Response, error) {
	_, _ = io.Copy(io.Discard, r.Body)
	reply := httptest.NewRecorder()
	handle(reply, r)
	return reply.Result(), nil
}

func TestErasingDoesNotBelieveAProxy(t *testing.T) {
	for name, tt := range map[string]struct {
		outage    time.Duration
		isDeleted bool
	}{
		"it waits for a short outage to end": {outage: 10 * time.Second, isDeleted: true},
		"it reports a long one":              {outage: 24 * time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var isDeleted atomic.Bool
				upAt := time.Now().Add(tt.outage)
				client := &http.Client{Transport: inMemory(func(w http.ResponseWriter, r *http.Request) {
					if time.Now().Before(upAt) {
						http.NotFound(w, r)
					} else if r.Method == http.MethodDelete {
						isDeleted.Store(true)
					}
				})}
				sink := newSink(t, webhook.Config{URL: "http://127.0.0.1:1/{doc_id}", Client: client})
				for range 10 { // Together these outlast the wait after which a pipeline believes a 404.
					erasure, err := sink.Erase(t.Context(), erasures("a"))
					require.NoError(t, err)
					require.Equal(t, tt.isDeleted, isDeleted.Load())
					isReported := strings.Contains(strings.Join(erasure.Unreachable, "\n"), "may still have 1 of the documents")
					require.Equal(t, !tt.isDeleted, isReported)
				}
			})
		})
	}
}

func TestErasingGoesOnPastOneRefusal(t *testing.T) {
	s := serve(t, func(w http.ResponseWriter, r received) {
		if r.URL.Path == "/locked" {
			w.WriteHeader(http.StatusConflict)
		}
	})
	_, err := newSink(t, webhook.Config{URL: s.url + "/{doc_id}"}).Erase(t.Context(), erasures("locked", "..", "a", "b"))
	require.ErrorContains(t, err, `erase "locked": DELETE: 409`)
	assert.Len(t, s.all(), 3, "the id that has no address is left out")
}

func TestErasingFailsWhileTheServiceDoes(t *testing.T) {
	s := serve(t, func(w http.ResponseWriter, _ received) { w.WriteHeader(http.StatusServiceUnavailable) })
	_, err := newSink(t, webhook.Config{URL: s.url + "/{doc_id}"}).Erase(t.Context(), erasures("a"))
	require.ErrorContains(t, err, "503")
	assert.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
}

func TestErasingReportsADeleteThatItCannotSend(t *testing.T) {
	skip := func(couchflow.Change) ([]byte, error) { return nil, couchflow.ErrSkip }
	for reason, cfg := range map[string]webhook.Config{
		"Encode skipped": {URL: "/{doc_id}", SendDeleteBody: true, Encode: skip},
		"keyspace":       {URL: "/{database}/{doc_id}"},
	} {
		s := serve(t, nil)
		cfg.URL = s.url + cfg.URL
		docs := erasures("a")
		docs[0].Keyspace = couchflow.Keyspace{}
		erasure, err := newSink(t, cfg).Erase(t.Context(), docs)
		require.NoError(t, err)
		assert.Contains(t, strings.Join(erasure.Unreachable, "\n"), reason)
		assert.Empty(t, s.all())
	}
}
