// Package couchtest runs an in-memory imitation of CouchDB on a loopback port,
// for tests and demonstrations.
//
// It serves what a pipeline uses, and enough to fill a database: database
// information, the changes feed, documents with conflicts and inline
// attachments, _bulk_docs and _local documents. The tests of package couch run
// against both it and the real server.
package couchtest

import (
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync"
	"time"
)

// Options configure a [Server].
type Options struct {
	// Username and Password, if set, are required of every request.
	Username string
	Password string
}

// A Server is a set of databases. It is safe for concurrent use.
type Server struct {
	opts    Options
	http    *httptest.Server
	closing chan struct{}
	once    sync.Once

	mu        sync.Mutex
	databases map[string]*DB
	instance  int64
}

// NewServer starts a server with no databases. Like httptest.NewServer, it
// panics if it cannot listen.
func NewServer(opts Options) *Server {
	s := &Server{opts: opts, closing: make(chan struct{}), databases: map[string]*DB{}, instance: time.Now().Unix()}
	s.http = httptest.NewServer(s.authenticate(s.routes()))
	return s
}

// URL returns the server's address, with the credentials that it requires.
func (s *Server) URL() string {
	u := url.URL{Scheme: "http", Host: s.http.Listener.Addr().String()}
	if s.opts.Username != "" {
		u.User = url.UserPassword(s.opts.Username, s.opts.Password)
	}
	return u.String()
}

// Close ends the open feeds and stops the server.
func (s *Server) Close() {
	s.once.Do(func() { close(s.closing) })
	s.http.CloseClientConnections()
	s.http.Close()
}

// DB returns the database of that name, creating it if there is none.
func (s *Server) DB(name string) *DB {
	db, _ := s.create(name)
	return db
}

func (s *Server) create(name string) (_ *DB, created bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if db := s.databases[name]; db != nil {
		return db, false
	}
	s.instance++
	s.databases[name] = newDB(s, name, s.instance)
	return s.databases[name], true
}

// Drop deletes a database, if it exists, and ends its open feeds.
func (s *Server) Drop(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if db := s.databases[name]; db != nil {
		close(db.dropped)
		delete(s.databases, name)
	}
}

func (s *Server) authenticate(next http.Handler) http.Handler {
	return handler(func(w http.ResponseWriter, r *http.Request) error {
		username, password, _ := r.BasicAuth()
		if s.opts.Username != "" && (username != s.opts.Username || password != s.opts.Password) {
			return &refusal{http.StatusUnauthorized, "unauthorized", "Name or password is incorrect."}
		}
		next.ServeHTTP(w, r)
		return nil
	})
}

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

func refusalOf(err error) *refusal {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r
	}
	return &refusal{http.StatusBadRequest, "bad_request", err.Error()}
}

type handler func(http.ResponseWriter, *http.Request) error

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	if err := h(w, r); err != nil {
		refused := refusalOf(err)
		_ = reply(w, refused.status, refused)
	}
}

type object = map[string]any

// reply returns nil, for a handler to return: a client that has gone cannot be
// told of an error.
func reply(w http.ResponseWriter, status int, body any) error {
	w.WriteHeader(status)
	_, _ = w.Write(append(encode(body), '\n'))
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
