package mapping_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func ExamplePropose() {
	ctx := context.Background()
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	_, putErr := server.DB("people").Put("ann", `{"name": "Ann", "phone": "555-0101"}`)
	folder, folderErr := os.MkdirTemp("", "drift")
	defer func() { _ = os.RemoveAll(folder) }()

	set, parseErr := mapping.Parse("people.json", []byte(`{"tables": [{"name": "people", "primary_key": "doc_id",
		"columns": {"doc_id": "$._id", "name": "$.name", "extra": {"path": "$", "overflow": true}}}]}`))
	config := sqlite.Config{Path: filepath.Join(folder, "people.db"), Mapping: set, CreateTables: true}
	sink, sinkErr := sqlite.New(config)
	source, sourceErr := couch.New(couch.Config{URL: server.DB("people").URL()})
	if err := errors.Join(putErr, folderErr, parseErr, sinkErr, sourceErr); err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()
	pipeline, err := couchflow.New("people", couchflow.WithSource(source), couchflow.WithSink(sink))
	if err != nil {
		panic(err)
	}
	if err := pipeline.CatchUp(ctx); err != nil {
		panic(err)
	}

	drift := pipeline.Status().Copy.Drift
	for _, p := range drift.Paths {
		fmt.Println(p.Table, p.Path, p.Type, p.Count)
	}
	proposal, err := mapping.Propose(ctx, set, source, mapping.ProposeOptions{
		Drift: drift,
		NewSink: func(extended *mapping.Set) (couchflow.Sink, error) {
			config.Mapping = extended
			return sqlite.New(config)
		},
	})
	if err != nil {
		panic(err)
	}
	fmt.Print(proposal.DDL)
	// Output:
	// people $.phone string 1
	// ALTER TABLE "people" ADD "phone" TEXT;
}
