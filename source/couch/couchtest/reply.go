package couchtest

import (
	"encoding/json"
	"errors"
	"net/http"
)

// A refusal is an error as the server reports it.
type refusal struct {
	status int
	Code   string `json:"error"`
	Reason string `json:"reason"`
}

func (r *refusal) Error() string { return "couchtest: " + r.Code + ": " + r.Reason }

func badRequest(reason string) error { return &refusal{http.StatusBadRequest, "bad_request", reason} }

func notFound(reason string) error { return &refusal{http.StatusNotFound, "not_found", reason} }

func conflict() error { return &refusal{http.StatusConflict, "conflict", "Document update conflict."} }

func unauthorized() error {
	return &refusal{http.StatusUnauthorized, "unauthorized", "Name or password is incorrect."}
}

func refusalOf(err error) *refusal {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r
	}
	return &refusal{http.StatusBadRequest, "bad_request", err.Error()}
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
	user     string // empty for those who see everything
}

func (s *Server) newCall(w http.ResponseWriter, r *http.Request) *call {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Server", s.product()+"/couchtest")
	return &call{w: w, Request: r, server: s}
}

func (c *call) refuse(err error) { _ = c.reply(refusalOf(err).status, refusalOf(err)) }

func (c *call) decode(body any) error { return json.NewDecoder(c.Body).Decode(body) }

// reply returns nil, for a handler to return: a client that has gone cannot be
// told of an error.
func (c *call) reply(status int, body any) error {
	c.w.WriteHeader(status)
	_, _ = c.w.Write(append(encode(body), '\n'))
	return nil
}

// encode is for values that are known to encode.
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
