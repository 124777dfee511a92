// Package fakegcs gives tests a stand-in for Google Cloud Storage.
package fakegcs

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/fsouza/fake-gcs-server/fakestorage"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/gcsblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
)

var privateKey = sync.OnceValue(func() []byte {
	key, _ := rsa.GenerateKey(rand.Reader, 2048)
	return pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})
})

// A Server is fake-gcs-server with the bucket "lake", and a service for tokens.
type Server struct {
	*fakestorage.Server
	// Config logs in with a service account.
	Config      gcsblob.Config
	TokenStatus atomic.Int64
	LastUpload  atomic.Pointer[http.Request]
}

// NewServer starts a server behind a gate.
func NewServer(t *testing.T, gate *testblob.Gate) *Server {
	s, front := &Server{}, httptest.NewUnstartedServer(nil)
	address := "http://" + front.Listener.Addr().String()
	var err error
	s.Server, err = fakestorage.NewServerWithOptions(fakestorage.Options{
		NoListener: true, ExternalURL: address, PublicHost: front.Listener.Addr().String(),
	})
	require.NoError(t, err)
	s.CreateBucketWithOpts(fakestorage.CreateBucketOpts{Name: "lake"})
	server := &repeatedChunks{next: s.HTTPHandler()}
	front.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/token" {
			if s.TokenStatus.Load() < 0 {
				panic(http.ErrAbortHandler)
			}
			w.WriteHeader(cmp.Or(int(s.TokenStatus.Load()), http.StatusOK))
			_, _ = io.WriteString(w, `{"access_token": "granted", "token_type": "Bearer", "expires_in": 3600}`)
			return
		}
		if r.URL.Query().Has("uploadType") && !r.URL.Query().Has("upload_id") {
			s.LastUpload.Store(r.Clone(t.Context()))
		}
		gate.Serve(w, r, server)
	})
	front.Start()
	t.Cleanup(front.Close)
	account, _ := json.Marshal(map[string]string{
		"type": "service_account", "client_email": "sync@example.test",
		"private_key": string(privateKey()), "token_uri": address + "/token",
	})
	s.Config = gcsblob.Config{Bucket: "lake", Endpoint: address, CredentialsJSON: account}
	return s
}

// Read returns an object's content, for blobtest.
func (s *Server) Read(_ context.Context, key string) ([]byte, error) {
	o, err := s.GetObject("lake", key)
	if err != nil {
		return nil, blob.ErrNotFound
	}
	return o.Content, nil
}
