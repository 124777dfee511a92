package httpblob_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/blobtest"
	"github.com/couchflow/couchflow/blob/httpblob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
)

type stored struct {
	header  http.Header
	content []byte
}

// files is a server that keeps what it is sent, by path.
type files struct{ sync.Map }

func (f *files) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	found, exists := f.Load(r.URL.Path)
	switch {
	case r.Method == http.MethodPut || r.Method == http.MethodPost:
		if content, err := io.ReadAll(r.Body); err == nil {
			f.Store(r.URL.Path, stored{r.Header, content})
		}
	case r.Method == http.MethodOptions:
		w.Header().Set("Allow", "HEAD, PUT, POST, DELETE")
	case !exists:
		w.WriteHeader(http.StatusNotFound)
	case r.Method == http.MethodDelete:
		f.Delete(r.URL.Path)
	default:
		maps.Copy(w.Header(), found.(stored).header)
		w.Header().Set("Content-Length", strconv.Itoa(len(found.(stored).content)))
		_, _ = w.Write(found.(stored).content)
	}
}

func serve(t *testing.T, handle http.HandlerFunc) string {
	server := httptest.NewServer(handle)
	t.Cleanup(server.Close)
	return server.URL
}

func open(t *testing.T, cfg httpblob.Config) *httpblob.Store {
	return testblob.Closing[*httpblob.Store](t)(httpblob.New(cfg))
}

func target(t *testing.T, gate *testblob.Gate) blobtest.Target {
	server := &files{}
	address := serve(t, func(w http.ResponseWriter, r *http.Request) { gate.Serve(w, r, server) })
	return blobtest.Target{Store: open(t, httpblob.Config{URL: address + "/up loads/?sig=hunter2"}), KeepsMetadata: true, Read: func(_ context.Context, key string) ([]byte, error) {
		if found, ok := server.Load("/up loads/" + key); ok {
			return found.(stored).content, nil
		}
		return nil, blob.ErrNotFound
	}}
}

func TestConformance(t *testing.T) {
	testblob.Conformance(t, func(t *testing.T) blobtest.Target { return target(t, &testblob.Gate{}) }, target)
}

func TestFaults(t *testing.T) { testblob.Faults(t, target) }

func TestRequestsAndAddresses(t *testing.T) {
	requests := make(chan string, 1)
	address := serve(t, func(_ http.ResponseWriter, r *http.Request) {
		requests <- fmt.Sprint(r.Method, " ", r.RequestURI, " ", r.ContentLength, " ", r.Header.Get("Authorization"), " ", r.Header.Get("X-Team"))
	})
	store := open(t, httpblob.Config{URL: strings.Replace(address, "//", "//u:p@", 1) + "/in?k=v", Method: "post", Header: http.Header{"x-team": {"data"}}, PublicURL: "https://cdn.test/"})
	require.NoError(t, store.Put(t.Context(), blob.Object{Key: "a+b/c%2F", Body: iotest.OneByteReader(strings.NewReader("abc"))}))
	require.Equal(t, "POST /in/a%2Bb/c%252F?k=v 3 Basic dTpw data", <-requests)
	public, err := store.URL(t.Context(), "a b")
	require.NoError(t, err)
	require.Equal(t, "https://cdn.test/a%20b", public)
}

func TestAnswersThatAreNoSuccess(t *testing.T) {
	early := open(t, httpblob.Config{URL: serve(t, func(http.ResponseWriter, *http.Request) {})})
	testblob.Fails(t, early.Put(t.Context(), blob.Object{Key: "a", Body: bytes.NewReader(make([]byte, 64<<20))}), blob.ReasonConnection, couchflow.ClassTransient)

	redirected := open(t, httpblob.Config{URL: serve(t, http.RedirectHandler("/login", http.StatusFound).ServeHTTP)})
	testblob.Fails(t, redirected.Put(t.Context(), blob.Object{Key: "a"}), blob.ReasonClientError, couchflow.ClassFatal)
	testblob.Fails(t, open(t, httpblob.Config{URL: serve(t, http.NotFound)}).Put(t.Context(), blob.Object{Key: "a"}), blob.ReasonNoBucket, couchflow.ClassFatal)
}

func TestAStoredObjectShowsThatA404IsTheServers(t *testing.T) {
	server := &files{}
	requests := make(chan string, 10)
	store := open(t, httpblob.Config{URL: serve(t, func(w http.ResponseWriter, r *http.Request) {
		requests <- r.Method + " " + r.URL.Path
		if r.Method == http.MethodOptions {
			w.WriteHeader(http.StatusNotFound)
			return
		}
		server.ServeHTTP(w, r)
	})})
	require.NoError(t, store.Put(t.Context(), blob.Object{Key: "stored"}))
	require.NoError(t, store.Delete(t.Context(), "unknown"))
	for _, want := range []string{"PUT /stored", "DELETE /unknown", "OPTIONS /unknown", "HEAD /stored", "DELETE /unknown"} {
		require.Equal(t, want, <-requests)
	}
	require.Empty(t, requests)
}

func TestValidationErrorsAreReportedTogether(t *testing.T) {
	_, err := httpblob.New(httpblob.Config{URL: "ftp://u:hunter2@host/{doc_id}", Method: "GET", Header: http.Header{"a b": nil}})
	for _, want := range []string{"must start with http", "cannot have placeholders", "PUT or POST", "name of a header"} {
		require.ErrorContains(t, err, want)
	}
	require.NotContains(t, err.Error(), "hunter2")
}

type panicking struct{}

func (panicking) RoundTrip(*http.Request) (*http.Response, error) { panic("boom") }

func TestPanicInTheTransportOfAStreamedBodyIsAnError(t *testing.T) {
	store := open(t, httpblob.Config{URL: "http://127.0.0.1:1", Client: &http.Client{Transport: panicking{}}})
	const size = 16 << 20
	err := store.Put(t.Context(), blob.Object{Key: "a", Body: bytes.NewReader(make([]byte, size)), Size: size})
	require.ErrorContains(t, err, "panic: boom")
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
}

func TestTheLocationFollowsBothAddressesButNoLogin(t *testing.T) {
	locationOf := func(url, publicURL string) string {
		store, err := httpblob.New(httpblob.Config{URL: url, PublicURL: publicURL})
		require.NoError(t, err)
		return blobkit.Location(t.Context(), store)
	}
	const url, publicURL = "http://127.0.0.1:1/files", "http://127.0.0.1:2"
	first := locationOf(url, publicURL)
	require.NotEqual(t, first, locationOf("http://127.0.0.1:3/files", publicURL))
	require.NotEqual(t, first, locationOf(url, "http://127.0.0.1:3"))
	require.Equal(t, first, locationOf("http://user:password@127.0.0.1:1/files/?sig=abc", publicURL))
}
