package jobs

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/rawjson"
	"github.com/couchflow/couchflow/internal/encoding/settings"
)

const (
	maxBodyBytes = 1 << 20
	// maxMembers allows for a table with as many columns as PostgreSQL does. The time to
	// check an object grows with the square of its members.
	maxMembers = 2000
)

// The codes that only the API gives.
const (
	codeUnauthorized     code = "unauthorized"
	codeForbidden        code = "forbidden"
	codeMethodNotAllowed code = "method_not_allowed"
	codeTooLarge         code = "too_large"
	codeSourceFailed     code = "source_failed"
)

// httpStatuses has the status of each code that is not a 409 Conflict.
var httpStatuses = map[code]int{
	codeInvalid:          http.StatusBadRequest,
	codeUnauthorized:     http.StatusUnauthorized,
	codeForbidden:        http.StatusForbidden,
	codeNotFound:         http.StatusNotFound,
	codeMethodNotAllowed: http.StatusMethodNotAllowed,
	codeTooLarge:         http.StatusRequestEntityTooLarge,
	codeSourceFailed:     http.StatusBadGateway,
	codeProposalFailed:   http.StatusBadGateway,
	codeUnavailable:      http.StatusServiceUnavailable,
}

// HandlerConfig says who may use the API. With neither a Token nor Authorize, the API serves only
// callers on this machine, who name it as localhost or by a loopback address, and use no proxy.
type HandlerConfig struct {
	// Token must be sent as "Authorization: Bearer TOKEN".
	Token string
	// Authorize admits a request by returning nil. With a Token too, either will do.
	Authorize func(*http.Request) error
	// Metrics, if it is set, serves /_metrics. It can also be served alone.
	Metrics http.Handler
	// Dashboard, if it is set, serves / and /ui/; package dashboard has ours. With a Token, those
	// paths are open to anyone, so that the page can ask for the token, and must hold no data.
	Dashboard http.Handler
}

// Handler returns the control API. To mount it under a prefix, use [http.StripPrefix].
// Whoever may use the API can make the process connect anywhere, but cannot read its secrets.
func (m *Manager) Handler(cfg HandlerConfig) http.Handler {
	h := &handler{manager: m, cfg: cfg, mux: http.NewServeMux(), methods: map[string][]string{}}
	h.addRoutes()
	h.handle("/", func(*request) (any, error) { return nil, refuse(codeNotFound, "there is no such route") })
	for pattern, methods := range h.methods {
		if pattern == "/api/dlq/replay" || pattern == "/api/dlq/discard" { // Without a method, they would be ambiguous with /api/dlq/{id}.
			continue
		}
		h.handle(pattern, func(req *request) (any, error) {
			req.w.Header().Set("Allow", strings.Join(methods, ", "))
			return nil, refuse(codeMethodNotAllowed, "the route has no %s", req.Method)
		})
	}
	return h
}

type handler struct {
	manager *Manager
	cfg     HandlerConfig
	mux     *http.ServeMux
	methods map[string][]string // by pattern
}

// A request is one call of the API.
type request struct {
	*http.Request
	w       http.ResponseWriter
	manager *Manager
	// reconciler is set for the routes under /api.
	reconciler *reconciler
	// status is the HTTP status of a success. The default is 200.
	status int
}

type object = map[string]any

// An endpoint returns the body of its reply, or nil if it has written the reply itself.
type endpoint func(*request) (any, error)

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
		r.URL.Path, _ = url.PathUnescape(clean) // The path was escaped just now.
	}
	isPage := h.cfg.Dashboard != nil && (r.URL.Path == "/" || strings.HasPrefix(r.URL.EscapedPath(), "/ui/"))
	if isOpen := r.URL.Path == "/_status" || isPage && h.cfg.Token != ""; !isOpen {
		if err := h.admit(w, r); err != nil {
			h.replyWithError(w, r, err)
			return
		}
	}
	if isPage {
		h.cfg.Dashboard.ServeHTTP(w, r)
	} else {
		h.mux.ServeHTTP(w, r)
	}
}

