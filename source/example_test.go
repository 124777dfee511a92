package source_test

import (
	"context"
	"fmt"
	"log"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink"
	"github.com/couchflow/couchflow/source"
)

func ExampleFromSlice() {
	orders := source.FromSlice([]string{
		`{"_id":"order:1","_rev":"1-a","total":19.95}`,
		`{"_id":"order:1","_rev":"2-b","_deleted":true}`,
	})
	memory := sink.NewMemory()
	p, err := couchflow.New("orders", couchflow.WithSource(orders), couchflow.WithSink(memory))
	if err != nil {
		log.Fatal(err)
	}
	if err := p.CatchUp(context.Background()); err != nil {
		log.Fatal(err)
	}
	for _, c := range memory.Changes() {
		fmt.Println(c.Op, c.ID, c.Rev)
	}
	// Output:
	// upsert order:1 1-a
	// delete order:1 2-b
}

// The second run resumes from the checkpoint, and delivers only what was added.
func ExampleSlice_Add() {
	type Order struct {
		ID    string `json:"_id"`
		Items int    `json:"items"`
	}
	orders := source.FromSlice([]Order{{ID: "order:1", Items: 2}})
	memory := sink.NewMemory()
	p, err := couchflow.New("orders", couchflow.WithSource(orders), couchflow.WithSink(memory))
	if err != nil {
		log.Fatal(err)
	}
	if err := p.CatchUp(context.Background()); err != nil {
		log.Fatal(err)
	}

	if err := orders.Add(Order{ID: "order:1", Items: 3}); err != nil {
		log.Fatal(err)
	}
	if err := p.CatchUp(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(memory.Doc("order:1")), "after", len(memory.Changes()), "changes")
	// Output: {"_id":"order:1","items":3} after 2 changes
}
