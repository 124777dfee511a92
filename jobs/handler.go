package jobs

import (
	"context"
	_ "embed" // For the OpenAPI file.
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/encoding/settings"
)

const (
	maxBodyBytes = 1 << 20
	// maxMembers allows for a table with as many columns as PostgreSQL does. The time to
	// check an object grows with the square of it.
	maxMembers = 2000
)

//go:embed openapi.yaml
var openAPI []byte

// HandlerConfig says who may use the API. With neither a Token nor Authorize, only callers on
// this machine may, who name it as localhost or by a loopback address, and use no proxy.
type HandlerConfig struct {
	// Token must be sent as "Authorization: Bearer TOKEN".
	Token string
	// Authorize admits a request by returning nil. With a Token too, either will do.
	Authorize func(*http.Request) error
	// Metrics, if it is set, serves /_metrics. It can also be served alone.
	Metrics http.Handler
	// Dashboard, if it is set, serves / and /ui/; package dashboard has ours. With a Token
	// those are open to anyone, so that the page can ask for it, and must hold no data.
	Dashboard http.Handler
}

// Handler returns the control API. To mount it under a prefix, use [http.StripPrefix].
// Whoever may use it can make the process connect anywhere, but cannot read its secrets.
func (m *Manager) Handler(cfg HandlerConfig) http.Handler {
	h := &handler{m: m, cfg: cfg, mux: http.NewServeMux(), methods: map[string][]string{}}
	h.addRoutes()
	h.mux.Handle("/", h.endpoint(func(*call) (any, error) {
		return nil, refuse(http.StatusNotFound, "not_found", "there is no such route")
	}))
	for pattern := range h.methods {
		if pattern != "/api/dlq/replay" { // It would be ambiguous with /api/dlq/{id}.
			h.mux.Handle(pattern, h.endpoint(func(c *call) (any, error) {
				c.w.Header().Set("Allow", strings.Join(h.methods[pattern], ", "))
				return nil, refuse(http.StatusMethodNotAllowed, "method_not_allowed", "the route has no %s", c.Method)
			}))
		}
	}
	return h
}

type handler struct {
	m        *Manager
	cfg      HandlerConfig
	mux      *http.ServeMux
	methods  map[string][]string // by pattern
	warnOnce sync.Once
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if h.cfg.Dashboard != nil && r.URL.Path == "" { // The page's links are relative to the prefix and its slash.
		requested, _, _ := strings.Cut(r.RequestURI, "?")
		w.Header().Set("Location", "./"+path.Base(requested)+"/")
		w.WriteHeader(http.StatusTemporaryRedirect)
		return
	}
	// The mux would redirect to a clean path, and leave out the prefix.
	if clean := path.Clean("/" + r.URL.EscapedPath()); clean != r.URL.EscapedPath() {
		r = r.Clone(r.Context())
		r.URL.RawPath = clean
		r.URL.Path, _ = url.PathUnescape(clean) // It was escaped just now.
	}
	isPage := h.cfg.Dashboard != nil && (r.URL.Path == "/" || strings.HasPrefix(r.URL.EscapedPath(), "/ui/"))
	if isOpen := r.URL.Path == "/_status" || isPage && h.cfg.Token != ""; !isOpen {
		if err := h.admit(w, r); err != nil {
			h.reply(&call{w: w, Request: r}, nil, err)
			return
		}
	}
	if isPage {
		h.cfg.Dashboard.ServeHTTP(w, r)
	} else {
		h.mux.ServeHTTP(w, r)
	}
}

// A call is one request.
type call struct {
	*http.Request
	w http.ResponseWriter
	// status is that of a success, by default 200.
	status int
}

type object = map[string]any

// An endpoint returns the body of its reply, or none if it has written that itself.
type endpoint func(*call) (any, error)

