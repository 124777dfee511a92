package jobs_test

import (
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testauth"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// behindIssuer returns an address for the rig's database that takes only the issuer's tokens.
func behindIssuer(t *testing.T, r *rig, issuer *testauth.Issuer) string {
	address := testenv.Proxy(t, r.db.URL, func(w http.ResponseWriter, req *http.Request, server http.Handler) {
		if issuer.Accepts(req) {
			req.SetBasicAuth("admin", "secret")
		}
		server.ServeHTTP(w, req)
	})
	return strings.Replace(address, "admin:secret@", "", 1)
}

func statusIf(isAccepted bool) int {
	if isAccepted {
		return http.StatusOK
	}
	return http.StatusUnauthorized
}

func TestConfigRenewsLoginsAtSourceOutputAndDestination(t *testing.T) {
	r, output, files := newRig(t), newHook(t), newHook(t)
	iam, oauth := testauth.NewIssuer(t, nil), testauth.NewIssuer(t, nil)
	output.answers(func(req *http.Request) int { return statusIf(oauth.Accepts(req)) })
	rotateFileToken := func(token string) {
		r.write("token", token+"\n")
		files.answers(func(req *http.Request) int {
			if req.Method == http.MethodHead {
				return http.StatusNotFound
			}
			return statusIf(req.Header.Get("Authorization") == "Bearer "+token)
		})
	}
	rotateFileToken("hunter2-first")
	f := r.apply(fmt.Sprintf(`{"name":"job","gateway":{"url":%q},"auth":{"iam_api_key":%q,"token_url":%q},
		"output":{"mode":"http","target_url":%q,
			"target_auth":{"token_url":%q,"client_id":%q,"client_secret":%q,"scopes":["a","b"],"token_params":{"audience":"orders"}}},
		"attachments":{"enabled":true,"destination":{"type":"http","http":{"url_template":%q,"auth":{"token_file":"token"}}}}}`,
		behindIssuer(t, r, iam), testauth.APIKey, iam.IAMURL, output.URL, oauth.OAuthURL, testauth.ClientID, testauth.ClientSecret, files.URL))
	require.Empty(t, f.Warnings)
	r.run()
	const attachment = `"_attachments":{"a.txt":{"data":"aGk="}}`
	r.db.Put("before", attachment)
	r.api.Await("job", "counts.written", "1")

	iam.RevokeAll()
	oauth.RevokeAll()
	rotateFileToken("hunter2-second")
	r.db.Put("after", attachment)
	r.api.Await("job", "counts.written", "2")
	require.Equal(t, 2, iam.Issued())
	require.Equal(t, 2, oauth.Issued())
	require.Equal(t, "audience=orders&grant_type=client_credentials&scope=a+b", oauth.LastForm().Encode())
	require.NotContains(t, r.api.OK("GET /api/jobs/job").Raw+r.logs.String()+r.scrape(), "hunter2")
}

func TestRefusedLoginsNameTheirConfigKeys(t *testing.T) {
	issuer := testauth.NewIssuer(t, nil)
	r := newRig(t)
	err := r.catchUp(fmt.Sprintf(`{"gateway":{"url":%q},"auth":{"iam_api_key":"hunter2","token_url":%q},"output":{"mode":"stdout"}}`,
		behindIssuer(t, r, issuer), issuer.IAMURL))
	require.ErrorContains(t, err, "set auth.iam_api_key to a valid")
	require.NotContains(t, err.Error()+r.logs.String(), "hunter2")

	r = newRig(t)
	r.db.Fill("doc", 1)
	login := fmt.Sprintf(`,"target_auth":{"token_url":%q,"client_id":"a","client_secret":"hunter2"}`, issuer.OAuthURL)
	err = r.catchUp(`{"gateway":{"url":"SOURCE"},"output":` + newHook(t).output(login) + `}`)
	require.ErrorContains(t, err, "set output.target_auth.client_id to a client that may use this grant, and set output.target_auth.client_secret")
	require.NotContains(t, err.Error()+r.logs.String(), "hunter2")
}

func TestLoginErrorsNameTheirConfigKeys(t *testing.T) {
	r := newRig(t)
	r.write("empty.pem", "")
	for login, want := range map[string]string{
		`{"method":"iam"}`:                                  "auth.iam_api_key: is required",
		`{"method":"token_file"}`:                           "auth.token_file: it is required",
		`{"client_id":"a","client_secret":"b"}`:             "auth.token_url: is required",
		`{"token_url":"http://login.test"}`:                 "auth.client_id: is required",
		`{"token_url":"http://login.test","client_id":"a"}`: "auth.client_secret: is required",
		`{"iam_api_key":"k","token_url":"login.test"}`:      "auth.token_url: must be a valid address",
		`{"iam_api_key":"k","token_ca_file":"empty.pem"}`:   "auth.token_ca_file: the file holds no PEM certificate",
		`{"client_id":"a","token_params":{"scope":"s"}}`:    `auth.token_params: cannot have "scope"; use scopes`,
		`{"iam_api_key":"k"}`:                               "auth.iam_api_key: cannot be combined with a username",
		`{"token_file":"token"}`:                            "auth.token_file: cannot be combined with a username",
	} {
		_, err := r.load(`{"gateway":{"url":"http://u:p@db.test/db"},"auth":` + login + `,"output":{"mode":"stdout"}}`)
		require.ErrorContains(t, err, want)
		_, err = r.load(`{"gateway":{"url":"SOURCE"},"output":{"mode":"http","target_url":"http://u:p@hook.test","target_auth":` + login + `}}`)
		require.ErrorContains(t, err, "output.target_"+want)
	}

	f, err := r.load(`{"gateway":{"url":"http://db.test/db"},"auth":{"iam_api_key":"k","password":"p","scopes":"s"},"output":{"mode":"stdout"}}`)
	require.NoError(t, err)
	require.Len(t, f.Warnings, 1)
	require.Contains(t, f.Warnings[0], "the method of logging in is iam: auth.password, auth.scopes")
}

func TestTokenEndpointMayHaveAPrivateCA(t *testing.T) {
	r, issuer := newRig(t), testauth.NewIssuer(t, nil)
	plain, err := url.Parse(issuer.IAMURL)
	require.NoError(t, err)
	front := httptest.NewTLSServer(httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: plain.Host}))
	defer front.Close()
	r.write("ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: front.Certificate().Raw})))
	require.NoError(t, r.catchUp(fmt.Sprintf(`{"gateway":{"url":%q},"output":{"mode":"stdout"},
		"auth":{"iam_api_key":%q,"token_url":%q,"token_ca_file":"ca.pem"}}`, behindIssuer(t, r, issuer), testauth.APIKey, front.URL)))
	require.Equal(t, 1, issuer.Issued())
}

