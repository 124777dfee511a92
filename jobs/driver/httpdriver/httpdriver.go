// Package httpdriver makes HTTP servers reachable from config.
package httpdriver

import (
	"cmp"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
	"github.com/couchflow/couchflow/sink/webhook"
)

// New returns the driver of http, an output mode and a destination of attachments.
func New() driver.Driver {
	return driver.Driver{
		Name: "http", OutputType: "http",
		Output:       func() driver.Output { return &output{} },
		Store:        func() driver.Store { return &destination{} },
		Addresses:    addresses(),
		Capabilities: driver.Capabilities{RetryStatuses: true},
		CheckCaveat:  "the output's host answers, but its path and login were not tried, since a request could set something off",
	}
}

type output struct {
	URL             string        `json:"target_url" is:"main,address" doc:"The service's address."`
	URLTemplate     string        `json:"url_template" is:"address" doc:"By default {target_url}/{doc_id}, or with batch_requests {target_url}."`
	Method          string        `json:"write_method" enum:"put,post,patch" doc:"By default PUT if the address has {doc_id}, else POST."`
	DeleteMethod    string        `json:"delete_method" enum:"delete,put,post,patch" doc:"By default DELETE if the address has {doc_id}, else write_method."`
	SendDeleteBody  bool          `json:"send_delete_body" doc:"Send the tombstone with a DELETE."`
	Batch           bool          `json:"batch_requests" is:"main" doc:"Send many changes in each request."`
	BatchFormat     string        `json:"batch_format" enum:"lines,array" doc:"Lines of JSON, or a JSON array. By default lines, or with signing_secret an array."`
	Timeout         time.Duration `json:"request_timeout_seconds" default:"30"`
	FollowRedirects bool          `json:"follow_redirects" doc:"Follow a 307 or 308 within the same host."`
	Auth            blocks.Auth   `json:"target_auth"`
	Secret          string        `json:"signing_secret" is:"secret" doc:"Signs each request in the Standard Webhooks form. At least 24 bytes, in base64."`
	Options         struct {
		Header map[string]string `json:"headers" is:"secret" doc:"Added to each request."`
		Params map[string]string `json:"params" is:"secret" doc:"Added to each query."`
	} `json:"request_options"`
	blocks.TLS

	receivers httpx.Receivers
}

func (o *output) Open(env driver.Env) (couchflow.Sink, error) {
	tlsConfig, tlsErr := o.TLSConfig()
	auth, header, authErr := resolveLogin(env, "target_auth", o.Auth, o.Options.Header)
	address := o.address(env)
	transport, release := blocks.ShareTransport(env, o.TransportKey("webhook", address), httpx.NewWebhookTransport(tlsConfig))
	sink, err := webhook.New(webhook.Config{
		URL: address, Method: o.Method, DeleteMethod: o.DeleteMethod, SendDeleteBody: o.SendDeleteBody,
		Batch: o.Batch, BatchFormat: webhook.BatchFormat(o.BatchFormat),
		Username: auth.Username, Password: auth.Password, Token: auth.Token, Credentials: auth.Credentials,
		Header: header, Secret: o.Secret, Client: &http.Client{Transport: transport},
		FollowRedirects: o.FollowRedirects, Timeout: o.Timeout, RetryStatuses: env.RetryStatuses,
	})
	if err := errors.Join(err, tlsErr, authErr); err != nil {
		return nil, errors.Join(err, release())
	}
	return jobSink{sink, &o.receivers, release}, nil
}

// address returns the webhook's URL. The target's query goes after the path that the template adds.
func (o *output) address(env driver.Env) string {
	target, targetQuery, _ := strings.Cut(o.URL, "?")
	template := cmp.Or(o.URLTemplate, "{target_url}/{doc_id}")
	switch {
	case o.URLTemplate == "" && (o.Batch || target == "" || strings.Contains(o.URL, "{doc_id}")):
		template = "{target_url}"
	case !strings.HasPrefix(template, "{target_url}"):
		env.Ignore("url_template does not start with {target_url}", "target_url")
		target, targetQuery = "", ""
	case strings.HasPrefix(template, "{target_url}/"):
		target = strings.TrimRight(target, "/")
	}
	address, query, _ := strings.Cut(target+strings.TrimPrefix(template, "{target_url}"), "?")
	return withQuery(address, targetQuery, query, encodeParams(o.Options.Params))
}

func encodeParams(params map[string]string) string {
	query := url.Values{}
	for name, value := range params {
		query.Set(name, value)
	}
	return query.Encode()
}

// withQuery adds the parts of a query to an address that has none.
func withQuery(address string, parts ...string) string {
	separator := "?"
	for _, part := range parts {
		if part != "" {
			address += separator + part
			separator = "&"
		}
	}
	return address
}

// resolveLogin returns the login and the headers for the auth block with the given key.
// A session is sent as its cookie, because there is no standard way to log in for one.
func resolveLogin(env driver.Env, key string, auth blocks.Auth, headers map[string]string) (blocks.Login, http.Header, error) {
	ignore := blocks.IgnoreIn(env, key)
	login, err := auth.Resolve(ignore)
	header := http.Header{}
	for name, value := range headers {
		header.Set(name, value)
	}
	if login.Method != "session" {
		return login, header, err
	}
	ignore("a session is sent as its cookie", "username", "password")
	cookie := login.SessionCookie
	if cookie == "" {
		err = driverutil.FieldErrorf("SessionCookie", "it is required for the method session")
	} else if !strings.Contains(strings.TrimRight(cookie, "="), "=") {
		cookie = "SyncGatewaySession=" + cookie
	}
	header.Add("Cookie", cookie)
	return blocks.Login{}, header, err
}
