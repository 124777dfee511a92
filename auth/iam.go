package auth

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
)

const (
	iamAddress   = "https://iam.cloud.ibm.com"
	iamTokenPath = "/identity/token"
)

// IAMConfig configures [CloudantIAM]. Only APIKey is required.
type IAMConfig struct {
	// APIKey is the IBM Cloud API key: "apikey" in Cloudant's service credentials.
	APIKey string
	// TokenURL is IAM's token endpoint. The default is
	// "https://iam.cloud.ibm.com/identity/token". An address without a path gets that path.
	TokenURL string
	// TLS holds a private CA or a client certificate for TokenURL.
	TLS *tls.Config
}

// CloudantIAM returns a provider that exchanges an IBM Cloud API key for bearer
// tokens. It does not connect, and reports all the invalid fields of cfg together.
//
// The provider is safe for concurrent use. Its error is fatal if IAM refuses the
// key, and transient if IAM is unavailable.
func CloudantIAM(cfg IAMConfig) (Provider, error) {
	apiKey := strings.TrimSpace(cfg.APIKey)
	endpoint, err := newTokenEndpoint(cmp.Or(cfg.TokenURL, iamAddress), cfg.TLS)
	var v driverutil.Validator
	v.Join(err)
	v.Refuse(apiKey == "", "APIKey", "is required")
	if err := v.Err("auth"); err != nil {
		return nil, err
	}
	if endpoint.url.Path == "" || endpoint.url.Path == "/" {
		endpoint.url.Path = iamTokenPath
	}

	// IAM's exchange is an OAuth 2 token request with a grant type of its own, and no client.
	grant := clientcredentials.Config{
		AuthStyle: oauth2.AuthStyleInParams,
		EndpointParams: url.Values{
			"grant_type":    {"urn:ibm:params:oauth:grant-type:apikey"},
			"response_type": {"cloud_iam"},
			"apikey":        {apiKey},
		},
	}
	return func(ctx context.Context) (Credentials, error) {
		credentials, err := endpoint.requestToken(ctx, grant)
		if _, isRefused := errors.AsType[*refusalError](err); isRefused {
			err = fmt.Errorf("%w; set %s to a valid IBM Cloud API key", err, errs.SettingName(ctx, "APIKey"))
		}
		return credentials, err
	}, nil
}