func (h *handler) route(method, pattern string, serve endpoint) {
	h.methods[pattern] = append(h.methods[pattern], method)
	h.mux.Handle(method+" "+pattern, h.endpoint(func(c *call) (any, error) {
		if isRunning, _ := h.m.mode(); !isRunning && strings.HasPrefix(pattern, "/api/") {
			return nil, errNotRunning
		}
		if strings.HasPrefix(pattern, "/api/") && (strings.Contains(pattern, "/jobs") || strings.Contains(pattern, "/dlq")) {
			_ = h.m.catchUpSoon(c.Context()) // What needs the DB fails by itself, and the states stay in reach.
		}
		if method == http.MethodPost || method == http.MethodPut {
			defer h.warnOnce.Do(func() { h.warnIfExposed(c.Context()) })
		}
		if id := c.PathValue("job_id"); id != "" {
			c.SetPathValue("job_id", h.m.idOf(id))
		}
		return serve(c)
	}))
}

func (h *handler) warnIfExposed(ctx context.Context) {
	if path := h.m.records.Exposed(ctx); path != "" {
		h.m.env.Logger.WarnContext(ctx, "the state holds the secrets that the API is given, and other users can read it; give it the mode 0600", "file", path)
	}
}

func (h *handler) endpoint(serve endpoint) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c := &call{w: w, Request: r, status: http.StatusOK}
		if body, err := serve(c); body != nil || err != nil {
			h.reply(c, body, err)
		}
	})
}

// A refusal is an error that the caller can do something about.
type refusal struct {
	status int
	code   string
	error
}

func (r *refusal) Unwrap() error { return r.error }

func refuse(status int, code, format string, args ...any) error {
	return &refusal{status, code, fmt.Errorf(format, args...)}
}

func invalid(format string, args ...any) error {
	return refuse(http.StatusBadRequest, "invalid", format, args...)
}

func (h *handler) reply(c *call, body any, err error) {
	if err != nil {
		failure := object{"status": "error", "error": err.Error()}
		if id := c.PathValue("job_id"); id != "" {
			failure["job_id"] = id
		}
		if refused, ok := errors.AsType[*refusal](err); ok {
			c.status, failure["status"] = refused.status, refused.code
		} else if mistakes, ok := errors.AsType[settings.Mistakes](err); ok {
			c.status, failure["status"], failure["mistakes"] = http.StatusBadRequest, "invalid", mistakes
		} else if errors.Is(err, ErrNotFound) {
			c.status, failure["status"] = http.StatusNotFound, "not_found"
		} else {
			c.status = http.StatusInternalServerError
			h.m.env.Logger.ErrorContext(c.Context(), "a request failed", "route", c.Pattern, "error", err)
		}
		body = failure
	}
	text, err := rawjson.Marshal(body)
	if err != nil {
		h.reply(c, nil, err)
		return
	}
	c.w.Header().Set("Content-Type", "application/json")
	c.w.WriteHeader(c.status)
	_, _ = io.WriteString(c.w, text+"\n") // A caller that has gone cannot be told.
}

func (c *call) read() ([]byte, error) {
	data, err := io.ReadAll(http.MaxBytesReader(c.w, c.Body, maxBodyBytes))
	if _, isTooLarge := errors.AsType[*http.MaxBytesError](err); isTooLarge {
		return nil, refuse(http.StatusRequestEntityTooLarge, "too_large", "the body is larger than 1 MiB")
	} else if err != nil {
		return nil, invalid("the body could not be read: %w", err)
	}
	return data, nil
}

// body returns the request's, which must be an object.
func (c *call) body() (*settings.Node, error) {
	data, err := c.read()
	if err != nil {
		return nil, err
	}
	n, err := settings.Parse("", data)
	switch {
	case err != nil:
		return nil, invalid("%w", err)
	case n.Kind != '{':
		return nil, invalid("the body must be a JSON object")
	case hasHugeObject(n):
		return nil, errHugeObject
	}
	var r settings.Reader
	r.CheckKeys(n)
	return n, r.Err()
}

var errHugeObject = invalid("an object has more than %d members", maxMembers)

func hasHugeObject(n *settings.Node) bool {
	return n.Kind == '{' && len(n.Children) > maxMembers || slices.ContainsFunc(n.Children, hasHugeObject)
}
