package driverutil

import (
	"bytes"
	"context"
	"encoding/json"

	"github.com/couchflow/couchflow"
)

// SampleDocuments returns the bodies of the first live documents of a feed, up to a number and a
// total size. It passes over a document that is larger than that by itself.
func SampleDocuments(ctx context.Context, source couchflow.Source, maxDocs, maxBytes int) (docs []json.RawMessage, _ error) {
	feed, err := source.Open(ctx, couchflow.OpenRequest{FromBeginning: true, PageBytes: min(maxBytes, 4<<20)})
	if err != nil {
		return nil, err
	}
	defer func() { _ = feed.Close() }()
	for page, room := (couchflow.Page{}), maxBytes; !page.CaughtUp; {
		if page, err = feed.Next(ctx); err != nil {
			return nil, err
		}
		for i, c := range page.Changes {
			if c.Op != couchflow.Upsert || page.Rejected[i] != nil || len(c.Doc) > maxBytes {
				continue
			}
			if room -= len(c.Doc); room < 0 {
				return docs, nil
			}
			if docs = append(docs, bytes.Clone(c.Doc)); len(docs) == maxDocs {
				return docs, nil
			}
		}
	}
	return docs, nil
}
