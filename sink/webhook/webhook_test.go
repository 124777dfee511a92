package webhook_test

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/sink/sinktest"
	"github.com/couchflow/couchflow/sink/webhook"
	"github.com/couchflow/couchflow/source/couch"
)

type received struct {
	*http.Request
	body string
	at   time.Time
}

// A service records its requests, and lets answer reply.
type service struct {
	url      string
	mu       sync.Mutex
	requests []received
}

func serve(t *testing.T, answer func(w http.ResponseWriter, r received)) *service {
	s := &service{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.requests = append(s.requests, received{r, string(body), time.Now()})
		if answer != nil {
			answer(w, s.requests[len(s.requests)-1])
		}
	}))
	t.Cleanup(server.Close)
	s.url = server.URL
	return s
}

func (s *service) all() []received {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.requests
}

func newSink(t *testing.T, cfg webhook.Config) *webhook.Sink {
	t.Helper()
	sink, err := webhook.New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	return sink
}

func change(id string, op couchflow.Op) couchflow.Change {
	return couchflow.Change{ID: id, Rev: "1-a", Op: op, Origin: "db", Keyspace: couchflow.Keyspace{Database: "db"}, Doc: []byte(`{"n":1.10}`)}
}

// write returns the failure of the one change.
func write(t *testing.T, sink couchflow.Sink, c couchflow.Change) error {
	err := sink.Write(couchflow.ContextWithEnv(t.Context(), couchflow.Env{Job: "my job"}), couchflow.Batch{Changes: []couchflow.Change{c}})
	if failed, ok := errors.AsType[*couchflow.BatchError](err); ok {
		return failed.Failed[0]
	}
	return err
}

// behindProxy returns the address of a proxy for a service, which answers 404 to
// everything while it is cut off from that.
func behindProxy(t *testing.T, service string) (address string, cutOff func() (restore func())) {
	var isDown atomic.Bool
	address = testenv.Proxy(t, service, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if isDown.Load() {
			server = http.NotFoundHandler()
		}
		server.ServeHTTP(w, r)
	})
	return address, func() (restore func()) {
		isDown.Store(true)
		return func() { isDown.Store(false) }
	}
}

func TestConformance(t *testing.T) {
	t.Parallel()
	for name, path := range map[string]string{"by id": "/sinktest/{doc_id}", "by origin and id": "/{origin}/{doc_id}"} {
		t.Run(name, func(t *testing.T) {
			sinktest.Run(t, func(t *testing.T) sinktest.Target {
				var docs sync.Map
				mux := http.NewServeMux()
				mux.HandleFunc("PUT /{origin}/{id}", func(_ http.ResponseWriter, r *http.Request) {
					body, _ := io.ReadAll(r.Body)
					docs.Store(couchflow.DocKey{Origin: r.PathValue("origin"), ID: r.PathValue("id")}, body)
				})
				mux.HandleFunc("DELETE /{origin}/{id}", func(w http.ResponseWriter, r *http.Request) {
					if _, had := docs.LoadAndDelete(couchflow.DocKey{Origin: r.PathValue("origin"), ID: r.PathValue("id")}); !had {
						w.WriteHeader(http.StatusNotFound)
					}
				})
				server := httptest.NewServer(mux)
				t.Cleanup(server.Close)
				address, cutOff := behindProxy(t, server.URL)
				return sinktest.Target{
					Sink: newSink(t, webhook.Config{URL: address + path}), SeparatesOrigins: strings.Contains(path, "{origin}"), CutOff: cutOff,
					Lookup: func(_ context.Context, key couchflow.DocKey) (json.RawMessage, error) {
						doc, _ := docs.Load(key)
						body, _ := doc.([]byte)
						return body, nil
					},
				}
			})
		})
	}
	t.Run("batches", func(t *testing.T) {
		sinktest.Run(t, func(t *testing.T) sinktest.Target {
			lines := &testenv.Lines{}
			s := serve(t, func(_ http.ResponseWriter, r received) { _, _ = io.WriteString(lines, r.body) })
			address, cutOff := behindProxy(t, s.url)
			return sinktest.Target{Sink: newSink(t, webhook.Config{URL: address, Batch: true}), Lookup: lines.Lookup, SeparatesOrigins: true, CutOff: cutOff}
		})
	})
}

