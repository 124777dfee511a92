package couch_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func Example() {
	server := couchtest.NewServer(couchtest.Config{Username: "app", Password: "secret"})
	defer server.Close()
	_, _ = server.DB("shop").Put("order:1", `{"type":"order"}`)
	_, _ = server.DB("shop").Put("visit:1", `{"type":"visit"}`)

	source, err := couch.New(couch.Config{URL: server.URL(), Database: "shop", Selector: []byte(`{"type":"order"}`)})
	if err != nil {
		panic(err)
	}
	show := couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
		for _, c := range b.Changes {
			fmt.Println(c.Origin, c.ID)
		}
		return nil
	})
	pipeline, err := couchflow.New("orders", couchflow.WithSource(source), couchflow.WithSink(show))
	if err == nil {
		err = pipeline.CatchUp(context.Background())
	}
	if err != nil {
		panic(err)
	}
	// Output: shop order:1
}

// A transformer can call GetMany with its own context, and return the error as it is.
func ExampleSource_GetMany() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	db := server.DB("clinic")
	_, _ = db.Put("place:1", `{"type":"place","name":"Kisumu"}`)

	// The filter selects people, and does not limit what GetMany reads.
	source, err := couch.New(couch.Config{URL: db.URL(), Selector: []byte(`{"type":"person"}`)})
	if err != nil {
		panic(err)
	}
	bodies, err := source.GetMany(context.Background(), []string{"place:1", "place:2", "place:1", ""})
	if err != nil {
		panic(err)
	}
	for id, body := range bodies {
		var place struct{ Name string }
		if err := json.Unmarshal(body, &place); err != nil {
			panic(err)
		}
		fmt.Println(id, place.Name)
	}
	// Output: place:1 Kisumu
}

func ExampleSource_GetRevision() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	db := server.DB("clinic")
	_ = db.Replicate(`{"_id":"person:1","_rev":"2-b","phone":"555-0100"}`)
	_ = db.Replicate(`{"_id":"person:1","_rev":"2-a","phone":"555-0199"}`)

	source, err := couch.New(couch.Config{URL: db.URL()})
	if err != nil {
		panic(err)
	}
	showLosers := couchflow.SinkFunc(func(ctx context.Context, b couchflow.Batch) error {
		for _, c := range b.Changes {
			for _, rev := range c.Conflicts {
				body, err := source.GetRevision(ctx, c.ID, rev)
				if errors.Is(err, couch.ErrRevisionNotFound) {
					continue // The conflict has changed, so the document will come again.
				}
				if err != nil {
					return err
				}
				fmt.Printf("%s wins over %s\n", c.Rev, body)
			}
		}
		return nil
	})
	pipeline, err := couchflow.New("conflicts", couchflow.WithSource(source), couchflow.WithSink(showLosers))
	if err == nil {
		err = pipeline.CatchUp(context.Background())
	}
	if err != nil {
		panic(err)
	}
	// Output: 2-b wins over {"_id":"person:1","_rev":"2-a","phone":"555-0199"}
}

// One job follows a database for each user. Each change has its database as its origin.
func ExampleNewMulti() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	for _, name := range []string{"userdb-ann", "userdb-bob", "catalog"} {
		if _, err := server.DB(name).Put("settings", `{"theme": "dark"}`); err != nil {
			panic(err)
		}
	}

	source, err := couch.NewMulti(couch.MultiConfig{
		Config:    couch.Config{URL: server.URL()},
		Databases: []string{"userdb-*"},
	})
	if err != nil {
		panic(err)
	}
	printChanges := couchflow.SinkFunc(func(_ context.Context, b couchflow.Batch) error {
		for _, c := range b.Changes {
			fmt.Println(c.Origin, c.ID)
		}
		return nil
	})
	p, err := couchflow.New("users",
		couchflow.WithSource(source),
		couchflow.WithSink(printChanges),
		couchflow.WithCheckpoints(checkpoint.NewMemory()),
	)
	if err != nil {
		panic(err)
	}
	if err := p.CatchUp(context.Background()); err != nil {
		panic(err)
	}
	// Unordered output:
	// userdb-ann settings
	// userdb-bob settings
}
