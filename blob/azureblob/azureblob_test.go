package azureblob_test

import (
	"bytes"
	"context"
	"encoding/xml"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/sas"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/azureblob"
	"github.com/couchflow/couchflow/blob/blobtest"
	"github.com/couchflow/couchflow/internal/testutil/testblob"
	"github.com/couchflow/couchflow/internal/testutil/testblob/azurite"
	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

func TestMain(m *testing.M) {
	testblob.KeepOffClouds()
	m.Run()
}

func open(t *testing.T, cfg azureblob.Config) *azureblob.Store {
	return testblob.Closing[*azureblob.Store](t)(azureblob.New(cfg))
}

func put(t *testing.T, cfg azureblob.Config, size int) error {
	return open(t, cfg).Put(t.Context(), blob.Object{Key: "a", Body: bytes.NewReader(make([]byte, size))})
}

func sasOf(t *testing.T, c *azurite.Container, permissions sas.ContainerPermissions) string {
	signed, err := c.Admin.GetSASURL(permissions, time.Now().Add(time.Hour), nil)
	require.NoError(t, err)
	_, query, _ := strings.Cut(signed, "?")
	return "?" + query
}

func TestConformance(t *testing.T) {
	testenv.FullOnly(t)
	testblob.Conformance(t, func(t *testing.T) blobtest.Target {
		c := azurite.NewContainer(t)
		return blobtest.Target{Store: open(t, c.Config), Read: c.Read, KeepsMetadata: true}
	}, gatedTarget)
}

// gatedTarget logs in with a SAS, which is in every URL and must be in no error.
func gatedTarget(t *testing.T, gate *testblob.Gate) blobtest.Target {
	c := azurite.NewContainer(t)
	return blobtest.Target{Read: c.Read, Store: open(t, azureblob.Config{
		Container: c.Config.Container, AccountURL: testenv.Proxy(t, c.Config.AccountURL, gate.Serve),
		SASToken: sasOf(t, c, sas.ContainerPermissions{Read: true, Write: true, Delete: true, List: true}),
	})}
}

func TestFaults(t *testing.T) { testblob.Faults(t, gatedTarget) }

func TestSummaries(t *testing.T) { testblob.Summaries(t, gatedTarget) }

func TestPartRetries(t *testing.T) { testblob.PartRetries(t, gatedTarget) }

func TestBehindNginx(t *testing.T) {
	testblob.BehindNginx(t, func(t *testing.T, proxy testblob.ProxyFunc) blobtest.Target {
		c := azurite.NewContainer(t)
		c.Config.AccountURL = proxy(c.Config.AccountURL)
		return blobtest.Target{Store: open(t, c.Config), Read: c.Read}
	})
}

func TestOptionsReachSmallAndLargeObjects(t *testing.T) {
	for _, size := range []int{1, 9 << 20} {
		c := azurite.NewContainer(t)
		c.Config.AccessTier, c.Config.EncryptionScope, c.Config.Metadata = "cool", "mine", map[string]string{"team": "data"}
		c.Config.AccountURL = testenv.Proxy(t, c.Config.AccountURL, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if r.Header.Get("X-Ms-Encryption-Scope") != "mine" {
				t.Errorf("%s has no scope", r.URL)
			}
			server.ServeHTTP(w, r)
		})
		require.NoError(t, put(t, c.Config, size))
		found, err := c.Admin.NewBlobClient("a").GetProperties(t.Context(), nil)
		require.NoError(t, err)
		require.Equal(t, "Cool data", *found.AccessTier+" "+*found.Metadata["Team"])
	}
}

func TestWaysToLogIn(t *testing.T) {
	c := azurite.NewContainer(t)
	name := c.Config.Container
	require.NoError(t, put(t, azureblob.Config{Container: name, Client: c.Account}, 1))
	require.NoError(t, put(t, azureblob.Config{Container: name, ConnectionString: c.ConnectionString(), AccountKey: "aWdub3JlZA=="}, 1))

	writeOnly := azureblob.Config{Container: name, ConnectionString: "BlobEndpoint=" + c.Config.AccountURL + ";SharedAccessSignature=" + sasOf(t, c, sas.ContainerPermissions{Write: true})[1:]}
	require.NoError(t, put(t, writeOnly, 1))
	testblob.Fails(t, open(t, writeOnly).Check(t.Context()), blob.ReasonAccessDenied, couchflow.ClassFatal)
	address, err := open(t, writeOnly).URL(t.Context(), "a/b c")
	require.NoError(t, err)
	require.Equal(t, c.Config.AccountURL+"/"+name+"/a/b%20c", address)
	_, err = open(t, writeOnly).SignedURL(t.Context(), "a", time.Hour)
	require.ErrorContains(t, err, "a SAS cannot sign another")

	c.Config.Container += "-not"
	testblob.Fails(t, open(t, c.Config).Delete(t.Context(), "a"), blob.ReasonNoBucket, couchflow.ClassFatal)
}

