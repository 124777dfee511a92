package webhook

import (
	"cmp"
	"context"
	"crypto/tls"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/protocol/httpauth"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// Config says where and how to send. Only URL is required.
type Config struct {
	// URL is a template such as "https://api.example.com/orders/{doc_id}". Its
	// path and query may use {doc_id}, {rev}, {origin}, {database}, {scope},
	// {collection} and {job_id}, which are escaped. It may hold a username and
	// password. Errors and logs show only its host.
	URL string
	// Method is for upserts. The default is PUT if URL has {doc_id}, else POST.
	Method string
	// DeleteMethod is for deletes and removals. The default is DELETE if URL has
	// {doc_id}, else Method.
	DeleteMethod string
	// SendDeleteBody sends the tombstone as the body of a DELETE, as other methods always do.
	// If it is false, a signed DELETE still has the tombstone, which does not go through Encode.
	SendDeleteBody bool
	// Batch sends each batch in one request. Each change has the form that package stream
	// writes, with an added idempotency_key. URL may then use only {job_id}.
	Batch bool
	// BatchFormat is by default BatchLines. With a Secret and no Encode it is
	// BatchArray, since most verifiers take only a body that is one JSON value.
	BatchFormat BatchFormat
	// Encode, if set, makes the body for a change, or its part of a batch. An error
	// without a class rejects the document, and [couchflow.ErrSkip] leaves it out.
	// By default a body is the document.
	Encode func(couchflow.Change) ([]byte, error)
	// Header is added to each request. It can replace the Content-Type, which is
	// application/json by default.
	Header http.Header

	// Username and Password are sent with basic authentication. They take
	// precedence over a username and password in URL.
	Username, Password string
	// Token supplies a bearer token. It is called for each request, and once more
	// after a 401.
	Token func(ctx context.Context) (string, error)
	// Credentials supplies a token or a password that expires, in place of Username,
	// Password and Token. See package [auth].
	Credentials auth.Provider
	// Secret signs each request in the Standard Webhooks form. It is at least 24 bytes
	// in base64, usually after "whsec_".
	Secret string

	// TLS holds a private CA or a client certificate.
	TLS *tls.Config
	// Client makes the requests, and stays the caller's. Its redirect policy is
	// not used.
	Client *http.Client
	// FollowRedirects follows a 307 or 308 within the URL's scheme and host. Any other
	// redirect could lose the body or leak the credentials, and is a fatal error.
	FollowRedirects bool
	// Timeout limits each request. The default is 30 seconds.
	Timeout time.Duration
	// RetryStatuses are taken as transient, beside 408, 425, 429 and most of 5xx.
	RetryStatuses []int
}

// login returns the fields that say how to log in.
func (c *Config) login() httpauth.Config {
	return httpauth.Config{Username: c.Username, Password: c.Password, Token: c.Token, Credentials: c.Credentials}
}

// resolve validates c, fills in its defaults and returns its parsed URL.
func (c *Config) resolve(v *driverutil.Validator) *template {
	url, err := parseTemplate(c.URL)
	v.Add("URL", err)
	c.resolveMethods(v, url)

	v.Refuse(c.Batch && url.uses("doc_id", "rev", "origin", "database", "scope", "collection"),
		"Batch", "with batches, the %s can use only {job_id}", errs.Field("URL"))
	v.Refuse(c.BatchFormat != "" && !c.Batch, "BatchFormat", "needs %s", errs.Field("Batch"))
	v.Refuse(!slices.Contains([]BatchFormat{"", BatchLines, BatchArray}, c.BatchFormat),
		"BatchFormat", "must be lines or array, not %q", c.BatchFormat)
	if c.BatchFormat == "" && c.Secret != "" && c.Encode == nil {
		c.BatchFormat = BatchArray
	}

	c.Username = cmp.Or(c.Username, url.username)
	c.Password = cmp.Or(c.Password, url.password)
	v.Join(c.login().Check(c.TLS, c.Client))
	v.Refuse(c.Timeout < 0, "Timeout", "cannot be negative")
	c.Timeout = cmp.Or(c.Timeout, 30*time.Second)
	v.Refuse(!httpx.AreErrorStatuses(c.RetryStatuses), "RetryStatuses", "must be from 400 to 599")
	c.Header, err = httpx.CheckHeader(c.Header)
	v.Add("Header", err)
	return url
}

// resolveMethods validates Method and DeleteMethod, and fills in their defaults.
func (c *Config) resolveMethods(v *driverutil.Validator, url *template) {
	c.Method = strings.ToUpper(c.Method)
	c.DeleteMethod = strings.ToUpper(c.DeleteMethod)
	if url.uses("doc_id") {
		c.Method = cmp.Or(c.Method, http.MethodPut)
		c.DeleteMethod = cmp.Or(c.DeleteMethod, http.MethodDelete)
	} else {
		wasParsed := url.root != "" // A URL that could not be parsed may have {doc_id} after all.
		v.Refuse(wasParsed && !c.Batch && c.Method == http.MethodPut,
			"URL", "PUT needs {doc_id} in the URL, or each document would replace the last")
		v.Refuse(wasParsed && c.DeleteMethod == http.MethodDelete && !c.SendDeleteBody,
			"URL", "DELETE needs {doc_id} in the URL, or %s", errs.Field("SendDeleteBody"))
		v.Refuse(c.Batch && (c.DeleteMethod != "" || c.SendDeleteBody),
			"Batch", "a batch holds its deletes, so it has no %s or %s", errs.Field("DeleteMethod"), errs.Field("SendDeleteBody"))
		c.Method = cmp.Or(c.Method, http.MethodPost)
		c.DeleteMethod = cmp.Or(c.DeleteMethod, c.Method)
	}
	writes := []string{http.MethodPut, http.MethodPost, http.MethodPatch}
	v.Refuse(!slices.Contains(writes, c.Method), "Method", "must be PUT, POST or PATCH, not %q", c.Method)
	v.Refuse(c.DeleteMethod != c.Method && c.DeleteMethod != http.MethodDelete && !slices.Contains(writes, c.DeleteMethod),
		"DeleteMethod", "must be DELETE, PUT, POST or PATCH, not %q", c.DeleteMethod)
}
