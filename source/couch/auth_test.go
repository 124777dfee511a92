package couch_test

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
	"github.com/couchflow/couchflow/source/couch"
)

func withoutLogin(address string) string {
	return regexp.MustCompile(`//[^/]*@`).ReplaceAllString(address, "//")
}

// expiring is a proxy at which cookies expire on demand.
type expiring struct {
	address string
	logins  atomic.Int32
	expired atomic.Bool // until the next login
	cookie  atomic.Value
}

func newExpiring(t *testing.T, db *testenv.Couch) *expiring {
	e := &expiring{}
	e.address = testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.Header.Get("Authorization") != "" {
			t.Error("the password was sent beside the cookie")
		}
		if cookies := r.Cookies(); len(cookies) > 0 {
			e.cookie.Store(cookies[0].Value)
		}
		if strings.HasSuffix(r.URL.Path, "/_session") {
			e.logins.Add(1)
			e.expired.Store(false)
		} else if e.expired.Load() {
			r.Header.Del("Cookie")
		}
		server.ServeHTTP(w, r)
	})
	return e
}

func eachServerWithSessions(t *testing.T, test func(*testing.T, *testenv.Couch)) {
	testenv.EachCouch(t, test)
	testenv.EachGateway(t, test)
}

func TestCookieThatExpiresCostsOneLogin(t *testing.T) {
	parallelUnlessRealGateway(t)
	eachServerWithSessions(t, func(t *testing.T, db *testenv.Couch) {
		for _, mode := range modesOf(db) {
			proxy := newExpiring(t, db)
			f := follow(t, couch.Config{URL: proxy.address, Session: true, Feed: mode, Heartbeat: time.Second, PollInterval: 20 * time.Millisecond})
			p, running := f.live()
			require.EqualValues(t, 1, proxy.logins.Load())
			proxy.expired.Store(true)
			testenv.Eventually(t, "it logs in again", func() bool { return !proxy.expired.Load() })
			f.await("a", db.Put("a", `"n":1`))
			require.NoError(t, running.Stop())
			require.EqualValues(t, 2, proxy.logins.Load())
			require.NoError(t, p.Status().LastError)
		}
	})
}

func TestManyRefusalsAtOnceShareALogin(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	proxy := newExpiring(t, db)
	source := newSource(t, couch.Config{URL: proxy.address, Session: true})
	require.NoError(t, source.Check(t.Context()))
	proxy.expired.Store(true)
	var readers sync.WaitGroup
	for range 10 {
		readers.Go(func() {
			if _, err := source.Reread(t.Context(), couchflow.Change{ID: "a", Origin: db.Name}); err != nil {
				t.Error(err)
			}
		})
	}
	readers.Wait()
	require.EqualValues(t, 2, proxy.logins.Load())
}

func TestCookieFromElsewhereWorksUntilItExpires(t *testing.T) {
	parallelUnlessRealGateway(t)
	eachServerWithSessions(t, func(t *testing.T, db *testenv.Couch) {
		proxy := newExpiring(t, db)
		require.NoError(t, newSource(t, couch.Config{URL: proxy.address, Session: true}).Check(t.Context()))
		cookie := proxy.cookie.Load().(string)
		source := newSource(t, couch.Config{URL: withoutLogin(proxy.address), SessionCookie: cookie})
		require.NoError(t, source.Check(t.Context()))

		proxy.expired.Store(true)
		err := source.Check(t.Context())
		require.ErrorContains(t, err, "401")
		require.NotContains(t, err.Error(), cookie)
		require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	})
}

func TestCookieIsRenewedFromReplies(t *testing.T) {
	t.Parallel()
	var issued atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if want := fmt.Sprint("AuthSession=v", issued.Load()); r.Header.Get("Cookie") != want {
			t.Errorf("the cookie is %q, not %q", r.Header.Get("Cookie"), want)
		}
		http.SetCookie(w, &http.Cookie{Name: "AuthSession", Value: fmt.Sprint("v", issued.Add(1))})
		_, _ = io.WriteString(w, `{"results":[],"last_seq":"1-x","update_seq":"1-x"}`)
	}))
	defer server.Close()
	follow(t, couch.Config{URL: server.URL + "/db", Server: couch.CouchDB, SessionCookie: "v0"}).catchUp()
	require.Greater(t, issued.Load(), int32(2))
}

func TestWrongPasswordIsTriedOnce(t *testing.T) {
	parallelUnlessRealGateway(t)
	eachServerWithSessions(t, func(t *testing.T, db *testenv.Couch) {
		for _, session := range []bool{false, true} {
			var tries atomic.Int32
			address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				if r.URL.Path != "/" {
					tries.Add(1)
				}
				server.ServeHTTP(w, r)
			})
			err := follow(t, couch.Config{URL: address, Username: "mallory", Password: "hunter2", Session: session}).pipeline().Run(t.Context())
			require.ErrorContains(t, err, "401")
			require.NotContains(t, err.Error(), "hunter2")
			require.LessOrEqual(t, tries.Load(), int32(1))
		}
	})
}

