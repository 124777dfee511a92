package couchflow_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/dlq"
	"github.com/couchflow/couchflow/sink/postgres"
	"github.com/couchflow/couchflow/source/couch"
)

// This process reads a third of the users' databases. Two others run the same code with the indexes 1 and 2.
func ExampleWithPart() {
	source, err := couch.NewMulti(couch.MultiConfig{Config: couch.Config{URL: os.Getenv("COUCH_URL")}, Databases: []string{"userdb-*"}})
	if err != nil {
		log.Print(err)
		return
	}
	sink, err := postgres.New(postgres.Config{URL: os.Getenv("DATABASE_URL"), KeyByOrigin: true})
	if err != nil {
		log.Print(err)
		return
	}
	defer func() { _ = sink.Close() }()
	store := checkpoint.NewSQL(sink.DB())
	pipeline, err := couchflow.New("users",
		couchflow.WithSource(source),
		couchflow.WithSink(sink),
		couchflow.WithCheckpoints(store),
		couchflow.WithDLQ(dlq.NewSQL(sink.DB())),
		couchflow.WithLease(store, 15*time.Second),
		couchflow.WithPart(0, 3),
	)
	if err != nil {
		log.Print(err)
		return
	}
	log.Print(pipeline.Run(context.Background()))
}

func ExamplePartOf() {
	index := couchflow.PartOf("userdb-616e6e", 3)
	fmt.Println("part", index, "reads it under the lease", couchflow.PartName("users", index))
	// Output: part 0 reads it under the lease users
}
