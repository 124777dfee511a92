package couch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/protocol/httpx"
)

// GetLocal returns the keyspace's _local document with the given name, or nil if there
// is none. It is for checkpoint.NewLocal, which keeps checkpoints in such documents.
func (s *Source) GetLocal(ctx context.Context, name string) (doc json.RawMessage, err error) {
	err = s.db.requestLocal(ctx, request{method: http.MethodGet}, name, &doc)
	switch {
	case isMissingDocument(err):
		return nil, nil
	case err == nil && !gjson.GetBytes(doc, "_rev").Exists():
		return nil, notFromServer(errors.New("couch: the reply for a _local document has no _rev"))
	}
	return doc, err
}

// PutLocal writes a _local document. To replace a document, doc must hold the _rev that
// [Source.GetLocal] returned. Like GetLocal, it is for checkpoint.NewLocal.
func (s *Source) PutLocal(ctx context.Context, name string, doc json.RawMessage) error {
	err := s.db.requestLocal(ctx, request{method: http.MethodPut, body: doc}, name, &struct{}{})
	if hasStatus(err, http.StatusConflict) || hasStatus(err, http.StatusNotFound) {
		return couchflow.Transient(err) // The document has changed or expired since it was read.
	}
	return err
}

// requestLocal sends r to the _local document with the given name, and decodes the reply into out.
func (db *database) requestLocal(ctx context.Context, r request, name string, out any) error {
	d, err := db.connect(ctx)
	if err != nil {
		return err
	}
	if !d.hasLocalDocs {
		return couchflow.Fatal(fmt.Errorf("couch: %s has no _local documents; keep checkpoints in a file or a SQL database", d.name))
	}
	r.path = db.path("_local/" + httpx.Escape(name))
	return db.client.readJSON(ctx, r, out)
}

// isMissingDocument looks at the server's reason too, since a missing database has the same status.
func isMissingDocument(err error) bool {
	return hasStatus(err, http.StatusNotFound) && slices.Contains([]string{"missing", "deleted"}, serverError(err).reason)
}
