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

// GetLocal returns the keyspace's _local document of that name, or nil if there
// is none. With PutLocal, it lets checkpoint.NewLocal keep checkpoints there.
func (s *Source) GetLocal(ctx context.Context, name string) (doc json.RawMessage, err error) {
	err = s.callLocal(ctx, request{method: http.MethodGet}, name, &doc)
	switch {
	case isMissingDocument(err):
		return nil, nil
	case err == nil && !gjson.GetBytes(doc, "_rev").Exists():
		return nil, notFromServer(errors.New("couch: the reply for a _local document has no _rev"))
	}
	return doc, err
}

// PutLocal writes a _local document, which must hold the _rev that GetLocal gave
// for it, if any.
func (s *Source) PutLocal(ctx context.Context, name string, doc json.RawMessage) error {
	err := s.callLocal(ctx, request{method: http.MethodPut, body: doc}, name, &struct{}{})
	if hasStatus(err, http.StatusConflict) || hasStatus(err, http.StatusNotFound) {
		return couchflow.Transient(err) // It changed or expired since it was read.
	}
	return err
}

func (s *Source) callLocal(ctx context.Context, r request, name string, out any) error {
	d, err := s.connect(ctx)
	if err != nil {
		return err
	}
	if !d.keepsLocalDocs {
		return couchflow.Fatal(fmt.Errorf("couch: %s has no _local documents; keep checkpoints in a file or a SQL database", d.name))
	}
	r.path = s.path("_local/" + httpx.Escape(name))
	return s.client.call(ctx, r, out)
}

// isMissingDocument goes by the reason, since a missing database has the same status.
func isMissingDocument(err error) bool {
	return hasStatus(err, http.StatusNotFound) && slices.Contains([]string{"missing", "deleted"}, ownRefusal(err).reason)
}
