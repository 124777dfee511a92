package couchflow_test

import (
	"context"
	"fmt"
	"log"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// One job follows a database for each user. A database that fails holds up no other.
func ExamplePipeline_Origins() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	_, _ = server.DB("user-ann").Put("note:1", `{"text":"milk"}`)
	_, _ = server.DB("user-bob").Put("note:1", `{"text":7}`)

	source, err := couch.NewMulti(couch.MultiConfig{Config: couch.Config{URL: server.URL()}, Databases: []string{"user-*"}})
	if err != nil {
		log.Print(err)
		return
	}
	pipeline, err := couchflow.New("notes",
		couchflow.WithSource(source),
		couchflow.WithCheckpoints(checkpoint.NewMemory()),
		couchflow.WithSink(couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
			var failed couchflow.BatchError
			for i, c := range b.Changes {
				if c.Origin == "user-bob" {
					failed.Add(i, couchflow.Reject(fmt.Errorf("the text of %s is no string", c.ID)))
				}
			}
			return failed.Err()
		})),
	)
	if err != nil {
		log.Print(err)
		return
	}
	ctx := context.Background()
	fmt.Println(pipeline.CatchUp(ctx))

	origins, err := pipeline.Origins(ctx, couchflow.OriginQuery{})
	if err != nil {
		log.Print(err)
		return
	}
	for _, o := range origins {
		fmt.Println(o.Origin, o.State)
	}
	// Output:
	// couchflow: job "notes": source: the database "user-bob" is failing: sink: document "note:1": the text of note:1 is no string
	// user-ann current
	// user-bob failing
}
