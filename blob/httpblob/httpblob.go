// Package httpblob keeps objects on an HTTP server, each at the address of its
// key: PUT stores it, HEAD describes it, GET reads it and DELETE removes it.
//
// The server must store a body durably before it answers, and discard a body that is
// truncated. Metadata travels in X-Meta-* headers.
//
// A 404 to a DELETE may come from a proxy whose backend is down. The store checks it with
// OPTIONS, HEAD and a second DELETE, which a server avoids by answering 204 or 410.
package httpblob

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/auth"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
	"github.com/couchflow/couchflow/internal/protocol/httpauth"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

const (
	metadataPrefix = "X-Meta-"
	// maxBuffered is how many bytes of a body are buffered, to learn its length.
	maxBuffered = 1 << 20
)

// Config says where and how to send. Only URL is required.
type Config struct {
	// URL is the address under which keys go, such as "https://example.com/files".
	// It may have a username, a password and a query, which no error or address shows.
	URL string
	// PublicURL replaces URL in the addresses of objects, as for a CDN.
	PublicURL string
	// Method is the method of uploads: PUT, the default, or POST.
	Method string
	// Header is added to each request.
	Header http.Header

	// Username and Password take precedence over those in URL.
	Username, Password string
	// Token supplies a bearer token. It is called for each request, and once more
	// after a 401.
	Token func(ctx context.Context) (string, error)
	// Credentials supplies a token or a password that expires, in place of Username,
	// Password and Token. See package [auth].
	Credentials auth.Provider

	// TLS holds a private CA or a client certificate.
	TLS *tls.Config
	// Client makes the requests, and Close leaves it alone. No redirect is followed.
	Client *http.Client
}

// A Store is one base URL. It is safe for concurrent use.
type Store struct {
	cfg         Config
	name        string
	root, query string
	client      *http.Client
	transport   *http.Transport // nil if there is a Config.Client
	receivers   httpx.Receivers
}

var _ interface {
	blob.Store
	blob.Getter
	blob.WholeBodyStore
	couchflow.Checker
} = (*Store)(nil)

// New returns a store for cfg, or all the validation errors of cfg. It does not connect.
func New(cfg Config) (*Store, error) {
	var v driverutil.Validator
	u, err := httpx.ParseURL(cfg.URL)
	if err != nil {
		v.Add("URL", err)
		u = &url.URL{}
	}
	password, _ := u.User.Password()
	cfg.Username = cmp.Or(cfg.Username, u.User.Username())
	cfg.Password = cmp.Or(cfg.Password, password)
	cfg.Method = cmp.Or(strings.ToUpper(cfg.Method), http.MethodPut)
	cfg.Header, err = httpx.CheckHeader(cfg.Header)
	v.Add("Header", err)
	v.Add("PublicURL", blobkit.CheckEndpoint(cfg.PublicURL))
	v.Refuse(strings.ContainsAny(cfg.URL, "{}"), "URL", "it cannot have placeholders; they go in the key template")
	v.Refuse(cfg.Method != http.MethodPut && cfg.Method != http.MethodPost, "Method", "it must be PUT or POST")
	login := httpauth.Config{Username: cfg.Username, Password: cfg.Password, Token: cfg.Token, Credentials: cfg.Credentials}
	v.Join(login.Check(cfg.TLS, cfg.Client))
	if err := v.Err("httpblob"); err != nil {
		return nil, err
	}
	origin := u.Scheme + "://" + u.Host
	root := origin + strings.TrimRight(u.EscapedPath(), "/") + "/"
	s := &Store{cfg: cfg, name: "httpblob: " + origin, root: root, query: u.RawQuery}
	base := cfg.Client
	if base == nil {
		s.transport = httpx.NewUploadTransport(cfg.TLS)
		base = &http.Client{Transport: s.transport}
	}
	s.client = httpauth.Client(httpx.WithoutRedirects(httpx.WithTraceContext(base)), login.Source())
	return s, nil
}

// Provider returns "http".
func (s *Store) Provider() string { return "http" }

// WantsWholeBodies returns true, since a server may keep a truncated body, or
// refuse a body of unknown length.
func (s *Store) WantsWholeBodies() bool { return true }

// Put implements [blob.Store]. It sends a body in chunks if it has over 1 MiB and its size is unknown.
func (s *Store) Put(ctx context.Context, o blob.Object) error {
	return blobkit.Do(s.name, "put", o.Key, func() error {
		contentType, metadata, err := blobkit.Headers(o, nil, blobkit.AllowHyphens)
		if err != nil {
			return err
		}
		body := blobkit.NewBody(ctx, o)
		first, last, err := body.ReadPart(nil, maxBuffered)
		if err != nil {
			return err
		}
		req, err := s.newRequest(ctx, s.cfg.Method, o.Key, bytes.NewReader(first))
		if err != nil {
			return err
		}
		req.Header.Set("Content-Type", contentType)
		for name, value := range metadata {
			req.Header.Set(metadataPrefix+name, value)
		}
		if last {
			return s.upload(req, o.Key)
		}
		return s.stream(req, o, io.MultiReader(bytes.NewReader(first), body), body)
	})
}

