package auth

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"sync/atomic"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// tokenTimeout limits a token request. It is below the drivers' default timeouts,
// so that a silent token endpoint is not reported as a silent database.
const tokenTimeout = 20 * time.Second

// A tokenEndpoint is a server that exchanges a secret for an access token.
type tokenEndpoint struct {
	url *url.URL
	tls *tls.Config
	// hasWorked is set once the endpoint has issued a token, which proves its address.
	hasWorked atomic.Bool
}

func newTokenEndpoint(address string, tlsConfig *tls.Config) (*tokenEndpoint, error) {
	if address == "" {
		return nil, driverutil.FieldErrorf("TokenURL", "is required")
	}
	parsed, err := httpx.ParseURL(address)
	if err != nil {
		return nil, driverutil.FieldErrorf("TokenURL", "must be a valid address that starts with https:// or http://, and has no # part")
	}
	return &tokenEndpoint{url: parsed, tls: tlsConfig.Clone()}, nil
}

// requestToken makes one token request, on a connection that it then closes. Its
// error is a [*refusalError] if the endpoint refused the request.
func (e *tokenEndpoint) requestToken(ctx context.Context, grant clientcredentials.Config) (Credentials, error) {
	transport := httpx.NewTransport(e.tls, 0)
	transport.DisableKeepAlives = true
	defer transport.CloseIdleConnections() // This also ends a dial that is still in progress.
	client := httpx.WithoutRedirects(&http.Client{Transport: acceptJSON{transport}})

	ctx, cancel := context.WithTimeout(ctx, tokenTimeout)
	defer cancel()
	grant.TokenURL = e.url.String()
	token, err := grant.Token(context.WithValue(ctx, oauth2.HTTPClient, client))
	if err == nil {
		e.hasWorked.Store(true)
		return Credentials{Token: token.AccessToken, Expires: token.Expiry}, nil
	}

	// Once the endpoint has worked, every failure except a refusal is transient.
	err = classify(ctx, err)
	_, isRefusal := errors.AsType[*refusalError](err)
	if e.hasWorked.Load() && !isRefusal && couchflow.ClassOf(err) == couchflow.ClassFatal {
		err = couchflow.Transient(err)
	}
	return Credentials{}, fmt.Errorf("token endpoint %s: %w", e.url.Host, err)
}

// acceptJSON adds the headers that package oauth2 leaves out.
type acceptJSON struct{ base http.RoundTripper }

func (t acceptJSON) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.Header.Set("Accept", "application/json")
	req.Header.Set("User-Agent", "couchflow")
	return t.base.RoundTrip(req)
}

// A refusalError says that a token endpoint refused what it was sent.
type refusalError struct {
	status string
	code   string // empty unless it matches knownCode
}

func (e *refusalError) Error() string {
	if e.code == "" {
		return "the login was refused with " + e.status
	}
	return fmt.Sprintf("the login was refused with %s (%s)", e.status, e.code)
}

// classify turns an error of package oauth2 into one with a class. It never wraps
// an error that quotes the reply, since a reply may echo the secret.
func classify(ctx context.Context, err error) error {
	if reply, ok := errors.AsType[*oauth2.RetrieveError](err); ok {
		return classifyReply(ctx, reply)
	}
	if _, ok := errors.AsType[*url.Error](err); ok {
		return httpx.TransportError(err)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return couchflow.Transient(errors.New("the reply holds no access token"))
}

func classifyReply(ctx context.Context, reply *oauth2.RetrieveError) error {
	resp, code := reply.Response, errorCode(reply)
	status := fmt.Sprintf("%d %s", resp.StatusCode, http.StatusText(resp.StatusCode))
	isBare401 := resp.StatusCode == http.StatusUnauthorized && len(bytes.TrimSpace(reply.Body)) == 0
	isFromEndpoint := reply.ErrorCode != "" || json.Valid(reply.Body) || isBare401
	switch {
	case httpx.Retryable(resp.StatusCode):
		return httpx.Transient(errors.New(status), resp.Header)
	case code == "temporarily_unavailable" || code == "server_error":
		return httpx.Transient(fmt.Errorf("%s (%s)", status, code), resp.Header)
	case resp.StatusCode/100 == 3:
		return couchflow.Fatal(fmt.Errorf("%s: redirects are not followed; set %s to the address that it points to",
			status, errs.SettingName(ctx, "TokenURL")))
	case !isFromEndpoint:
		return httpx.Transient(fmt.Errorf("%s, in a reply that is not JSON and may be a proxy's", status), resp.Header)
	case resp.StatusCode == http.StatusNotFound || resp.StatusCode == http.StatusMethodNotAllowed:
		return couchflow.Fatal(fmt.Errorf("%s; set %s to the address that issues tokens", status, errs.SettingName(ctx, "TokenURL")))
	}
	return couchflow.Fatal(&refusalError{status: status, code: code})
}

// knownCode matches the error codes of RFC 6749 and of IBM Cloud IAM.
var knownCode = regexp.MustCompile(`^(invalid_(request|client|grant|scope)|unauthorized_client|unsupported_grant_type|` +
	`access_denied|server_error|temporarily_unavailable|BXN[A-Z]{2}\d{4}[A-Z])$`)

// errorCode returns the error code in a reply, if it is one that is safe to show.
func errorCode(reply *oauth2.RetrieveError) string {
	var iam struct {
		Code string `json:"errorCode"`
	}
	_ = json.Unmarshal(reply.Body, &iam) // Other replies have no such code.
	for _, code := range []string{reply.ErrorCode, iam.Code} {
		if knownCode.MatchString(code) {
			return code
		}
	}
	return ""
}
