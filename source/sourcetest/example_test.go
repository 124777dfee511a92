package sourcetest_test

import (
	"context"
	"fmt"
	"log"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/source"
	"github.com/couchflow/couchflow/source/sourcetest"
)

// A test passes a function that returns such a target to Run.
func ExampleTarget() {
	slice := source.FromSlice([]couchflow.Change{})
	target := sourcetest.Target{
		Source: slice,
		Write: func(_ context.Context, changes []couchflow.Change) error {
			for _, c := range changes {
				if err := slice.Add(c); err != nil {
					return err
				}
			}
			return nil
		},
	}

	ctx := context.Background()
	if err := target.Write(ctx, []couchflow.Change{{ID: "order:1", Doc: []byte(`{"_id":"order:1"}`)}}); err != nil {
		log.Fatal(err)
	}
	feed, err := target.Source.Open(ctx, couchflow.OpenRequest{})
	if err != nil {
		log.Fatal(err)
	}
	page, err := feed.Next(ctx)
	fmt.Println(page.Changes[0].ID, page.CaughtUp, err, feed.Close())
	// Output: order:1 true <nil> <nil>
}