func TestTokenIsAskedForAgainAfterARefusal(t *testing.T) {
	t.Parallel()
	db := testenv.FakeCouch(t)
	rev := db.Put("a", `"n":1`)
	address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.Header.Get("Authorization") == "Bearer fresh" {
			r.SetBasicAuth("admin", "secret")
		}
		server.ServeHTTP(w, r)
	})
	var calls atomic.Int32
	f := follow(t, couch.Config{URL: withoutLogin(address), Server: couch.CouchDB, Token: func(context.Context) (string, error) {
		switch calls.Add(1) {
		case 1:
			return "", io.ErrUnexpectedEOF
		case 2:
			return "expired", nil
		}
		return "fresh\n", nil
	}})
	f.catchUp()
	require.Equal(t, rev, f.Last("a").Rev)

	f.cfg.Token = func(context.Context) (string, error) { return "hunter2", nil }
	err := f.pipeline().Run(t.Context())
	require.ErrorContains(t, err, "401")
	require.NotContains(t, err.Error(), "hunter2")
}

func TestJWTOnSyncGateway(t *testing.T) {
	parallelUnlessRealGateway(t)
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	encode := base64.RawURLEncoding.EncodeToString
	db := testenv.RealGateway(t).NewDatabase(t, fmt.Sprintf(`,"local_jwt":{"test":{"issuer":"test","client_id":"couchflow","username_claim":"sub",`+
		`"algorithms":["RS256"],"keys":[{"kty":"RSA","use":"sig","alg":"RS256","e":"AQAB","n":%q}]}}`, encode(key.N.Bytes())))
	token := func(context.Context) (string, error) {
		claims := fmt.Appendf(nil, `{"iss":"test","aud":"couchflow","sub":"alice","exp":%d}`, time.Now().Add(time.Hour).Unix())
		signed := encode([]byte(`{"alg":"RS256"}`)) + "." + encode(claims)
		sum := sha256.Sum256([]byte(signed))
		signature, err := rsa.SignPKCS1v15(nil, key, crypto.SHA256, sum[:])
		return signed + "." + encode(signature), err
	}
	pipelines := liveInEachMode(t, db, couch.Config{URL: withoutLogin(db.URL), Token: token})
	rev := db.Put("a", `"n":1`)
	for f := range pipelines {
		f.await("a", rev)
	}
}

func TestPrivateCAAndClientCertificate(t *testing.T) {
	t.Parallel()
	db := testenv.FakeGateway(t).NewDatabase(t, "")
	address, err := url.Parse(db.URL)
	require.NoError(t, err)
	quiet, transport := log.New(io.Discard, "", 0), &http.Transport{}
	defer transport.CloseIdleConnections()
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address.Host})
	proxy.Transport, proxy.ErrorLog = transport, quiet
	front := httptest.NewUnstartedServer(proxy)
	front.TLS, front.EnableHTTP2, front.Config.ErrorLog = &tls.Config{ClientAuth: tls.RequireAnyClientCert, NextProtos: []string{"h2", "http/1.1"}}, true, quiet
	front.StartTLS()
	defer front.Close()
	address.Scheme, address.Host = "https", front.Listener.Addr().String()
	roots := x509.NewCertPool()
	roots.AddCert(front.Certificate())

	err = newSource(t, couch.Config{URL: address.String()}).Check(t.Context())
	require.ErrorContains(t, err, "certificate")
	require.Equal(t, couchflow.ClassFatal, couchflow.ClassOf(err))
	require.Error(t, newSource(t, couch.Config{URL: address.String(), TLS: &tls.Config{RootCAs: roots}}).Check(t.Context()))

	for _, mode := range []couch.FeedMode{couch.FeedContinuous, couch.FeedWebSocket} {
		f := follow(t, couch.Config{URL: address.String(), Feed: mode, TLS: &tls.Config{RootCAs: roots, Certificates: front.TLS.Certificates}})
		p, running := f.live()
		for range 3 {
			f.await("a", db.Put("a", `"n":1`))
		}
		require.NoError(t, running.Stop())
		require.NoError(t, p.Status().LastError)
	}
}

func TestNoCredentialFollowsARedirect(t *testing.T) {
	t.Parallel()
	elsewhere := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { t.Errorf("%s was followed", r.URL) }))
	defer elsewhere.Close()
	db := testenv.FakeGateway(t).NewDatabase(t, "")
	for _, redirected := range []string{"/_session", "feed=websocket", "feed=longpoll"} {
		address := testenv.Proxy(t, db.URL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if strings.Contains(r.URL.String(), redirected) {
				server = http.RedirectHandler(elsewhere.URL+r.URL.Path, http.StatusTemporaryRedirect)
			}
			server.ServeHTTP(w, r)
		})
		transport := &http.Transport{DisableKeepAlives: true}
		cfg := couch.Config{URL: address, Session: true, Client: &http.Client{Transport: transport}}
		if mode, isFeed := strings.CutPrefix(redirected, "feed="); isFeed {
			cfg.Feed = couch.FeedMode(mode)
		}
		p := follow(t, cfg).pipeline()
		running := testenv.Run(t, p)
		testenv.Eventually(t, "the redirect is reported", func() bool { return p.Status().LastError != nil })
		require.ErrorContains(t, p.Status().LastError, "redirects are not followed")
		_ = running.Stop() // It has halted if the redirect came before its first page.
	}
}
