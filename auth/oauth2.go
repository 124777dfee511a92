package auth

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"sync/atomic"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
)

// OAuth2Config configures [OAuth2ClientCredentials]. TokenURL, ClientID and
// ClientSecret are required.
type OAuth2Config struct {
	// TokenURL is the token endpoint. Errors and logs show only its host.
	TokenURL string
	// ClientID and ClientSecret identify the client.
	ClientID, ClientSecret string
	// Scopes are the scopes to ask for. By default the server chooses.
	Scopes []string
	// EndpointParams are added to each token request. Some servers need an "audience".
	EndpointParams url.Values
	// TLS holds a private CA or a client certificate for TokenURL.
	TLS *tls.Config
}

// OAuth2ClientCredentials returns a provider that gets bearer tokens with the
// client credentials grant of OAuth 2. It does not connect, and reports all the
// invalid fields of cfg together.
//
// The provider sends the client's id and secret with basic authentication. If that
// is refused it tries them in the form, and then keeps to the way that worked.
//
// The provider is safe for concurrent use. Its error is fatal if the server refuses
// the client, and transient if the server is unavailable.
func OAuth2ClientCredentials(cfg OAuth2Config) (Provider, error) {
	endpoint, err := newTokenEndpoint(cfg.TokenURL, cfg.TLS)
	var v driverutil.Validator
	v.Join(err)
	v.Refuse(cfg.ClientID == "", "ClientID", "is required")
	v.Refuse(cfg.ClientSecret == "", "ClientSecret", "is required")
	v.Refuse(cfg.EndpointParams.Has("scope"), "EndpointParams", `cannot have "scope"; use %s`, errs.Field("Scopes"))
	if err := v.Err("auth"); err != nil {
		return nil, err
	}
	params := url.Values{}
	for name, values := range cfg.EndpointParams {
		params[name] = slices.Clone(values)
	}
	client := &oauth2Client{
		endpoint: endpoint,
		grant: clientcredentials.Config{
			ClientID:       cfg.ClientID,
			ClientSecret:   cfg.ClientSecret,
			Scopes:         slices.Clone(cfg.Scopes),
			EndpointParams: params,
		},
	}
	return client.credentials, nil
}

type oauth2Client struct {
	endpoint *tokenEndpoint
	grant    clientcredentials.Config
	// workingStyle is the way of sending the secret that the server has accepted, or nil.
	workingStyle atomic.Pointer[oauth2.AuthStyle]
}

// credentials tries the second way of sending the secret only after a refusal.
// Package oauth2's own detection also tries it after an outage, so a 503 would
// end as a refusal on a server that accepts only the first way.
func (c *oauth2Client) credentials(ctx context.Context) (Credentials, error) {
	styles := []oauth2.AuthStyle{oauth2.AuthStyleInHeader, oauth2.AuthStyleInParams}
	if style := c.workingStyle.Load(); style != nil {
		styles = []oauth2.AuthStyle{*style}
	}
	var lastRefusal error
	for _, style := range styles {
		grant := c.grant
		grant.AuthStyle = style
		credentials, err := c.endpoint.requestToken(ctx, grant)
		if err == nil {
			c.workingStyle.Store(&style)
			return credentials, nil
		}
		refusal, isRefused := errors.AsType[*refusalError](err)
		if !isRefused {
			return Credentials{}, err
		}
		if refusal.code == "invalid_scope" {
			return Credentials{}, fmt.Errorf("%w; set %s to scopes that the client may have", err, errs.SettingName(ctx, "Scopes"))
		}
		lastRefusal = err
	}
	return Credentials{}, fmt.Errorf("%w; set %s to a client that may use this grant, and set %s to its secret",
		lastRefusal, errs.SettingName(ctx, "ClientID"), errs.SettingName(ctx, "ClientSecret"))
}
