// Package httpx holds what the drivers that speak HTTP have in common.
package httpx

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/couchflow/couchflow"
)

// ParseURL parses an http or https address. Its errors never quote the address,
// which may hold a password.
func ParseURL(raw string) (*url.URL, error) {
	u, err := url.Parse(strings.TrimSpace(raw))
	switch {
	case raw == "":
		return nil, errors.New("the URL is empty")
	case err != nil:
		return nil, errors.New("the URL is malformed; characters such as @, /, # and % in a password must be percent-encoded")
	case u.Scheme != "http" && u.Scheme != "https":
		return nil, errors.New("the URL must start with http:// or https://")
	case u.Hostname() == "":
		return nil, errors.New("the URL has no host")
	case u.Fragment != "":
		return nil, errors.New("the URL has a # part; in a password, write # as %23")
	}
	return u, nil
}

// NewTransport returns a transport that keeps up to maxIdle idle connections to each host.
func NewTransport(config *tls.Config, maxIdle int) *http.Transport {
	return &http.Transport{
		Proxy:               http.ProxyFromEnvironment,
		DialContext:         (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 15 * time.Second}).DialContext,
		TLSClientConfig:     config.Clone(),
		TLSHandshakeTimeout: 15 * time.Second,
		ForceAttemptHTTP2:   true,
		// Requests share an HTTP/2 connection, so a request that times out does not replace a dead one.
		HTTP2:               &http.HTTP2Config{SendPingTimeout: 15 * time.Second},
		MaxIdleConnsPerHost: maxIdle,
		IdleConnTimeout:     time.Minute,
	}
}

// NewSourceTransport returns the transport of a source.
func NewSourceTransport(config *tls.Config) *http.Transport {
	transport := NewTransport(config, 48)
	transport.ReadBufferSize = 16 << 10 // A source's replies are large, unlike a sink's.
	return transport
}

// NewWebhookTransport returns the transport of a webhook.
func NewWebhookTransport(config *tls.Config) *http.Transport { return NewTransport(config, 256) }

// NewUploadTransport returns the transport of a store that is a plain HTTP server.
func NewUploadTransport(config *tls.Config) *http.Transport {
	transport := NewTransport(config, 64)
	transport.ResponseHeaderTimeout = 2 * time.Minute
	return transport
}

// WithoutRedirects returns a copy of c that returns a redirect as the response.
func WithoutRedirects(c *http.Client) *http.Client {
	copied := *c
	copied.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &copied
}

// Escape encodes one path segment. Unlike url.PathEscape it also encodes +,
// which CouchDB and many others read as a space.
func Escape(segment string) string {
	return strings.ReplaceAll(url.PathEscape(segment), "+", "%2B")
}

// TransportError classifies an error from http.Client.Do, and takes the URL out
// of it, since a query can hold secrets.
func TransportError(err error) error {
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	// The other side's alerts have no type of their own.
	alert, _ := errors.AsType[*net.OpError](err)
	isClientCertRefused := alert != nil && alert.Op == "remote error" && strings.Contains(alert.Error(), "certificate")
	if untrusted || notTLS || isClientCertRefused || errors.Is(err, http.ErrSchemeMismatch) {
		return couchflow.Fatal(err)
	}
	return err
}

// Retryable reports whether a status means that the same request may succeed later.
func Retryable(status int) bool {
	switch status {
	case http.StatusRequestTimeout, http.StatusTooEarly, http.StatusTooManyRequests:
		return true
	case http.StatusNotImplemented, http.StatusHTTPVersionNotSupported:
		return false
	}
	return status >= 500
}

// AreErrorStatuses reports whether all the statuses are from 400 to 599.
func AreErrorStatuses(statuses []int) bool {
	return !slices.ContainsFunc(statuses, func(status int) bool { return status < 400 || status > 599 })
}

// Transient marks err as transient, with the wait that Retry-After asks for.
func Transient(err error, header http.Header) error {
	return couchflow.RetryAfter(err, RequestedWait(header))
}

// RequestedWait returns the wait that a reply's Retry-After asks for, or 0.
func RequestedWait(header http.Header) time.Duration {
	value := strings.TrimSpace(header.Get("Retry-After"))
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	if date, err := http.ParseTime(value); err == nil {
		return time.Until(date)
	}
	return 0
}

// RedirectTarget returns where a redirect points, without credentials or query.
func RedirectTarget(resp *http.Response) string {
	target, err := resp.Location()
	if err != nil {
		return "nowhere"
	}
	return (&url.URL{Scheme: target.Scheme, Host: target.Host, Path: target.Path}).String()
}

// CheckHeader returns a copy of a user's header with its names in canonical form, and
// an error if a name or a value is invalid.
func CheckHeader(given http.Header) (http.Header, error) {
	header := http.Header{}
	var problems []error
	for name, values := range given {
		if !httpguts.ValidHeaderFieldName(name) {
			problems = append(problems, errors.New("the name of a header has a character such as a space or a colon"))
		}
		for _, value := range values {
			header.Add(name, value)
			if !httpguts.ValidHeaderFieldValue(value) {
				problems = append(problems, fmt.Errorf("the value of the header %s has a control character", name))
			}
		}
	}
	return header, errors.Join(problems...)
}
