package httpdriver

import (
	"errors"
	"net/http"
	"strings"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/httpblob"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

type destination struct {
	URL       string            `json:"url_template" as:"URL KeyTemplate" is:"required,address" doc:"Where each file goes. Placeholders in its path replace key_template; without any, the key is added."`
	PublicURL string            `json:"public_url" is:"main" doc:"Takes the place of the part before the placeholders in links, as for a CDN."`
	Method    string            `json:"method" enum:"put,post" default:"put"`
	Header    map[string]string `json:"headers" is:"secret" doc:"Added to each request."`
	Params    map[string]string `json:"params" is:"secret" doc:"Added to each query, and to no link."`
	Auth      blocks.Auth       `json:"auth"`
	blocks.TLS

	receivers httpx.Receivers
}

// split divides the URL into a base and a key template, at the segment of its first placeholder.
func (d *destination) split() (base, key string) {
	address, query, _ := strings.Cut(d.URL, "?")
	if brace := strings.IndexByte(address, '{'); brace >= 0 && strings.Count(address[:brace], "/") > 2 {
		slash := strings.LastIndexByte(address[:brace], '/')
		address, key = address[:slash], address[slash+1:]
	}
	return withQuery(address, query, encodeParams(d.Params)), key
}

// KeyTemplate implements [driver.Layout].
func (d *destination) KeyTemplate() string {
	_, key := d.split()
	return key
}

func (d *destination) Open(env driver.Env) (blob.Store, error) {
	base, _ := d.split()
	if strings.Contains(base, "{") {
		return nil, driverutil.FieldErrorf("URL", "it can have placeholders only in its path")
	}
	tlsConfig, tlsErr := d.TLSConfig()
	auth, header, authErr := resolveLogin(env, "auth", d.Auth, d.Header)
	transport, release := blocks.ShareTransport(env, d.TransportKey("uploads", base), httpx.NewUploadTransport(tlsConfig))
	store, err := httpblob.New(httpblob.Config{
		URL: base, PublicURL: d.PublicURL, Method: d.Method, Header: header, Client: &http.Client{Transport: transport},
		Username: auth.Username, Password: auth.Password, Token: auth.Token, Credentials: auth.Credentials,
	})
	if err := errors.Join(err, tlsErr, authErr); err != nil {
		return nil, errors.Join(err, release())
	}
	return jobStore{store, &d.receivers, release}, nil
}
