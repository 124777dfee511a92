// Package testauth has a stand-in for IBM Cloud IAM and for an OAuth 2 server.
package testauth

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/auth"
)

// The credentials that an Issuer accepts. The secrets have characters that need escaping.
const (
	APIKey       = "hunter2+api/key"
	ClientID     = "couchflow"
	ClientSecret = "hunter2+client:secret"
)

// An Issuer hands out tokens on loopback, and says which of them are valid. Its
// refusals echo the secret that was sent, as a careless server's might.
type Issuer struct {
	// IAMURL and OAuthURL are its token endpoints.
	IAMURL, OAuthURL string

	mint   func() string
	mu     sync.Mutex
	issued int
	valid  map[string]bool
	form   url.Values
}

// NewIssuer starts an issuer whose tokens come from mint, or are opaque if mint is
// nil. It says that each token lasts for an hour.
func NewIssuer(t testing.TB, mint func() string) *Issuer {
	issuer := &Issuer{mint: mint, valid: map[string]bool{}}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /identity/token", issuer.serveIAM)
	mux.HandleFunc("POST /oauth/token", issuer.serveOAuth)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	issuer.IAMURL = server.URL + "/identity/token"
	issuer.OAuthURL = server.URL + "/oauth/token"
	return issuer
}

// IAM returns a provider that logs in with the API key.
func (i *Issuer) IAM(t testing.TB) auth.Provider {
	provider, err := auth.CloudantIAM(auth.IAMConfig{APIKey: APIKey, TokenURL: i.IAMURL})
	require.NoError(t, err)
	return provider
}

// OAuth returns a provider that logs in as the client.
func (i *Issuer) OAuth(t testing.TB) auth.Provider {
	provider, err := auth.OAuth2ClientCredentials(auth.OAuth2Config{TokenURL: i.OAuthURL, ClientID: ClientID, ClientSecret: ClientSecret})
	require.NoError(t, err)
	return provider
}

// Issued returns the number of tokens that were handed out.
func (i *Issuer) Issued() int {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.issued
}

// LastForm returns the form of the last request that got a token.
func (i *Issuer) LastForm() url.Values {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.form
}

// RevokeAll ends the tokens that were handed out so far.
func (i *Issuer) RevokeAll() {
	i.mu.Lock()
	defer i.mu.Unlock()
	clear(i.valid)
}

// Accepts reports whether a request has a valid bearer token.
func (i *Issuer) Accepts(r *http.Request) bool {
	token, isBearer := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	i.mu.Lock()
	defer i.mu.Unlock()
	return isBearer && i.valid[token]
}

func (i *Issuer) serveIAM(w http.ResponseWriter, r *http.Request) {
	key := r.PostFormValue("apikey")
	if r.PostFormValue("grant_type") != "urn:ibm:params:oauth:grant-type:apikey" || key != APIKey {
		reply(w, http.StatusBadRequest, map[string]any{"errorCode": "BXNIM0415E", "errorMessage": "no such key: " + key})
		return
	}
	reply(w, http.StatusOK, map[string]any{
		"access_token":  i.issue(r),
		"refresh_token": "not_supported",
		"token_type":    "Bearer",
		"expires_in":    3600,
		"expiration":    time.Now().Add(time.Hour).Unix(),
	})
}

func (i *Issuer) serveOAuth(w http.ResponseWriter, r *http.Request) {
	id, secret, _ := r.BasicAuth()
	if r.PostFormValue("grant_type") != "client_credentials" || id != ClientID || secret != url.QueryEscape(ClientSecret) {
		echo := "wrong secret: " + secret + r.PostFormValue("client_secret")
		reply(w, http.StatusUnauthorized, map[string]any{"error": "invalid_client", "error_description": echo})
		return
	}
	reply(w, http.StatusOK, map[string]any{"access_token": i.issue(r), "token_type": "Bearer", "expires_in": 3600})
}

func (i *Issuer) issue(r *http.Request) string {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.issued++
	token := fmt.Sprint("hunter2-token-", i.issued)
	if i.mint != nil {
		token = i.mint()
	}
	i.valid[token] = true
	i.form = r.PostForm
	return token
}

func reply(w http.ResponseWriter, status int, body map[string]any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // The client may have gone.
}
