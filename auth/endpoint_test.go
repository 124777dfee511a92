package auth_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/testutil/testauth"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func serve(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func replyJSON(w http.ResponseWriter, status int, body string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = io.WriteString(w, body)
}

func grantToken(w http.ResponseWriter, _ *http.Request) {
	replyJSON(w, http.StatusOK, `{"access_token":"granted"}`)
}

// providersAt returns both kinds of provider, with secrets that contain "hunter2".
func providersAt(t *testing.T, address string, trust *tls.Config) map[string]auth.Provider {
	iam, err := auth.CloudantIAM(auth.IAMConfig{APIKey: "hunter2", TokenURL: address, TLS: trust})
	require.NoError(t, err)
	oauth, err := auth.OAuth2ClientCredentials(auth.OAuth2Config{TokenURL: address, ClientID: "id", ClientSecret: "hunter2", TLS: trust})
	require.NoError(t, err)
	return map[string]auth.Provider{"iam": iam, "oauth2": oauth}
}

func requireFailure(t *testing.T, err error, class couchflow.Class, text string) {
	t.Helper()
	require.ErrorContains(t, err, text)
	require.Equal(t, class, couchflow.ClassOf(err), err)
	for ; err != nil; err = errors.Unwrap(err) {
		require.NotContains(t, err.Error(), "hunter2")
	}
}

func TestIAMExchangesTheKeyForAToken(t *testing.T) {
	issuer := testauth.NewIssuer(t, nil)
	root, err := url.Parse(issuer.IAMURL)
	require.NoError(t, err)
	provider, err := auth.CloudantIAM(auth.IAMConfig{APIKey: testauth.APIKey + "\n", TokenURL: "http://" + root.Host})
	require.NoError(t, err)

	credentials, err := provider(t.Context())
	require.NoError(t, err)
	require.Equal(t, "hunter2-token-1", credentials.Token)
	require.WithinDuration(t, time.Now().Add(time.Hour), credentials.Expires, time.Minute)
	require.Equal(t, url.Values{
		"grant_type":    {"urn:ibm:params:oauth:grant-type:apikey"},
		"response_type": {"cloud_iam"},
		"apikey":        {testauth.APIKey},
	}, issuer.LastForm())
}

func TestOAuth2SendsScopesAndParamsAndDoesNotCache(t *testing.T) {
	issuer := testauth.NewIssuer(t, nil)
	provider, err := auth.OAuth2ClientCredentials(auth.OAuth2Config{
		TokenURL: issuer.OAuthURL, ClientID: testauth.ClientID, ClientSecret: testauth.ClientSecret,
		Scopes: []string{"read", "write"}, EndpointParams: url.Values{"audience": {"orders"}},
	})
	require.NoError(t, err)
	for _, want := range []string{"hunter2-token-1", "hunter2-token-2"} {
		credentials, err := provider(t.Context())
		require.NoError(t, err)
		require.Equal(t, want, credentials.Token)
	}
	require.Equal(t, "audience=orders&grant_type=client_credentials&scope=read+write", issuer.LastForm().Encode())
}

func TestOAuth2RemembersThatTheSecretGoesInTheForm(t *testing.T) {
	var requests atomic.Int32
	address := serve(t, func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		if r.PostFormValue("client_secret") == "" {
			replyJSON(w, http.StatusUnauthorized, `{"error":"invalid_client"}`)
			return
		}
		grantToken(w, r)
	})
	provider := providersAt(t, address, nil)["oauth2"]
	for range 2 {
		_, err := provider(t.Context())
		require.NoError(t, err)
	}
	require.EqualValues(t, 3, requests.Load())
}

func TestOAuth2OutageIsNotTakenForARefusal(t *testing.T) {
	address := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.PostFormValue("client_secret") != "" {
			replyJSON(w, http.StatusUnauthorized, `{"error":"invalid_client"}`)
			return
		}
		w.WriteHeader(http.StatusServiceUnavailable)
	})
	_, err := providersAt(t, address, nil)["oauth2"](t.Context())
	requireFailure(t, err, couchflow.ClassTransient, "503")
}

func TestRefusalsNameTheFieldToChange(t *testing.T) {
	issuer := testauth.NewIssuer(t, nil)
	_, err := providersAt(t, issuer.IAMURL, nil)["iam"](t.Context())
	requireFailure(t, err, couchflow.ClassFatal, "400 Bad Request (BXNIM0415E); set APIKey")

	_, err = providersAt(t, issuer.OAuthURL, nil)["oauth2"](t.Context())
	requireFailure(t, err, couchflow.ClassFatal, "401 Unauthorized (invalid_client); set ClientID")

	address := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		replyJSON(w, http.StatusBadRequest, `{"error":"invalid_scope"}`)
	})
	_, err = providersAt(t, address, nil)["oauth2"](t.Context())
	requireFailure(t, err, couchflow.ClassFatal, "(invalid_scope); set Scopes")
}

