package testenv

import (
	"context"
	"encoding/json"
	"strings"

	"github.com/couchflow/couchflow"
)

// Lines collects JSON Lines, and looks documents up in them. It is safe for concurrent use.
type Lines struct{ Buffer }

// Lookup returns the body in the last line about a document, or nil unless that line is an upsert.
func (l *Lines) Lookup(_ context.Context, key couchflow.DocKey) (json.RawMessage, error) {
	var doc json.RawMessage
	for text := range strings.Lines(l.String()) {
		var line struct {
			Op, Origin, ID string
			Doc            json.RawMessage
		}
		if err := json.Unmarshal([]byte(text), &line); err != nil {
			return nil, err
		}
		if line.Origin != key.Origin || line.ID != key.ID {
			continue
		}
		doc = nil
		if line.Op == "upsert" {
			doc = line.Doc
		}
	}
	return doc, nil
}
