package sinktest_test

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink"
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

// The suite writes only patients to this target.
func ExampleTarget_newDoc() {
	type Patient struct {
		Name string `json:"name"`
		Age  int    `json:"age"`
	}
	var patients sync.Map
	target := sinktest.Target{
		Sink: sink.Typed(func(_ context.Context, events []sink.Event[Patient]) error {
			for _, e := range events {
				if e.Doc == nil {
					patients.Delete(e.Key())
				} else {
					patients.Store(e.Key(), *e.Doc)
				}
			}
			return nil
		}),
		Lookup: func(_ context.Context, key couchflow.DocKey) (json.RawMessage, error) {
			patient, ok := patients.Load(key)
			if !ok {
				return nil, nil
			}
			return json.Marshal(patient)
		},
		NewDoc:           func(n int) any { return Patient{Name: fmt.Sprint("Patient ", n), Age: n % 100} },
		SeparatesOrigins: true,
	}
	body, _ := json.Marshal(target.NewDoc(7))
	err := target.Sink.Write(context.Background(), couchflow.Batch{Changes: []couchflow.Change{{ID: "p7", Doc: body}}})
	doc, _ := target.Lookup(context.Background(), couchflow.DocKey{ID: "p7"})
	fmt.Println(string(doc), err)
	// Output: {"name":"Patient 7","age":7} <nil>
}