func TestRepliesAreClassifiedAndNeverQuoted(t *testing.T) {
	const jsonType, htmlType = "application/json", "text/html"
	elsewhere := serve(t, func(http.ResponseWriter, *http.Request) { t.Error("a redirect was followed") })
	for _, tt := range []struct {
		name              string
		status            int
		contentType, body string
		class             couchflow.Class
		text              string
	}{
		{"a server error passes", 500, jsonType, `{"error":"hunter2"}`, couchflow.ClassTransient, "500"},
		{"a rate limit passes", 429, jsonType, `{}`, couchflow.ClassTransient, "429"},
		{"a stated outage passes", 400, jsonType, `{"error":"temporarily_unavailable"}`, couchflow.ClassTransient, "temporarily_unavailable"},
		{"a proxy's 403 passes", 403, htmlType, "<p>hunter2", couchflow.ClassTransient, "not JSON"},
		{"a proxy's 404 passes", 404, "text/plain", "no backend for hunter2", couchflow.ClassTransient, "not JSON"},
		{"a proxy's 200 passes", 200, htmlType, "<p>hunter2", couchflow.ClassTransient, "no access token"},
		{"an unknown code is not shown", 400, jsonType, `{"error":"hunter2","errorCode":"hunter2"}`, couchflow.ClassFatal, "refused"},
		{"a 401 without a body is a refusal", 401, "", "", couchflow.ClassFatal, "refused"},
		{"an error in a 200 is a refusal", 200, jsonType, `{"error":"invalid_client"}`, couchflow.ClassFatal, "invalid_client"},
		{"the server's own 404 is fatal", 404, jsonType, `{"error":"no such realm"}`, couchflow.ClassFatal, "set TokenURL"},
		{"a redirect is fatal", 307, "", "", couchflow.ClassFatal, "redirects are not followed"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			address := serve(t, func(w http.ResponseWriter, r *http.Request) {
				assert.Equal(t, jsonType, r.Header.Get("Accept"))
				w.Header().Set("Content-Type", tt.contentType)
				w.Header().Set("Location", elsewhere)
				w.WriteHeader(tt.status)
				_, _ = io.WriteString(w, tt.body)
			})
			for _, provider := range providersAt(t, address+"/hunter2?key=hunter2", nil) {
				_, err := provider(t.Context())
				requireFailure(t, err, tt.class, tt.text)
			}
		})
	}
}

func TestRedirectIsAnOutageOnceTheEndpointHasWorked(t *testing.T) {
	var isDown atomic.Bool
	address := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if isDown.Load() {
			http.Redirect(w, r, "/maintenance.html", http.StatusFound)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, `{"access_token":"token"}`)
	})
	for _, provider := range providersAt(t, address, nil) {
		isDown.Store(false)
		_, err := provider(t.Context())
		require.NoError(t, err)
		isDown.Store(true)
		_, err = provider(t.Context())
		requireFailure(t, err, couchflow.ClassTransient, "302 Found")
	}
}

func TestCutConnectionIsTransient(t *testing.T) {
	address := serve(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	for _, provider := range providersAt(t, address+"/token?key=hunter2", nil) {
		_, err := provider(t.Context())
		requireFailure(t, err, couchflow.ClassTransient, "token endpoint 127.0.0.1")
	}
}

func TestTokenRequestEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	address := serve(t, func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		cancel()
		<-r.Context().Done()
	})
	_, err := providersAt(t, address, nil)["iam"](ctx)
	require.ErrorIs(t, err, context.Canceled)
}

func TestPrivateCAIsTrustedOnlyIfGivenAndNoConnectionStays(t *testing.T) {
	var open atomic.Int32
	server := httptest.NewUnstartedServer(http.HandlerFunc(grantToken))
	server.EnableHTTP2 = true
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			open.Add(1)
		}
		if state == http.StateClosed {
			open.Add(-1)
		}
	}
	server.StartTLS()
	defer server.Close()

	for _, provider := range providersAt(t, server.URL, nil) {
		_, err := provider(t.Context())
		requireFailure(t, err, couchflow.ClassFatal, "certificate")
	}
	roots := x509.NewCertPool()
	roots.AddCert(server.Certificate())
	for _, provider := range providersAt(t, server.URL, &tls.Config{RootCAs: roots}) {
		credentials, err := provider(t.Context())
		require.NoError(t, err)
		require.Equal(t, auth.Credentials{Token: "granted"}, credentials)
	}
	testenv.Eventually(t, "every connection is closed", func() bool { return open.Load() == 0 })
}

func TestValidationErrorsNameTheirFields(t *testing.T) {
	_, err := auth.OAuth2ClientCredentials(auth.OAuth2Config{EndpointParams: url.Values{"scope": {"a"}}})
	require.EqualError(t, err, "auth: TokenURL: is required\nClientID: is required\nClientSecret: is required\n"+
		`EndpointParams: cannot have "scope"; use Scopes`)

	_, err = auth.CloudantIAM(auth.IAMConfig{TokenURL: "user:hunter2@iam.test"})
	require.ErrorContains(t, err, "TokenURL: must be")
	require.ErrorContains(t, err, "APIKey: is required")
	require.NotContains(t, err.Error(), "hunter2")
}
