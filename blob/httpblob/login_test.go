package httpblob_test

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/httpblob"
	"github.com/couchflow/couchflow/internal/testutil/testauth"
)

// streamedSize is more than the store keeps in memory.
const streamedSize = 3 << 20

// serveBehindLogin starts a file server that refuses the requests that accepts does not.
func serveBehindLogin(t *testing.T, accepts func(*http.Request) bool) string {
	server := &files{}
	return serve(t, func(w http.ResponseWriter, r *http.Request) {
		if accepts(r) {
			server.ServeHTTP(w, r)
			return
		}
		_, _ = io.Copy(io.Discard, r.Body) // Otherwise the client may see a cut connection first.
		w.WriteHeader(http.StatusUnauthorized)
	})
}

func putBytes(t *testing.T, store blob.Store, size int) error {
	return store.Put(t.Context(), blob.Object{Key: "file", Body: strings.NewReader(strings.Repeat("x", size))})
}

func requireLoginFailure(t *testing.T, err error) {
	t.Helper()
	var failure *blob.Error
	require.ErrorAs(t, err, &failure)
	require.Equal(t, blob.ReasonAuth, failure.Reason)
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	require.NotContains(t, err.Error(), "hunter2")
}

func TestRevokedTokenIsRenewedForSmallAndStreamedBodies(t *testing.T) {
	issuer := testauth.NewIssuer(t, nil)
	store := open(t, httpblob.Config{URL: serveBehindLogin(t, issuer.Accepts), Credentials: issuer.OAuth(t)})
	require.NoError(t, store.Check(t.Context()))

	issuer.RevokeAll()
	require.NoError(t, putBytes(t, store, 10))

	issuer.RevokeAll()
	err := putBytes(t, store, streamedSize)
	require.ErrorContains(t, err, "the credentials were renewed")
	require.Equal(t, couchflow.ClassTransient, couchflow.ClassOf(err))
	require.NoError(t, putBytes(t, store, streamedSize))

	info, err := store.Stat(t.Context(), "file")
	require.NoError(t, err)
	require.EqualValues(t, streamedSize, info.Size)
	require.Equal(t, 3, issuer.Issued())
}

func TestStreamRefusedWithAFreshTokenIsFatal(t *testing.T) {
	address := serveBehindLogin(t, func(*http.Request) bool { return false })
	store := open(t, httpblob.Config{URL: address, Credentials: testauth.NewIssuer(t, nil).OAuth(t)})
	require.ErrorContains(t, putBytes(t, store, streamedSize), "the credentials were renewed")
	requireLoginFailure(t, putBytes(t, store, streamedSize))
}

func TestRefusedKeyFailsChecksAndUploads(t *testing.T) {
	issuer := testauth.NewIssuer(t, nil)
	provider, err := auth.CloudantIAM(auth.IAMConfig{APIKey: "hunter2", TokenURL: issuer.IAMURL})
	require.NoError(t, err)
	store := open(t, httpblob.Config{URL: serveBehindLogin(t, issuer.Accepts), Credentials: provider})
	requireLoginFailure(t, store.Check(t.Context()))
	requireLoginFailure(t, putBytes(t, store, streamedSize))
}
