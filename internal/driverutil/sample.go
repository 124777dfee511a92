package driverutil

import (
	"bytes"
	"context"
	"encoding/json"

	"github.com/couchflow/couchflow"
)

// SampleDocuments returns the bodies of the first live documents of a feed, up to a number and a
// total size. It skips a document that is larger than maxBytes.
func SampleDocuments(ctx context.Context, source couchflow.Source, maxDocs, maxBytes int) ([]json.RawMessage, error) {
	feed, err := source.Open(ctx, couchflow.OpenRequest{FromBeginning: true, PageBytes: min(maxBytes, 4<<20)})
	if err != nil {
		return nil, err
	}
	defer func() { _ = feed.Close() }()
	var docs []json.RawMessage
	totalBytes := 0
	for {
		page, err := feed.Next(ctx)
		if err != nil {
			return nil, err
		}
		for i, c := range page.Changes {
			if c.Op != couchflow.Upsert || page.Rejected[i] != nil || len(c.Doc) > maxBytes {
				continue
			}
			totalBytes += len(c.Doc)
			if totalBytes > maxBytes {
				return docs, nil
			}
			docs = append(docs, bytes.Clone(c.Doc))
			if len(docs) == maxDocs {
				return docs, nil
			}
		}
		if page.CaughtUp {
			return docs, nil
		}
	}
}
