package couchtest

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"strings"
)

// An apiError is an error as the server reports it.
type apiError struct {
	status int
	Code   string `json:"error"`
	Reason string `json:"reason"`
}

func (e *apiError) Error() string { return "couchtest: " + e.Code + ": " + e.Reason }

var errNoDatabase = notFound("Database does not exist.")

func badRequest(reason string) error { return &apiError{http.StatusBadRequest, "bad_request", reason} }

func notFound(reason string) error { return &apiError{http.StatusNotFound, "not_found", reason} }

func conflict() error { return &apiError{http.StatusConflict, "conflict", "Document update conflict."} }

func unauthorized() error {
	return &apiError{http.StatusUnauthorized, "unauthorized", "Name or password is incorrect."}
}

func apiErrorOf(err error) *apiError {
	if r, ok := errors.AsType[*apiError](err); ok {
		return r
	}
	return &apiError{http.StatusBadRequest, "bad_request", err.Error()}
}

type object = map[string]any

// A call is one request, with what the router has found out about it.
type call struct {
	w http.ResponseWriter
	*http.Request
	server   *Server
	admin    bool
	database *database
	db       *DB
	user     string // empty for an account that sees everything
}

func (s *Server) newCall(w http.ResponseWriter, r *http.Request) *call {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Server", s.product()+"/couchtest")
	return &call{w: w, Request: r, server: s}
}

func (c *call) replyError(err error) { _ = c.reply(apiErrorOf(err).status, apiErrorOf(err)) }

// asks reports whether a query parameter is "true".
func (c *call) asks(option string) bool { return c.URL.Query().Get(option) == "true" }

func (c *call) decode(body any) error { return json.NewDecoder(c.Body).Decode(body) }

// reply sends a JSON reply. It always returns nil, for a handler to return, since a client that
// has gone cannot be told of an error.
func (c *call) reply(status int, body any) error {
	c.w.WriteHeader(status)
	_, _ = c.w.Write(append(encode(body), '\n'))
	return nil
}

// encode returns the JSON of a value. It panics if the value cannot be encoded.
func encode(value any) json.RawMessage {
	if raw, ok := value.(json.RawMessage); ok {
		return raw[:len(raw):len(raw)]
	}
	data, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return data
}

func (c *call) documentID() string {
	return cmp.Or(c.pathValue("id"), "_design/"+c.pathValue("design"))
}

// pathValue decodes twice where Sync Gateway does.
func (c *call) pathValue(name string) string {
	value := c.PathValue(name)
	if c.server.is(SyncGateway) && !strings.Contains(strings.ToUpper(c.URL.EscapedPath()), "%2F") {
		value, _ = url.PathUnescape(value)
	}
	return value
}