// route adds a route, which is given as "METHOD /pattern". The routes under /api need the manager to run.
func (h *handler) route(route string, serve endpoint) {
	method, pattern, _ := strings.Cut(route, " ")
	h.methods[pattern] = append(h.methods[pattern], method)
	h.handle(route, func(req *request) (any, error) {
		if !strings.HasPrefix(pattern, "/api/") {
			return serve(req)
		}
		var err error
		if req.reconciler, err = h.manager.running(req.Context()); err != nil {
			return nil, err
		}
		if req.reconciler.cluster.isGuest() && method == http.MethodGet { // A report must not create the state.
			req.Request = req.WithContext(h.manager.builder.dryRunContext(req.Context()))
		}
		if idOrName := req.PathValue("job_id"); idOrName != "" {
			req.SetPathValue("job_id", req.plan().idOf(idOrName))
		}
		return serve(req)
	})
}

func (h *handler) handle(pattern string, serve endpoint) {
	h.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		req := &request{Request: r, w: w, manager: h.manager, status: http.StatusOK}
		body, err := serve(req)
		if err == nil && body != nil {
			err = writeJSON(w, req.status, body)
		}
		if err != nil {
			h.replyWithError(w, r, err)
		}
	})
}

func (h *handler) replyWithError(w http.ResponseWriter, r *http.Request, err error) {
	body := object{"error": err.Error()}
	if id := r.PathValue("job_id"); id != "" {
		body["job_id"] = id
	}
	code := codeOf(err)
	if problems, ok := errors.AsType[settings.ValidationErrors](err); ok && code == "" {
		code = codeInvalid
		body["mistakes"] = problems
	} else if errors.Is(err, ErrNotFound) {
		code = codeNotFound
	}
	status := cmp.Or(httpStatuses[code], http.StatusConflict)
	if code == "" {
		code = "error"
		status = http.StatusInternalServerError
		h.manager.builder.env.Logger.ErrorContext(r.Context(), "a request failed", "route", r.Pattern, "error", err)
	}
	body["status"] = code
	_ = writeJSON(w, status, body) // Strings always encode.
}

// writeJSON writes nothing if it returns an error.
func writeJSON(w http.ResponseWriter, status int, body any) error {
	text, err := rawjson.Marshal(body)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = io.WriteString(w, text+"\n") // A caller that has gone cannot be told.
	return nil
}

func (req *request) plan() *plan { return req.manager.registry.current() }

// jobID returns the ID of the job in the request's path.
func (req *request) jobID() string { return req.PathValue("job_id") }

func (req *request) readBody() ([]byte, error) {
	data, err := io.ReadAll(http.MaxBytesReader(req.w, req.Body, maxBodyBytes))
	if _, isTooLarge := errors.AsType[*http.MaxBytesError](err); isTooLarge {
		return nil, refuse(codeTooLarge, "the body is larger than 1 MiB")
	}
	if err != nil {
		return nil, invalid("the body could not be read: %w", err)
	}
	return data, nil
}

// readObject returns the request's body, which must be a JSON object.
func (req *request) readObject() (*settings.Node, error) {
	data, err := req.readBody()
	if err != nil {
		return nil, err
	}
	return parseObject(data)
}

// readOptionalObject is readObject for a route whose body may be empty.
func (req *request) readOptionalObject() (*settings.Node, error) {
	data, err := req.readBody()
	if err != nil {
		return nil, err
	}
	if len(bytes.TrimSpace(data)) == 0 {
		return emptyObject(), nil
	}
	return parseObject(data)
}

func parseObject(data []byte) (*settings.Node, error) {
	body, err := settings.Parse("", data)
	switch {
	case err != nil:
		return nil, invalid("%w", err)
	case body.Kind != '{':
		return nil, invalid("the body must be a JSON object")
	case hasHugeObject(body):
		return nil, errHugeObject
	}
	var reader settings.Reader
	reader.CheckKeys(body)
	return body, reader.Err()
}

// readObjectWithID is readObject for a PUT, whose body may repeat the ID in the path.
func (req *request) readObjectWithID(id string) (*settings.Node, error) {
	body, err := req.readObject()
	if err != nil {
		return nil, err
	}
	if given := body.Get("id"); given.Given() && given.Text != id {
		return nil, invalid("the body has another id than the path")
	}
	return body, nil
}

var errHugeObject = invalid("an object has more than %d members", maxMembers)

func hasHugeObject(node *settings.Node) bool {
	return node.Kind == '{' && len(node.Children) > maxMembers || slices.ContainsFunc(node.Children, hasHugeObject)
}