func TestRequests(t *testing.T) {
	xml := func(c couchflow.Change) ([]byte, error) { return []byte("<" + c.Op.String() + "/>"), nil }
	for _, tt := range []struct {
		cfg            webhook.Config
		upsert, remove string
	}{
		{webhook.Config{URL: "/d/{doc_id}"}, `PUT /d/a%2Fb%2B%3F%20&= application/json {"n":1.10}`, `DELETE /d/a%2Fb%2B%3F%20&=  `},
		{
			webhook.Config{URL: "/{job_id}/{database}?id={doc_id}&rev={rev}", Method: "post", SendDeleteBody: true},
			`POST /my%20job/db?id=a%2Fb%2B%3F+%26%3D&rev=1-a application/json {"n":1.10}`, `DELETE /my%20job/db?id=a%2Fb%2B%3F+%26%3D&rev=1-a application/json {"n":1.10}`,
		},
		{webhook.Config{URL: "/hook", Encode: xml, Header: http.Header{"content-type": {"text/xml"}}}, `POST /hook text/xml <upsert/>`, `POST /hook text/xml <remove/>`},
		{webhook.Config{URL: "/bulk", Encode: xml, Batch: true}, "POST /bulk application/x-ndjson <upsert/>\n", "POST /bulk application/x-ndjson <remove/>\n"},
	} {
		s := serve(t, nil)
		tt.cfg.URL = s.url + tt.cfg.URL
		sink := newSink(t, tt.cfg)
		for i, op := range []couchflow.Op{couchflow.Upsert, couchflow.Remove} {
			require.NoError(t, write(t, sink, change("a/b+? &=", op)))
			r := s.all()[i]
			require.Equal(t, []string{tt.upsert, tt.remove}[i], fmt.Sprint(r.Method, " ", r.RequestURI, " ", r.Header.Get("Content-Type"), " ", r.body))
			require.True(t, tt.cfg.Batch || r.Header.Get("Couchflow-Op") == op.String() && r.Header.Get("Couchflow-Id") == "a%2Fb%2B%3F%20&=")
		}
		require.Equal(t, s.all()[0].RemoteAddr, s.all()[1].RemoteAddr, "the connection is reused")
	}
}

func TestTwoOriginsNeverShareAURL(t *testing.T) {
	sink := newSink(t, webhook.Config{URL: serve(t, nil).url + "/{database}/{doc_id}"})
	from := func(keyspace couchflow.Keyspace) error {
		return write(t, sink, couchflow.Change{ID: "1", Origin: keyspace.String(), Keyspace: keyspace})
	}
	require.NoError(t, from(couchflow.Keyspace{Database: "shop", Collection: "orders"}))
	require.NoError(t, from(couchflow.Keyspace{Database: "clinic", Collection: "orders"}))
	require.ErrorContains(t, from(couchflow.Keyspace{Database: "shop", Collection: "users"}), "put {origin} in the URL")
}

func TestStatuses(t *testing.T) {
	status := 0
	s := serve(t, func(w http.ResponseWriter, r received) {
		w.Header().Set("Location", "/elsewhere")
		http.Error(w, "it says "+r.body, status)
	})
	sink := newSink(t, webhook.Config{URL: s.url + "/hunter2/{doc_id}?key=hunter2", RetryStatuses: []int{423}})
	for want, statuses := range map[couchflow.Class][]int{
		couchflow.ClassTransient: {408, 423, 429, 500, 502, 503, 504},
		couchflow.ClassRejected:  {400, 409, 413, 414, 422},
		couchflow.ClassFatal:     {301, 302, 307, 401, 403, 404, 405, 410, 415, 501},
	} {
		for _, status = range statuses {
			err := write(t, sink, change("a", couchflow.Upsert))
			require.ErrorContains(t, err, fmt.Sprint("PUT: ", status))
			require.Equal(t, want, couchflow.ClassOf(err), status)
			require.NotRegexp(t, "hunter2|1.10", err.Error())
		}
	}
	for _, status = range []int{204, 410} {
		require.NoError(t, write(t, sink, change("a", couchflow.Delete)))
	}
	require.Error(t, write(t, newSink(t, webhook.Config{URL: s.url}), change("a", couchflow.Delete)), "at a shared address, that is about the address")
}