func TestLoginSecretsAreMaskedAndStayWithTheirAddresses(t *testing.T) {
	r := newRig(t).run()
	r.api.OK("PUT /api/inputs_changes/a", `{"url":"https://db.test/db","auth":{"iam_api_key":"hunter2"}}`)
	r.api.OK("PUT /api/outputs_http/a", `{"target_url":"https://hook.test",
		"target_auth":{"token_url":"https://login.test/token?key=hunter2","client_id":"id","client_secret":"hunter2","token_params":{"p":"hunter2"}}}`)
	input := r.api.OK("GET /api/inputs_changes").Get("src.0")
	output := r.api.OK("GET /api/outputs_http").Get("src.0")
	require.NotContains(t, input.Raw+output.Raw, "hunter2")
	require.Equal(t, "https://login.test/token?********", output.Get("target_auth.token_url").Str)
	r.api.OK("PUT /api/inputs_changes/a", input.Raw)
	r.api.OK("PUT /api/outputs_http/a", output.Raw)

	for _, tt := range []struct{ route, entry string }{
		{"inputs_changes/a", `{"url":"https://db.test/db","auth":{"iam_api_key":"********","token_url":"https://other.test"}}`},
		{"inputs_changes/a", strings.Replace(input.Raw, "db.test", "other.test", 1)},
		{"outputs_http/a", strings.Replace(output.Raw, "login.test/token?********", "other.test/token", 1)},
		{"outputs_http/a", strings.Replace(output.Raw, "hook.test", "other.test", 1)},
	} {
		reply := r.api.Call(http.StatusBadRequest, "PUT /api/"+tt.route, tt.entry)
		require.Contains(t, reply.Get("error").Str, "give this secret again", tt.entry)
	}
}

func TestJobFromTheAPICannotNameATokenFile(t *testing.T) {
	r := newRig(t)
	folder := filepath.Join(r.dir, "files")
	require.NoError(t, os.Mkdir(folder, 0o700))
	r.write("files/token", "hunter2")
	r.apply(`{"api":{"folder":"files"}}`)
	r.run()
	for _, path := range []string{"token", filepath.Join(r.dir, "config.json")} {
		entry := newHook(t).output(fmt.Sprintf(`,"target_auth":{"token_file":%q}`, path))
		reply := r.api.Call(http.StatusBadRequest, "PUT /api/outputs_http/a", entry)
		require.Contains(t, reply.Get("error").Str, "target_auth.token_file: it can be set only in a config file")
	}
}