// stream uploads a large body. It reads the content on the caller's goroutine, since
// the transport may go on reading a body after an early reply.
func (s *Store) stream(req *http.Request, o blob.Object, content io.Reader, body *blobkit.Body) error {
	reader, writer := io.Pipe()
	defer func() { _ = writer.CloseWithError(io.ErrUnexpectedEOF) }() // In case the body panics.
	req.Body = reader
	req.GetBody = nil
	req.ContentLength = o.Size
	if o.Size <= 0 {
		req.ContentLength = -1
	}
	replied := make(chan error, 1)
	go func() {
		err := driverutil.CallRecovering(req.Context(), func() error { return s.upload(req, o.Key) })
		_ = reader.Close()
		replied <- err
	}()
	_, copyErr := io.Copy(writer, content)
	_ = writer.CloseWithError(copyErr)
	replyErr := <-replied
	switch {
	case body.Err() != nil:
		return body.Err()
	case replyErr == nil && copyErr != nil:
		return blobkit.ClassifyNoReply(req.Context(), errors.New("the server answered before it had the whole body"))
	}
	return replyErr
}

// upload makes the request that stores an object.
func (s *Store) upload(req *http.Request, key string) error {
	receiver := s.receivers.For(req.Context(), s.root)
	resp, err := receiver.Write(req.Context(), key, func() (httpx.Reply, error) { return s.do(req) })
	return classify(resp, err)
}

// Stat implements [blob.Store]. The size is -1 if the server does not state it.
func (s *Store) Stat(ctx context.Context, key string) (blob.Info, error) {
	return blobkit.Get(s.name, "stat", key, func() (blob.Info, error) {
		header, err := s.head(ctx, key)
		if err != nil {
			return blob.Info{}, err
		}
		return infoOf(header), nil
	})
}

func infoOf(header http.Header) blob.Info {
	info := blob.Info{Size: -1, ContentType: header.Get("Content-Type"), Metadata: map[string]string{}}
	if size, err := strconv.ParseInt(header.Get("Content-Length"), 10, 64); err == nil {
		info.Size = size
	}
	for name, values := range header {
		if name, ok := strings.CutPrefix(name, metadataPrefix); ok {
			info.Metadata[strings.ToLower(name)] = values[0]
		}
	}
	return info
}

// Get implements [blob.Getter].
func (s *Store) Get(ctx context.Context, key string) (content io.ReadCloser, info blob.Info, err error) {
	err = blobkit.Do(s.name, "get", key, func() error {
		req, err := s.newRequest(ctx, http.MethodGet, key, nil)
		if err != nil {
			return err
		}
		resp, err := s.open(req)
		if err != nil {
			return err
		}
		if resp.StatusCode/100 == 2 {
			content = resp.Body
			info = infoOf(resp.Header)
			return nil
		}
		reply := discardBody(resp)
		if isAbsent(reply) {
			return blob.ErrNotFound
		}
		return classify(reply, nil)
	})
	return content, info, err
}

// Delete implements [blob.Store]. A 410 means success, and so does a 404 once the server is seen
// to be up. While the server answers nothing but 404, Delete fails transiently, for 10 minutes at most.
func (s *Store) Delete(ctx context.Context, key string) error {
	return blobkit.Do(s.name, "delete", key, func() error {
		send := func(method, key string) (httpx.Reply, error) { return s.sendWithoutBody(ctx, method, key) }
		resp, err := s.receivers.For(ctx, s.root).Delete(ctx, httpx.Deletion{
			Name:     key,
			LogAttrs: []any{"store", s.name},
			Delete:   func() (httpx.Reply, error) { return send(http.MethodDelete, key) },
			Options:  func() (httpx.Reply, error) { return send(http.MethodOptions, key) },
			Head:     func(other string) (httpx.Reply, error) { return send(http.MethodHead, other) },
		})
		if err == nil && isAbsent(resp) {
			return nil
		}
		return classify(resp, err)
	})
}

// URL implements [blob.Store].
func (s *Store) URL(_ context.Context, key string) (string, error) {
	return blobkit.Get(s.name, "address", key, func() (string, error) {
		return strings.TrimRight(cmp.Or(s.cfg.PublicURL, s.root), "/") + "/" + blobkit.EscapeKey(key), nil
	})
}

// Version tells the object sink and package attach where the objects are, so that a pipeline
// notices a move. It covers PublicURL, and URL without its login and query.
func (s *Store) Version() string {
	return fmt.Sprintf("httpblob %q %q", s.root, strings.TrimRight(s.cfg.PublicURL, "/"))
}

// Check sends a HEAD for the base URL. Many servers refuse to list a directory, so it fails only
// for a failed login or a transient failure.
func (s *Store) Check(ctx context.Context) error {
	_, err := s.head(ctx, "")
	reason := blobkit.ReasonOf(err)
	if err == nil || errors.Is(err, blob.ErrNotFound) || reason == blob.ReasonAccessDenied || reason == blob.ReasonClientError {
		return nil
	}
	return fmt.Errorf("%s: %w", s.name, err)
}

// Close closes the idle connections, unless Config.Client was given.
func (s *Store) Close() error {
	if s.transport != nil {
		s.transport.CloseIdleConnections()
	}
	return nil
}
