package azureblob

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/service"

	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// Config says which container to use, and how. Of the ways to log in, the first
// that is set counts: Client, ConnectionString, AccountKey, SASToken, Credential.
// With none, DefaultAzureCredential tries the environment, the workload's or
// machine's identity, and the az tool.
type Config struct {
	Container string
	// AccountName or AccountURL is needed unless Client or ConnectionString is
	// set. The URL is by default https://NAME.blob.core.windows.net.
	AccountName, AccountURL string

	// TLS holds a private CA or a client certificate.
	TLS *tls.Config

	// Client is an SDK client for the account that the caller has configured.
	Client           *service.Client
	ConnectionString string
	AccountKey       string
	SASToken         string
	Credential       azcore.TokenCredential

	// AccessTier is "Hot", "Cool", "Cold" or "Archive". The default is the account's.
	AccessTier string
	// EncryptionScope names the key to encrypt with, in place of the container's.
	EncryptionScope string
	// Metadata is given to every blob. Its names cannot have hyphens.
	Metadata map[string]string
}

// resolve validates c, and returns the client to use.
func (c *Config) resolve(transport *http.Client) (*service.Client, error) {
	tiers := []string{"", "Hot", "Cool", "Cold", "Archive"}
	tier := slices.IndexFunc(tiers, func(tier string) bool { return strings.EqualFold(tier, c.AccessTier) })
	c.AccessTier = tiers[max(tier, 0)]
	c.Metadata = maps.Clone(c.Metadata)

	var v driverutil.Validator
	v.Refuse(c.Container == "" || strings.ContainsAny(c.Container, "/? "), "Container",
		"it must be the name of a container, without a directory")
	v.Refuse(c.Client != nil && c.TLS != nil, "Client", "it cannot be combined with %s, since it has its own", errs.Field("TLS"))
	v.Refuse(tier < 0, "AccessTier", "it must be Hot, Cool, Cold or Archive")
	v.Add("Metadata", blobkit.CheckMetadata(c.Metadata, blobkit.NoHyphens))
	v.Add("AccountURL", blobkit.CheckEndpoint(c.AccountURL))
	v.Refuse(strings.ContainsAny(c.AccountName, "/.:@?# "), "AccountName",
		"it is only the name; an address goes in %s", errs.Field("AccountURL"))
	v.Refuse(c.Client == nil && c.ConnectionString+c.AccountName+c.AccountURL == "", "AccountName",
		"it is required, unless %s or %s is set", errs.Field("AccountURL"), errs.Field("ConnectionString"))
	if err := v.Err("azureblob"); err != nil {
		return nil, err
	}
	client, err := c.newClient(&service.ClientOptions{ClientOptions: azcore.ClientOptions{Transport: transport}})
	v.Join(err)
	return client, v.Err("azureblob")
}

// newClient returns a client with the first login that is set. It leaves out the SDK's
// parsing errors, which can quote a key.
func (c *Config) newClient(options *service.ClientOptions) (*service.Client, error) {
	address := cmp.Or(c.AccountURL, "https://"+c.AccountName+".blob.core.windows.net")
	switch {
	case c.Client != nil:
		return c.Client, nil
	case c.ConnectionString != "":
		client, err := service.NewClientFromConnectionString(strings.TrimSpace(c.ConnectionString), options)
		if err != nil {
			return nil, driverutil.FieldErrorf("ConnectionString",
				"it is malformed; it needs AccountName and AccountKey, or BlobEndpoint and SharedAccessSignature")
		}
		return client, nil
	case c.AccountKey != "":
		key, err := service.NewSharedKeyCredential(cmp.Or(c.AccountName, accountIn(address)), strings.TrimSpace(c.AccountKey))
		if err != nil {
			return nil, driverutil.FieldErrorf("AccountKey", "it is not base64")
		}
		return service.NewClientWithSharedKeyCredential(address, key, options)
	case c.SASToken != "":
		token := strings.TrimPrefix(strings.TrimSpace(c.SASToken), "?")
		if query, err := url.ParseQuery(token); err != nil || !query.Has("sig") || strings.ContainsAny(token, "?# \n") {
			return nil, driverutil.FieldErrorf("SASToken", "it must be the query of a signed URL, such as sv=...&sig=")
		}
		return service.NewClientWithNoCredential(address+"?"+token, options)
	case !strings.HasPrefix(address, "https://"):
		return nil, driverutil.FieldErrorf("AccountURL", "an identity needs an https URL; for an emulator, set %s", errs.Field("AccountKey"))
	}
	return service.NewClient(address, &identity{given: c.Credential}, options)
}

// accountIn returns the account's name from a URL's host, or for an emulator from the path.
func accountIn(address string) string {
	u, _ := url.Parse(strings.TrimSpace(address)) // It has been checked.
	host, _, _ := strings.Cut(u.Hostname(), ".")
	return cmp.Or(strings.Trim(u.Path, "/"), host)
}

// An identity gets tokens from Config.Credential or else from the default credential, which it
// looks for only once a token is needed.
type identity struct {
	given azcore.TokenCredential
	lazy  blobkit.Lazy[azidentity.DefaultAzureCredential]
	login blobkit.LoginTracker
}

func (i *identity) GetToken(ctx context.Context, options policy.TokenRequestOptions) (token azcore.AccessToken, err error) {
	credential := i.given
	if credential == nil {
		credential, err = i.lazy.Get(ctx, func(context.Context) (*azidentity.DefaultAzureCredential, error) {
			return azidentity.NewDefaultAzureCredential(nil)
		})
	}
	if err == nil {
		token, err = credential.GetToken(ctx, options)
	}
	status := 0
	if refusal, ok := errors.AsType[*azidentity.AuthenticationFailedError](err); ok && refusal.RawResponse != nil {
		status = refusal.RawResponse.StatusCode
	}
	return token, i.login.Classify(ctx, err, status, i.given != nil || os.Getenv("AZURE_TENANT_ID") != "")
}
