package attach_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/attach"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/azureblob"
	"github.com/couchflow/couchflow/blob/fileblob"
	"github.com/couchflow/couchflow/blob/httpblob"
	"github.com/couchflow/couchflow/blob/s3blob"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob/azurite"
	"github.com/couchflow/couchflow/internal/testutil/testblob/minio"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// A plainServer is a web server that keeps no metadata, wants to know each length,
// and keeps even a body that is cut short.
type plainServer struct {
	bodies sync.Map
	// uploadOnly makes it deny having anything.
	uploadOnly    bool
	puts, deletes atomic.Int64
}

func (s *plainServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, exists := s.bodies.Load(r.URL.Path)
	switch {
	case r.Method == http.MethodDelete:
		s.deletes.Add(1)
	case r.Method == http.MethodPut && r.ContentLength < 0:
		w.WriteHeader(http.StatusLengthRequired)
	case r.Method == http.MethodPut:
		content, _ := io.ReadAll(r.Body)
		s.bodies.Store(r.URL.Path, content)
		s.puts.Add(1)
	case !exists || s.uploadOnly:
		w.WriteHeader(http.StatusNotFound)
	default:
		w.Header().Set("Content-Length", strconv.Itoa(len(body.([]byte))))
		_, _ = w.Write(body.([]byte))
	}
}

func (s *plainServer) open(t *testing.T) (blob.Store, testblob.ReadFunc) {
	server := httptest.NewServer(s)
	t.Cleanup(server.Close)
	return testblob.Closing[*httpblob.Store](t)(httpblob.New(httpblob.Config{URL: server.URL})), func(_ context.Context, key string) ([]byte, error) {
		if body, ok := s.bodies.Load("/" + key); ok {
			return body.([]byte), nil
		}
		return nil, blob.ErrNotFound
	}
}

var stores = map[string]func(*testing.T) (blob.Store, testblob.ReadFunc){
	"S3": func(t *testing.T) (blob.Store, testblob.ReadFunc) {
		b := minio.NewBucket(t)
		return testblob.Closing[*s3blob.Store](t)(s3blob.New(b.Config)), b.Read
	},
	"Azure": func(t *testing.T) (blob.Store, testblob.ReadFunc) {
		testenv.FullOnly(t)
		c := azurite.NewContainer(t)
		return testblob.Closing[*azureblob.Store](t)(azureblob.New(c.Config)), c.Read
	},
	"HTTP": func(t *testing.T) (blob.Store, testblob.ReadFunc) { return new(plainServer).open(t) },
	"directory": func(t *testing.T) (blob.Store, testblob.ReadFunc) {
		root := t.TempDir()
		store, err := fileblob.New(fileblob.Config{Root: root})
		require.NoError(t, err)
		return store, func(_ context.Context, key string) ([]byte, error) { return os.ReadFile(filepath.Join(root, key)) }
	},
}

func TestEachStore(t *testing.T) {
	t.Parallel()
	for name, open := range stores {
		t.Run(name, func(t *testing.T) { testblob.Attachments(t, open) })
	}
}

func TestVerificationOnEachStoreThatLists(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"S3", "Azure", "directory"} {
		t.Run(name, func(t *testing.T) { testblob.Verification(t, stores[name]) })
	}
}

func TestHTTPServerNeverSeesUnverifiedBytes(t *testing.T) {
	t.Parallel()
	r, server := onFake(t), &plainServer{}
	r.cfg.Store, _ = server.open(t)
	r.db.Put("doc", with(files{"a": noise(3 << 20)}))
	r.intercept(`/doc/a`, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { _, _ = w.Write(make([]byte, 3<<20)) })
	r.denyBulkReads()
	require.NoError(t, r.run())
	require.Len(t, r.deadLetterCauses(), 1)
	require.Zero(t, server.puts.Load())
}

func TestEndpointThatDeniesItsUploadsIsNotBelieved(t *testing.T) {
	t.Parallel()
	r, server := onFake(t), &plainServer{uploadOnly: true}
	r.cfg.Store, _ = server.open(t)
	r.cfg.OnPartial = attach.RequireAll
	r.setActions(attach.UpdateDoc)
	r.lose()
	r.db.Put("doc", with(files{"a": "1"}))
	r.db.Put("partial", with(files{"a": "1", "lost": "2"}))
	p := r.pipeline()
	testenv.Run(t, p)
	testenv.Eventually(t, "our write has come back", func() bool { return p.Status().Counts.Written == 2 && len(r.deadLetterCauses()) == 1 })
	require.Equal(t, []int64{2, 0}, []int64{server.puts.Load(), server.deletes.Load()})
}

// Users' documents and buckets hold these for good.
func TestStoredFormats(t *testing.T) {
	t.Parallel()
	r := onFake(t)
	r.origin = "shop"
	r.setActions(attach.DeleteAttachments)
	r.db.Put("p:1", with(files{"a.png": "hello"}))
	r.runUntilIdle()
	const key = "attachments/p:1/5d41402abc4b2a76b9719d911017c592/a.png"
	info, err := r.store.Stat(t.Context(), key)
	require.NoError(t, err)
	at := info.Metadata["couchflowuploadedat"]
	require.Regexp(t, `^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$`, at)
	require.Equal(t, blob.Info{Size: 5, ContentType: "image/png", Metadata: map[string]string{
		"couchflowdigest": "md5-XUFAKrxLKna5cZ2REBfFkg==", "couchflowsize": "5", "couchflowowner": "eb0b4ebad54541e59002f7f6d0164c7e2dc61fc3", "couchflowuploadedat": at,
	}}, info)
	require.JSONEq(t, `{"a.png":{"url":"file://`+r.root+`/`+key+`","key":"`+key+`","content_type":"image/png","length":5,
		"digest":"md5-XUFAKrxLKna5cZ2REBfFkg==","uploaded_at":"`+at+`","generation":2}}`, r.doc("p:1").Get("attachments_external").Raw)
}