func TestSignatureAndCredentials(t *testing.T) {
	s := serve(t, func(w http.ResponseWriter, r received) {
		if r.Header.Get("Authorization") == "Bearer expired" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
	secret := []byte("0123456789abcdef01234567")
	cfg := webhook.Config{URL: strings.Replace(s.url, "//", "//u:p%40ss@", 1), Secret: "whsec_" + base64.StdEncoding.EncodeToString(secret)}
	require.NoError(t, write(t, newSink(t, cfg), change("a", couchflow.Upsert)))
	r := s.all()[0]
	mac := hmac.New(sha256.New, secret)
	_, _ = fmt.Fprintf(mac, "%s.%s.%s", r.Header.Get("Idempotency-Key"), r.Header.Get("Webhook-Timestamp"), r.body)
	require.Equal(t, "v1,"+base64.StdEncoding.EncodeToString(mac.Sum(nil)), r.Header.Get("Webhook-Signature"))
	require.Equal(t, r.Header.Get("Idempotency-Key"), r.Header.Get("Webhook-Id"))
	username, password, _ := r.BasicAuth()
	require.Equal(t, "u p@ss", username+" "+password)

	tokens := []string{"expired", "fresh"}
	sink := newSink(t, webhook.Config{URL: s.url, Token: func(context.Context) (token string, _ error) {
		token, tokens = tokens[0], tokens[1:]
		return token, nil
	}})
	require.NoError(t, write(t, sink, change("a", couchflow.Upsert)))
	require.Equal(t, "Bearer fresh", s.all()[2].Header.Get("Authorization"))
}

func TestIdempotencyKeyTellsChangesApart(t *testing.T) {
	s, keys := serve(t, nil), map[string]bool{}
	for i, edit := range []func(*couchflow.Change){
		func(*couchflow.Change) {}, func(c *couchflow.Change) { c.ID = "b" }, func(c *couchflow.Change) { c.Origin = "other" }, func(c *couchflow.Change) { c.Rev = "2-a" },
		func(c *couchflow.Change) { c.Occurrence = "11:2" }, func(c *couchflow.Change) { c.Op = couchflow.Remove }, func(c *couchflow.Change) { c.Op = couchflow.Delete },
		// Some sources have no revisions.
		func(c *couchflow.Change) { c.Rev = "" }, func(c *couchflow.Change) { c.Rev, c.Seq = "", "7" }, func(c *couchflow.Change) { c.Rev, c.Doc = "", []byte(`{}`) },
	} {
		c := change("a", couchflow.Upsert)
		edit(&c)
		for range 2 {
			require.NoError(t, write(t, newSink(t, webhook.Config{URL: s.url}), c))
			keys[s.all()[len(s.all())-1].Header.Get("Idempotency-Key")] = true
		}
		require.Len(t, keys, i+1)
	}
}

func TestOnlySafeRedirectsAreFollowed(t *testing.T) {
	elsewhere := serve(t, nil)
	s := serve(t, func(w http.ResponseWriter, r received) {
		switch r.URL.Path {
		case "/keeps":
			http.Redirect(w, r.Request, "/final", http.StatusPermanentRedirect)
		case "/drops":
			http.Redirect(w, r.Request, "/final", http.StatusFound)
		case "/leaves":
			http.Redirect(w, r.Request, elsewhere.url, http.StatusTemporaryRedirect)
		}
	})
	sink := newSink(t, webhook.Config{URL: s.url + "/{doc_id}", FollowRedirects: true})
	require.NoError(t, write(t, sink, change("keeps", couchflow.Upsert)))
	require.Equal(t, `/final {"n":1.10}`, s.all()[1].URL.Path+" "+s.all()[1].body)
	for _, id := range []string{"drops", "leaves"} {
		require.ErrorContains(t, write(t, sink, change(id, couchflow.Upsert)), "not followed")
	}
	require.Empty(t, elsewhere.all())
}

func TestSilenceTimesOutAndCheckWritesNothing(t *testing.T) {
	s := serve(t, func(_ http.ResponseWriter, r received) {
		if r.Method != http.MethodHead {
			<-r.Context().Done()
		}
	})
	require.NoError(t, newSink(t, webhook.Config{URL: s.url + "/hook"}).Check(t.Context()))
	require.Equal(t, "/", s.all()[0].URL.Path)
	err := write(t, newSink(t, webhook.Config{URL: s.url, Timeout: 50 * time.Millisecond}), change("a", couchflow.Upsert))
	require.ErrorContains(t, err, "no reply within 50ms")
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
}

func TestBadConfigIsNamedWithoutItsSecrets(t *testing.T) {
	for want, cfg := range map[string]webhook.Config{
		"the URL is empty":                              {},
		"must start with http":                          {URL: "host/hunter2"},
		"only in its path and query":                    {URL: "http://{origin}.host/hunter2"},
		"the placeholder {id}; there are":               {URL: "http://host/hunter2/{id}"},
		"a stray brace":                                 {URL: "http://host/hunter2/{doc_id"},
		"PUT needs {doc_id}":                            {URL: "http://host", Method: "PUT"},
		"DELETE needs {doc_id}":                         {URL: "http://host", DeleteMethod: "DELETE"},
		`Method: must be PUT, POST or PATCH, not "GET"`: {URL: "http://host", Method: "GET"},
		"can use only {job_id}":                         {URL: "http://host/{doc_id}", Batch: true},
		"Secret: must be base64":                        {URL: "http://host", Secret: "hunter2!"},
		"BatchFormat: needs Batch":                      {URL: "http://host", BatchFormat: webhook.BatchArray},
		"must be lines or array":                        {URL: "http://host", Batch: true, BatchFormat: "xml"},
		"has a control character":                       {URL: "http://host", Header: http.Header{"X-Key": {"hunter2\n"}}},
		"a space or a colon":                            {URL: "http://host", Header: http.Header{"X-Key: hunter2": {""}}},
	} {
		_, err := webhook.New(cfg)
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

func TestOutageRetryAfterLostReplyAndOneBadDocument(t *testing.T) {
	t.Parallel()
	for _, batched := range []bool{false, true} {
		db, queue := testenv.FakeCouch(t), dlq.NewMemory()
		db.Fill("doc", 10)
		var unlucky []received
		stored := ""
		s := serve(t, func(w http.ResponseWriter, r received) {
			if strings.Contains(r.body, `"doc3"`) && len(unlucky) < 4 {
				switch unlucky = append(unlucky, r); len(unlucky) {
				case 1:
					w.WriteHeader(http.StatusServiceUnavailable)
					return
				case 2:
					w.Header().Set("Retry-After", "1")
					w.WriteHeader(http.StatusTooManyRequests)
					return
				case 3:
					panic(http.ErrAbortHandler)
				}
			}
			if strings.Contains(r.body, `"doc7"`) {
				w.WriteHeader(http.StatusUnprocessableEntity)
				return
			}
			stored += r.body
		})
		source, err := couch.New(couch.Config{URL: db.URL})
		require.NoError(t, err)
		p, err := couchflow.New("test", couchflow.WithSource(source), couchflow.WithSink(newSink(t, webhook.Config{URL: s.url, Batch: batched})), couchflow.WithDLQ(queue))
		require.NoError(t, err)
		require.NoError(t, p.CatchUp(t.Context()))

		s.all()
		require.Equal(t, 9, strings.Count(stored, `"_id"`))
		require.Len(t, unlucky, 4)
		for _, r := range unlucky {
			require.Equal(t, unlucky[0].Header.Get("Idempotency-Key"), r.Header.Get("Idempotency-Key"))
		}
		require.GreaterOrEqual(t, unlucky[2].at.Sub(unlucky[1].at), time.Second)
		deadLetters, err := queue.List(t.Context(), couchflow.DLQQuery{Job: "test"})
		require.NoError(t, err)
		require.Len(t, deadLetters, 1)
		require.Equal(t, "doc7", deadLetters[0].Change.ID)
	}
}
