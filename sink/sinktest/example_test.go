package sinktest_test

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink/sinktest"
)

// A test passes a function that returns such a target to Run.
func ExampleTarget() {
	var docs sync.Map
	target := sinktest.Target{
		Sink: couchflow.SinkFunc(func(ctx context.Context, b couchflow.Batch) error {
			for _, c := range b.Changes {
				if c.Op == couchflow.Upsert {
					docs.Store(c.Key(), slices.Clone(c.Doc))
				} else {
					docs.Delete(c.Key())
				}
			}
			return ctx.Err()
		}),
		Lookup: func(_ context.Context, key couchflow.DocKey) (json.RawMessage, error) {
			stored, _ := docs.Load(key)
			doc, _ := stored.(json.RawMessage)
			return doc, nil
		},
		SeparatesOrigins: true,
	}
	err := target.Sink.Write(context.Background(), couchflow.Batch{Changes: []couchflow.Change{{Origin: "shop", ID: "order:1", Rev: "1-a", Doc: []byte(`{"total":19.95}`)}}})
	doc, _ := target.Lookup(context.Background(), couchflow.DocKey{Origin: "shop", ID: "order:1"})
	fmt.Println(string(doc), err)
	// Output: {"total":19.95} <nil>
}
