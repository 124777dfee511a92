package blocks

import (
	"context"
	"crypto/tls"
	"errors"
	"net/url"
	"slices"

	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/encoding/settings"
	"github.com/couchflow/couchflow/internal/errs"
)

// Auth is a login at an HTTP server. Kafka uses only its sources of tokens.
type Auth struct {
	settings.Block
	Method        string `json:"method" as:"Session" enum:"none,basic,session,bearer,iam,oauth2,token_file" is:"main" doc:"By default it follows from the other keys."`
	Username      string `json:"username" alias:"user" is:"main" doc:"For basic and session."`
	Password      string `json:"password" is:"main,secret" doc:"For basic and session."`
	SessionCookie string `json:"session_cookie" is:"secret" doc:"The cookie of a login made elsewhere."`
	BearerToken   string `json:"bearer_token" as:"Token" is:"main,secret" doc:"For bearer."`

	APIKey       string            `json:"iam_api_key" as:"APIKey Credentials" is:"secret" doc:"For iam: the IBM Cloud API key of a Cloudant service."`
	TokenURL     string            `json:"token_url" is:"address" doc:"For oauth2: the token endpoint. For iam, the default is IBM's public one."`
	ClientID     string            `json:"client_id" as:"ClientID Credentials" doc:"For oauth2."`
	ClientSecret string            `json:"client_secret" is:"secret" doc:"For oauth2."`
	Scopes       []string          `json:"scopes" doc:"For oauth2: the scopes to ask for."`
	TokenParams  map[string]string `json:"token_params" as:"EndpointParams" is:"secret" doc:"For oauth2: added to each token request, such as an audience."`
	TokenCAFile  string            `json:"token_ca_file" is:"file,address" doc:"For iam and oauth2: the PEM certificates to trust at token_url, in place of the system's."`
	// TokenFile is tagged path and not file, so that the file may appear after the
	// config is loaded, and a new token does not count as a change to the job.
	TokenFile string `json:"token_file" as:"TokenFile Credentials" is:"path,config_only" doc:"For token_file: a file with a bearer token, read again each minute and after a refusal. Not for jobs made through the API."`
}

// A Login is what an [Auth] gives to a driver's Config. It has only the
// credentials that its method uses.
type Login struct {
	Method             string
	Username, Password string
	SessionCookie      string
	Token              func(context.Context) (string, error)
	Credentials        auth.Provider
}

// HasCredentials reports whether any key names an account, a cookie or a source of tokens.
func (a Auth) HasCredentials() bool {
	return a.Username != "" || a.impliedMethod() != ""
}

// Resolve returns the login for a's method, and passes to ignore the keys that the
// method does not use. Its error is for a method whose keys are missing or wrong.
func (a Auth) Resolve(ignore func(reason string, keys ...string)) (Login, error) {
	login := Login{Method: a.Method}
	if login.Method == "" {
		login.Method = a.impliedMethod()
	}
	ignoreUnusedKeys(login.Method, ignore)

	var err error
	switch login.Method {
	case "", "basic":
		login.Username, login.Password = a.Username, a.Password
	case "session":
		login.Username, login.Password = a.Username, a.Password
		login.SessionCookie = a.SessionCookie
	case "bearer":
		if a.BearerToken == "" {
			return login, driverutil.FieldErrorf("Token", "it is required for the method bearer")
		}
		login.Token = func(context.Context) (string, error) { return a.BearerToken, nil }
	case "iam":
		login.Credentials, err = a.iamProvider()
	case "oauth2":
		login.Credentials, err = a.oauth2Provider()
	case "token_file":
		if a.TokenFile == "" {
			return login, driverutil.FieldErrorf("TokenFile", "it is required for the method token_file")
		}
		login.Credentials = auth.TokenFile(a.TokenFile)
	}
	if login.Credentials != nil {
		login.Credentials = a.withKeys(login.Credentials)
	}
	return login, err
}

// withKeys makes the errors of a provider name the keys of this block. A job can
// have several logins, so the keys of the whole job would not do.
func (a Auth) withKeys(provider auth.Provider) auth.Provider {
	keys := map[string]string{}
	fields := settings.FieldKeys{}.Add(a.Node, &a)
	for goName, key := range fields {
		keys[goName] = key.Path
	}
	return func(ctx context.Context) (auth.Credentials, error) {
		return provider(errs.WithSettingKeys(ctx, keys))
	}
}

// impliedMethod returns the method that the keys stand for. It is empty for a
// username and password, and for no login at all.
func (a Auth) impliedMethod() string {
	switch {
	case a.APIKey != "":
		return "iam"
	case a.ClientID != "" || a.ClientSecret != "":
		return "oauth2"
	case a.TokenFile != "":
		return "token_file"
	case a.BearerToken != "":
		return "bearer"
	case a.SessionCookie != "":
		return "session"
	case a.TokenURL != "" && a.Username == "":
		return "oauth2" // So that the missing client is reported.
	}
	return ""
}

// methodKeys lists the keys that each method uses.
var methodKeys = map[string][]string{
	"":           {"username", "password"},
	"basic":      {"username", "password"},
	"session":    {"username", "password", "session_cookie"},
	"bearer":     {"bearer_token"},
	"iam":        {"iam_api_key", "token_url", "token_ca_file"},
	"oauth2":     {"token_url", "token_ca_file", "client_id", "client_secret", "scopes", "token_params"},
	"token_file": {"token_file"},
}

func ignoreUnusedKeys(method string, ignore func(reason string, keys ...string)) {
	reason := "the method of logging in is " + method
	if method == "" {
		reason = "no method of logging in that uses them is chosen"
	}
	for _, field := range settings.Fields(&Auth{}) {
		if field.Key != "method" && !slices.Contains(methodKeys[method], field.Key) {
			ignore(reason, field.Key)
		}
	}
}

func (a Auth) iamProvider() (auth.Provider, error) {
	tlsConfig, tlsErr := a.tokenTLS()
	provider, err := auth.CloudantIAM(auth.IAMConfig{APIKey: a.APIKey, TokenURL: a.TokenURL, TLS: tlsConfig})
	return provider, errors.Join(err, tlsErr)
}

func (a Auth) oauth2Provider() (auth.Provider, error) {
	params := url.Values{}
	for name, value := range a.TokenParams {
		params.Set(name, value)
	}
	tlsConfig, tlsErr := a.tokenTLS()
	provider, err := auth.OAuth2ClientCredentials(auth.OAuth2Config{
		TokenURL:       a.TokenURL,
		ClientID:       a.ClientID,
		ClientSecret:   a.ClientSecret,
		Scopes:         a.Scopes,
		EndpointParams: params,
		TLS:            tlsConfig,
	})
	return provider, errors.Join(err, tlsErr)
}

// tokenTLS returns the TLS settings for the token endpoint, or nil for the defaults.
// The server's own settings do not apply, since the endpoint is another host.
func (a Auth) tokenTLS() (*tls.Config, error) {
	if a.TokenCAFile == "" {
		return nil, nil
	}
	roots, err := loadCertificates(a.TokenCAFile)
	if err != nil {
		return nil, driverutil.FieldErrorf("TokenCAFile", "%w", err)
	}
	return &tls.Config{RootCAs: roots}, nil
}
