package couchflow_test

import (
	"context"
	"fmt"
	"log"

	"github.com/tidwall/gjson"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process"
	"github.com/couchflow/couchflow/sink"
	"github.com/couchflow/couchflow/source"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func ExamplePipeline_Sync() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	orders := source.FromSlice([]string{})
	stored := sink.NewMemory()
	pipeline, err := couchflow.New("orders", couchflow.WithSource(orders), couchflow.WithSink(stored))
	if err != nil {
		log.Print(err)
		return
	}
	go func() { _ = pipeline.Run(ctx) }()

	_ = orders.Add(`{"_id":"order:1","total":5}`)
	if err := pipeline.Sync(ctx); err != nil {
		log.Print(err)
		return
	}
	fmt.Printf("%s\n", stored.Doc("order:1"))
	// Output: {"_id":"order:1","total":5}
}

func ExampleStatus_Ready() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	orders := source.FromSlice([]string{`{"_id":"order:1"}`})
	pipeline, err := couchflow.New("orders", couchflow.WithSource(orders), couchflow.WithSink(sink.NewMemory()))
	if err != nil {
		log.Print(err)
		return
	}
	fmt.Println("before Run:", pipeline.Status().Ready())

	go func() { _ = pipeline.Run(ctx) }()
	if err := pipeline.Sync(ctx); err != nil {
		log.Print(err)
		return
	}
	fmt.Println("once it has caught up:", pipeline.Status().Ready())
	// Output:
	// before Run: false
	// once it has caught up: true
}

func ExamplePipeline_Reset() {
	ctx := context.Background()
	orders := source.FromSlice([]string{`{"_id":"order:1"}`, `{"_id":"order:2"}`})
	pipeline, err := couchflow.New("orders", couchflow.WithSource(orders), couchflow.WithSink(sink.NewMemory()))
	if err != nil {
		log.Print(err)
		return
	}
	for _, step := range []func(context.Context) error{pipeline.CatchUp, pipeline.Reset, pipeline.CatchUp} {
		if err := step(ctx); err != nil {
			log.Print(err)
			return
		}
	}
	fmt.Println("changes read:", pipeline.Status().Counts.Read)
	// Output: changes read: 4
}

// This transformer gives each person the name of their place, with one lookup for the whole batch.
func ExampleBatchTransformerFunc() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	db := server.DB("clinic")
	_, _ = db.Put("place:1", `{"type":"place","name":"North"}`)
	_, _ = db.Put("person:1", `{"type":"person","place_id":"place:1"}`)
	clinic, err := couch.New(couch.Config{URL: db.URL()})
	if err != nil {
		log.Print(err)
		return
	}

	addPlaces := func(ctx context.Context, changes []couchflow.Change) error {
		ids := make([]string, len(changes))
		for i, c := range changes {
			ids[i] = gjson.GetBytes(c.Doc, "place_id").Str
		}
		places, err := clinic.GetMany(ctx, ids)
		if err != nil {
			return err // The pipeline tries the batch again.
		}
		var failed couchflow.BatchError
		for i, c := range changes {
			if place, ok := places[ids[i]]; ok {
				changes[i], err = process.Set("place", gjson.GetBytes(place, "name").Str).Transform(ctx, c)
				if err != nil {
					failed.Add(i, err)
				}
			}
		}
		return failed.Err()
	}
	people := sink.NewMemory()
	pipeline, err := couchflow.New("people",
		couchflow.WithSource(clinic),
		couchflow.WithTransformers(process.FilterField("type", "person"), couchflow.BatchTransformerFunc(addPlaces)),
		couchflow.WithSink(people),
	)
	if err == nil {
		err = pipeline.CatchUp(context.Background())
	}
	if err != nil {
		log.Print(err)
		return
	}
	fmt.Println(gjson.GetBytes(people.Doc("person:1"), "place"))
	// Output: North
}
