package couch_test

import (
	"cmp"
	"context"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/testutil/testauth"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/internal/testutil/testserver"
	"github.com/couchflow/couchflow/source/couch"
)

// accountOf returns the username and password in a test database's URL.
func accountOf(t *testing.T, db *testenv.Couch) auth.Credentials {
	address, err := url.Parse(db.URL)
	require.NoError(t, err)
	password, _ := address.User.Password()
	return auth.Credentials{Username: address.User.Username(), Password: password}
}

func TestIAMTokenIsRenewedInEachFeedMode(t *testing.T) {
	parallelUnlessRealGateway(t)
	eachServerWithSessions(t, func(t *testing.T, db *testenv.Couch) {
		account := accountOf(t, db)
		for _, mode := range modesOf(db) {
			issuer := testauth.NewIssuer(t, nil)
			var hasRevoked atomic.Bool
			address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				isFeed := strings.HasSuffix(r.URL.Path, "/_changes") && cmp.Or(r.URL.Query().Get("feed"), "normal") == string(mode)
				if isFeed && !hasRevoked.Swap(true) {
					issuer.RevokeAll()
				}
				if !issuer.Accepts(r) {
					w.WriteHeader(http.StatusUnauthorized)
					return
				}
				r.SetBasicAuth(account.Username, account.Password)
				server.ServeHTTP(w, r)
			})
			f := follow(t, couch.Config{URL: withoutLogin(address), Credentials: issuer.IAM(t), Feed: mode, PollInterval: 20 * time.Millisecond})
			p, running := f.live()
			testenv.Eventually(t, "the token is renewed", func() bool { return issuer.Issued() > 1 })
			f.await("a", db.Put("a", `"n":1`))
			require.NoError(t, running.Stop())
			require.NoError(t, p.Status().LastError, mode)
			require.Equal(t, 2, issuer.Issued(), mode)
		}
	})
}

func TestRotatedPasswordIsFetchedAfterARefusal(t *testing.T) {
	parallelUnlessRealGateway(t)
	eachServerWithSessions(t, func(t *testing.T, db *testenv.Couch) {
		account := accountOf(t, db)
		calls := 0
		source := newSource(t, couch.Config{URL: withoutLogin(db.URL), Credentials: func(context.Context) (auth.Credentials, error) {
			calls++
			if calls == 1 {
				return auth.Credentials{Username: account.Username, Password: "outdated"}, nil
			}
			return account, nil
		}})
		require.NoError(t, source.Check(t.Context()))
		require.Equal(t, 2, calls)
	})
}

func TestSessionAsksTheProviderForEachLogin(t *testing.T) {
	parallelUnlessRealGateway(t)
	eachServerWithSessions(t, func(t *testing.T, db *testenv.Couch) {
		proxy := newExpiring(t, db)
		calls := 0
		source := newSource(t, couch.Config{URL: withoutLogin(proxy.address), Session: true, Credentials: func(context.Context) (auth.Credentials, error) {
			calls++
			return accountOf(t, db), nil
		}})
		require.NoError(t, source.Check(t.Context()))
		proxy.expired.Store(true)
		require.NoError(t, source.Check(t.Context()))
		require.Equal(t, 2, calls)
		require.EqualValues(t, 2, proxy.logins.Load())
	})
}

func TestCredentialsThatCannotWorkAreRefused(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	provider := testauth.NewIssuer(t, nil).IAM(t)
	_, err := couch.New(couch.Config{URL: db.URL, Credentials: provider})
	require.ErrorContains(t, err, "Credentials: cannot be combined with a username")
	_, err = couch.New(couch.Config{URL: withoutLogin(db.URL), Credentials: provider, SessionCookie: "c"})
	require.ErrorContains(t, err, "SessionCookie: with Credentials it needs Session")

	err = newSource(t, couch.Config{URL: withoutLogin(db.URL), Credentials: provider, Session: true}).Check(t.Context())
	require.ErrorContains(t, err, "Session needs a username and password, but Credentials returned a Token")
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
}

// signJWT returns a token for the user alice.
func signJWT(t *testing.T, key *rsa.PrivateKey, expires time.Time) string {
	encode := base64.RawURLEncoding.EncodeToString
	claims := fmt.Appendf(nil, `{"iss":"test","aud":"couchflow","sub":"alice","exp":%d}`, expires.Unix())
	signed := encode([]byte(`{"alg":"RS256"}`)) + "." + encode(claims)
	sum := sha256.Sum256([]byte(signed))
	signature, err := rsa.SignPKCS1v15(nil, key, crypto.SHA256, sum[:])
	assert.NoError(t, err)
	return signed + "." + encode(signature)
}