type tokens struct{ err error }

func (c *tokens) GetToken(context.Context, policy.TokenRequestOptions) (azcore.AccessToken, error) {
	return azcore.AccessToken{Token: "granted", ExpiresOn: time.Now()}, c.err
}

// Azurite takes no identity over plain HTTP, so this server stands in.
func TestIdentity(t *testing.T) {
	var keys atomic.Int64
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get("Authorization") != "Bearer granted":
			w.WriteHeader(http.StatusUnauthorized)
		case r.URL.Query().Get("comp") == "userdelegationkey":
			keys.Add(1)
			var asked struct{ Start, Expiry string }
			_ = xml.NewDecoder(r.Body).Decode(&asked)
			_, _ = io.WriteString(w, `<UserDelegationKey><SignedOid>o</SignedOid><SignedTid>t</SignedTid><SignedStart>`+asked.Start+`</SignedStart>`+
				`<SignedExpiry>`+asked.Expiry+`</SignedExpiry><SignedService>b</SignedService><SignedVersion>v</SignedVersion><Value>a2V5</Value></UserDelegationKey>`)
		case r.Method == http.MethodDelete:
			w.Header().Set("X-Ms-Error-Code", path.Base(r.URL.Path))
			w.WriteHeader(http.StatusForbidden)
		default:
			w.WriteHeader(http.StatusCreated)
		}
	}))
	defer server.Close()
	cfg := azureblob.Config{Container: "c", AccountURL: server.URL + "/account", TLS: server.Client().Transport.(*http.Transport).TLSClientConfig}
	testblob.Fails(t, put(t, cfg, 1), blob.ReasonAuth, couchflow.ClassFatal)

	credential := &tokens{}
	cfg.Credential = credential
	store := open(t, cfg)
	require.NoError(t, store.Put(t.Context(), blob.Object{Key: "a"}))
	for _, lifetime := range []time.Duration{time.Hour, 7 * 24 * time.Hour} {
		signed, err := store.SignedURL(t.Context(), "a", lifetime)
		require.NoError(t, err)
		require.Regexp(t, `/account/c/a\?.*sig=.*skoid=o.*sp=r`, signed)
	}
	testblob.RequireExpiry(t, store, time.Hour, time.Hour)
	testblob.RequireExpiry(t, store, 7*24*time.Hour, 7*24*time.Hour-10*time.Minute) // The key ends first.
	require.EqualValues(t, 1, keys.Load())
	testblob.Fails(t, store.Delete(t.Context(), "AuthenticationFailed"), blob.ReasonAuth, couchflow.ClassFatal)
	testblob.Fails(t, store.Delete(t.Context(), "ServerBusy"), blob.ReasonRateLimit, couchflow.ClassTransient)

	credential.err = errors.New("the token service is away")
	testblob.Fails(t, store.Put(t.Context(), blob.Object{Key: "a"}), blob.ReasonConnection, couchflow.ClassTransient)
}

func TestValidationErrorsAreNamedWithoutSecrets(t *testing.T) {
	for want, cfg := range map[string]azureblob.Config{
		"AccountName: it is required": {}, "AccessTier: it must be": {AccessTier: "warm"}, `the metadata name "a-b"`: {Metadata: map[string]string{"a-b": ""}},
		"ConnectionString: it is malformed": {ConnectionString: "hunter2"}, "not base64": {AccountName: "a", AccountKey: "hunter2!"}, "SASToken: it must be": {AccountName: "a", SASToken: "hunter2"},
		"cannot have a login or a query": {AccountURL: "https://a.test/?sig=hunter2"}, "needs an https": {AccountURL: "http://127.0.0.1:1"},
	} {
		cfg.Container = "c"
		_, err := azureblob.New(cfg)
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "hunter2")
	}
}
