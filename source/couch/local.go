package couch

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"

	"github.com/couchflow/couchflow/internal/httpx"
)

// GetLocal returns the database's _local document of that name, or nil if there
// is none. With PutLocal, it lets checkpoint.NewLocal keep checkpoints there.
func (s *Source) GetLocal(ctx context.Context, name string) (json.RawMessage, error) {
	var doc json.RawMessage
	err := s.client.call(ctx, request{method: http.MethodGet, path: s.localPath(name)}, &doc)
	if refusal, ok := errors.AsType[*statusError](err); ok && refusal.status == http.StatusNotFound && refusal.Code == "not_found" {
		_, err = s.info(ctx) // A missing database gives the same status.
	}
	return doc, err
}

// PutLocal writes a _local document, which must hold the _rev that GetLocal gave
// for it, if any.
func (s *Source) PutLocal(ctx context.Context, name string, doc json.RawMessage) error {
	err := s.client.call(ctx, request{method: http.MethodPut, path: s.localPath(name), body: doc}, &struct{}{})
	if hasStatus(err, http.StatusConflict) {
		return httpx.Transient(err, nil) // The next attempt reads it again.
	}
	return err
}

func (s *Source) localPath(name string) string { return s.path("_local/" + httpx.Escape(name)) }