// couchWithJWT returns a database for alice, on a CouchDB that trusts tokens signed with key.
func couchWithJWT(t *testing.T, key *rsa.PrivateKey) *testenv.Couch {
	public, err := x509.MarshalPKIXPublicKey(&key.PublicKey)
	require.NoError(t, err)
	oneLineKey := strings.ReplaceAll(string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: public})), "\n", `\n`)
	const handlers = "{chttpd_auth, jwt_authentication_handler}, {chttpd_auth, default_authentication_handler}"

	server := testenv.Private(t, testserver.CouchDB)
	db := testenv.NewCouch(t, server.URL)
	db.Must(http.MethodPut, "/_security", `{"members":{"names":["alice"]}}`)
	settings := *db
	settings.AdminURL = server.URL + "/_node/_local/_config"
	settings.Must(http.MethodPut, "/jwt_keys/rsa:_default", strconv.Quote(oneLineKey))
	settings.Must(http.MethodPut, "/chttpd/authentication_handlers", strconv.Quote(handlers))
	settings.Must(http.MethodPut, "/jwt_auth/required_claims", `"exp"`) // Otherwise CouchDB accepts an expired token.
	server.Stop()                                                       // CouchDB reads its handlers only when it starts.
	require.NoError(t, server.Resume(t.Context()))

	// For a moment after it starts, CouchDB answers a token with a 500.
	token := func(context.Context) (string, error) { return signJWT(t, key, time.Now().Add(time.Hour)), nil }
	source := newSource(t, couch.Config{URL: withoutLogin(db.URL), Token: token})
	testenv.Eventually(t, "CouchDB accepts a token", func() bool { return source.Check(t.Context()) == nil })
	return db
}

// gatewayWithJWT returns a database for alice, on a Sync Gateway that trusts tokens signed with key.
func gatewayWithJWT(t *testing.T, key *rsa.PrivateKey) *testenv.Couch {
	const config = `,"local_jwt":{"test":{"issuer":"test","client_id":"couchflow","username_claim":"sub",` +
		`"algorithms":["RS256"],"keys":[{"kty":"RSA","use":"sig","alg":"RS256","e":"AQAB","n":%q}]}}`
	return testenv.RealGateway(t).NewDatabase(t, fmt.Sprintf(config, base64.RawURLEncoding.EncodeToString(key.N.Bytes())))
}

func TestRealServersRefuseAnExpiredJWTAndAcceptItsRenewal(t *testing.T) {
	testenv.FullOnly(t)
	parallelUnlessRealGateway(t)
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	for name, start := range map[string]func(*testing.T, *rsa.PrivateKey) *testenv.Couch{"CouchDB": couchWithJWT, "Sync Gateway": gatewayWithJWT} {
		t.Run(name, func(t *testing.T) {
			db := start(t, key)
			address := withoutLogin(db.URL)

			t.Run("OAuth 2 tokens that expire while the feed is followed", func(t *testing.T) {
				// The issuer says that they last for an hour, so only a 401 leads to a new one.
				issuer := testauth.NewIssuer(t, func() string { return signJWT(t, key, time.Now().Add(3*time.Second)) })
				f := follow(t, couch.Config{URL: address, Credentials: issuer.OAuth(t), Heartbeat: time.Second})
				p, running := f.live()
				before := issuer.Issued()
				testenv.Eventually(t, "the token is renewed", func() bool { return issuer.Issued() > before })
				f.await("a", db.Put("a", `"n":1`))
				require.NoError(t, running.Stop())
				require.NoError(t, p.Status().LastError)
			})

			t.Run("a token file is fatal until it is replaced", func(t *testing.T) {
				path := filepath.Join(t.TempDir(), "token")
				source := newSource(t, couch.Config{URL: address, Credentials: auth.TokenFile(path)})
				require.NoError(t, os.WriteFile(path, []byte(signJWT(t, key, time.Now().Add(-time.Hour))+"\n"), 0o600))
				err := source.Check(t.Context())
				require.ErrorContains(t, err, "401")
				require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))

				require.NoError(t, os.WriteFile(path, []byte(signJWT(t, key, time.Now().Add(time.Hour))+"\n"), 0o600))
				require.NoError(t, source.Check(t.Context()))
			})
		})
	}
}
