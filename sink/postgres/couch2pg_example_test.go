package postgres_test

import (
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/source/couch"
)

// The job goes on where couch2pg stopped, in the same tables.
func Example_couch2pg() {
	source, err := couch.New(couch.Config{URL: "https://cht.example.org/medic", IncludeDesignDocs: true})
	if err != nil {
		panic(err)
	}
	cfg := postgres.Config{URL: "postgres://app@localhost/cht_sync", Layout: postgres.LayoutCouch2pg, Schema: "v1", Table: "couchdb"}
	sink, err := postgres.New(cfg)
	if err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()

	_, err = couchflow.New("medic", // Then call the pipeline's Run.
		couchflow.WithSource(source), couchflow.WithSink(sink),
		couchflow.WithCheckpoints(checkpoint.NewSQL(sink.DB())), couchflow.WithDLQ(dlq.NewSQL(sink.DB())))
	if err != nil {
		panic(err)
	}
	fmt.Println("the column source will hold", source.Address())
	// Output: the column source will hold cht.example.org/medic
}
