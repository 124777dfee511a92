package testenv

import (
	"bytes"
	"context"
	"encoding/json"
	"sync"

	"github.com/couchflow/couchflow"
)

// Lines is a writer of JSON Lines that can look documents up in them.
type Lines struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *Lines) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

// Lookup returns the body in the last line about a document, if that is an upsert.
func (l *Lines) Lookup(_ context.Context, key couchflow.DocKey) (doc json.RawMessage, _ error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for text := range bytes.Lines(l.text.Bytes()) {
		var line struct {
			Op, Origin, ID string
			Doc            json.RawMessage
		}
		switch err := json.Unmarshal(text, &line); {
		case err != nil:
			return nil, err
		case line.Origin != key.Origin || line.ID != key.ID:
		case line.Op == "upsert":
			doc = line.Doc
		default:
			doc = nil
		}
	}
	return doc, nil
}
