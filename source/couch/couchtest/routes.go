package couchtest

import (
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"strconv"
	"strings"
)

func (s *Server) routes() http.Handler {
	mux := http.NewServeMux()
	inDB := func(pattern string, serve func(*DB, http.ResponseWriter, *http.Request) error) {
		mux.Handle(pattern, handler(func(w http.ResponseWriter, r *http.Request) error {
			s.mu.Lock()
			db := s.databases[r.PathValue("db")]
			s.mu.Unlock()
			if db == nil {
				return notFound("Database does not exist.")
			}
			return serve(db, w, r)
		}))
	}
	mux.Handle("GET /{$}", handler(func(w http.ResponseWriter, _ *http.Request) error {
		return reply(w, http.StatusOK, object{"couchdb": "Welcome", "version": "3.3.1", "vendor": object{"name": "couchtest"}})
	}))
	for _, database := range []string{"/{db}", "/{db}/{$}"} {
		mux.Handle("PUT "+database, handler(s.serveCreate))
		inDB("GET "+database, (*DB).serveInfo)
		inDB("DELETE "+database, (*DB).serveDrop)
	}
	inDB("GET /{db}/_changes", (*DB).serveChanges)
	inDB("POST /{db}/_changes", (*DB).serveChanges)
	inDB("POST /{db}/_bulk_docs", (*DB).serveBulkDocs)
	inDB("GET /{db}/_local/{id}", (*DB).serveGetLocal)
	inDB("PUT /{db}/_local/{id}", (*DB).servePutLocal)
	for _, document := range []string{"/{db}/{id}", "/{db}/_design/{design}"} {
		inDB("GET "+document, (*DB).serveGet)
		inDB("PUT "+document, (*DB).servePut)
		inDB("DELETE "+document, (*DB).serveDelete)
	}
	return plusIsSpace(mux)
}

// plusIsSpace reads a + in a path as CouchDB does.
func plusIsSpace(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if escaped := r.URL.EscapedPath(); strings.Contains(escaped, "+") {
			if u, err := r.URL.Parse(strings.ReplaceAll(escaped, "+", "%20")); err == nil {
				r.URL.Path, r.URL.RawPath = u.Path, u.RawPath
			}
		}
		next.ServeHTTP(w, r)
	})
}

func (s *Server) serveCreate(w http.ResponseWriter, r *http.Request) error {
	if _, created := s.create(r.PathValue("db")); !created {
		return &refusal{http.StatusPreconditionFailed, "file_exists", "The database already exists."}
	}
	return reply(w, http.StatusCreated, object{"ok": true})
}

func (db *DB) serveDrop(w http.ResponseWriter, _ *http.Request) error {
	db.server.Drop(db.name)
	return reply(w, http.StatusOK, object{"ok": true})
}

func (db *DB) serveInfo(w http.ResponseWriter, _ *http.Request) error {
	db.mu.Lock()
	updates := len(db.log)
	db.mu.Unlock()
	return reply(w, http.StatusOK, object{
		"db_name":             db.name,
		"update_seq":          db.formatSeq(updates),
		"instance_start_time": strconv.FormatInt(db.instance, 10),
		"cluster":             object{"q": 1, "n": 1, "w": 1, "r": 1},
	})
}

func documentID(r *http.Request) string {
	return cmp.Or(r.PathValue("id"), "_design/"+r.PathValue("design"))
}

func (db *DB) serveGet(w http.ResponseWriter, r *http.Request) error {
	doc, err := db.Get(documentID(r))
	if err != nil {
		return err
	}
	return reply(w, http.StatusOK, doc)
}

func (db *DB) servePut(w http.ResponseWriter, r *http.Request) error {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return err
	}
	e, err := parseEdit(body)
	if err != nil {
		return err
	}
	e.id, e.rev = documentID(r), cmp.Or(e.rev, r.URL.Query().Get("rev"))
	return db.serveEdit(w, http.StatusCreated, e)
}

func (db *DB) serveDelete(w http.ResponseWriter, r *http.Request) error {
	if _, err := db.Get(documentID(r)); err != nil {
		return err
	}
	return db.serveEdit(w, http.StatusOK, edit{id: documentID(r), rev: r.URL.Query().Get("rev"), deleted: true})
}

func (db *DB) serveEdit(w http.ResponseWriter, status int, e edit) error {
	rev, err := db.apply(e)
	if err != nil {
		return err
	}
	return reply(w, status, object{"ok": true, "id": e.id, "rev": rev})
}

func (db *DB) serveBulkDocs(w http.ResponseWriter, r *http.Request) error {
	request := struct {
		Docs     []json.RawMessage `json:"docs"`
		NewEdits bool              `json:"new_edits"`
	}{NewEdits: true}
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
		return err
	}
	results := []object{}
	for _, body := range request.Docs {
		e, err := parseEdit(body)
		if err != nil {
			return err
		}
		e.replicated = !request.NewEdits
		if rev, err := db.apply(e); err != nil {
			refused := refusalOf(err)
			results = append(results, object{"id": e.id, "error": refused.Code, "reason": refused.Reason})
		} else if request.NewEdits {
			results = append(results, object{"ok": true, "id": e.id, "rev": rev})
		}
	}
	return reply(w, http.StatusCreated, results)
}

func (db *DB) serveGetLocal(w http.ResponseWriter, r *http.Request) error {
	db.mu.Lock()
	doc := db.local[r.PathValue("id")]
	db.mu.Unlock()
	if doc == nil {
		return notFound("missing")
	}
	return reply(w, http.StatusOK, doc.body)
}

// servePutLocal checks no revision, as in CouchDB.
func (db *DB) servePutLocal(w http.ResponseWriter, r *http.Request) error {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return err
	}
	e, err := parseEdit(body)
	if err != nil {
		return err
	}
	writes, _ := strconv.Atoi(strings.TrimPrefix(e.rev, "0-"))
	e.id = "_local/" + r.PathValue("id")
	doc := e.revision("0-"+strconv.Itoa(writes+1), nil)
	db.mu.Lock()
	db.local[r.PathValue("id")] = doc
	db.mu.Unlock()
	return reply(w, http.StatusCreated, object{"ok": true, "id": e.id, "rev": doc.rev})
}
