package webhook

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/internal/driverutil"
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
	// SendDeleteBody sends the tombstone with a DELETE. Other methods always have
	// it. Without it, a signed DELETE has the tombstone too, but not through Encode.
	SendDeleteBody bool
	// Batch sends each batch in one request. A change has the form of package stream
	// there, with an added idempotency_key. URL may then use only {job_id}.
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
	// precedence over those in URL.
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
	// FollowRedirects follows a 307 or 308 within the URL's scheme and host. Any
	// other could lose the body or leak the credentials, and is a fatal error.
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

// resolve checks c, fills in its defaults and returns its URL.
func (c *Config) resolve() (*template, error) {
	url, err := parseTemplate(c.URL)
	var wrong driverutil.List
	wrong.Add(err)
	c.Username, c.Password = cmp.Or(c.Username, url.username), cmp.Or(c.Password, url.password)
	c.Method, c.DeleteMethod = strings.ToUpper(c.Method), strings.ToUpper(c.DeleteMethod)
	if url.uses("doc_id") {
		c.Method, c.DeleteMethod = cmp.Or(c.Method, http.MethodPut), cmp.Or(c.DeleteMethod, http.MethodDelete)
	} else {
		wrong.If(err == nil && !c.Batch && c.Method == http.MethodPut, "PUT needs {doc_id} in the URL, or each document would replace the last")
		wrong.If(err == nil && c.DeleteMethod == http.MethodDelete && !c.SendDeleteBody, "DELETE needs {doc_id} in the URL, or SendDeleteBody")
		wrong.If(c.Batch && (c.DeleteMethod != "" || c.SendDeleteBody), "a Batch holds its deletes, so it has no DeleteMethod or SendDeleteBody")
		c.Method = cmp.Or(c.Method, http.MethodPost)
		c.DeleteMethod = cmp.Or(c.DeleteMethod, c.Method)
	}
	writes := []string{http.MethodPut, http.MethodPost, http.MethodPatch}
	wrong.If(!slices.Contains(writes, c.Method), fmt.Sprintf("Method is %q, and must be PUT, POST or PATCH", c.Method))
	wrong.If(c.DeleteMethod != c.Method && !slices.Contains(append(writes, http.MethodDelete), c.DeleteMethod), fmt.Sprintf("DeleteMethod is %q, and must be DELETE, PUT, POST or PATCH", c.DeleteMethod))
	wrong.If(c.Batch && url.uses("doc_id", "rev", "origin", "database", "scope", "collection"), "with Batch, the URL can use only {job_id}")
	wrong.If(c.BatchFormat != "" && !c.Batch, "BatchFormat needs Batch")
	wrong.If(!slices.Contains([]BatchFormat{"", BatchLines, BatchArray}, c.BatchFormat), fmt.Sprintf("BatchFormat is %q, and must be lines or array", c.BatchFormat))
	if c.BatchFormat == "" && c.Secret != "" && c.Encode == nil {
		c.BatchFormat = BatchArray
	}
	wrong.Add(c.login().Check(c.TLS, c.Client))
	wrong.If(c.Timeout < 0, "Timeout cannot be negative")
	wrong.If(!httpx.AreFailures(c.RetryStatuses), "RetryStatuses must be from 400 to 599")

	c.Header, err = httpx.CheckHeader(c.Header)
	c.Timeout = cmp.Or(c.Timeout, 30*time.Second)
	return url, errors.Join(append(wrong, err)...)
}
