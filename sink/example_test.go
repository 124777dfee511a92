package sink_test

import (
	"context"
	"fmt"
	"log"
	"sync"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process"
	"github.com/couchflow/couchflow/sink"
	"github.com/couchflow/couchflow/source"
)

type Patient struct {
	Name string `json:"name"`
	Age  int    `json:"age"`
}

func ExampleTyped() {
	patients := sink.Typed(func(_ context.Context, events []sink.Event[Patient]) error {
		for _, e := range events {
			if e.Doc == nil {
				fmt.Println(e.ID, "is gone")
			} else {
				fmt.Println(e.ID, "is", e.Doc.Name, "aged", e.Doc.Age)
			}
		}
		return nil
	})
	p, err := couchflow.New("patients",
		couchflow.WithSource(source.FromSlice([]string{`{"_id":"p1","name":"Amina","age":34}`, `{"_id":"p2","_deleted":true}`})),
		couchflow.WithSink(patients),
	)
	if err != nil {
		log.Fatal(err)
	}
	if err := p.CatchUp(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Unordered output:
	// p1 is Amina aged 34
	// p2 is gone
}

// A cache of the patients in one ward loses a patient who moves to another.
func ExampleMirror() {
	var mu sync.Mutex
	cache := map[string]Patient{}
	save := func(_ context.Context, events []sink.Event[Patient]) error {
		mu.Lock()
		defer mu.Unlock()
		for _, e := range events {
			if e.Doc == nil {
				delete(cache, e.ID)
			} else {
				cache[e.ID] = *e.Doc
			}
		}
		return nil
	}
	p, err := couchflow.New("ward-a",
		couchflow.WithSource(source.FromSlice([]string{
			`{"_id":"p1","name":"Amina","age":34,"ward":"A"}`,
			`{"_id":"p2","name":"Joseph","age":61,"ward":"A"}`,
			`{"_id":"p1","name":"Amina","age":34,"ward":"B"}`,
		})),
		couchflow.WithTransformers(process.FilterField("ward", "A")),
		couchflow.WithSink(sink.Mirror(sink.Typed(save))),
	)
	if err != nil {
		log.Fatal(err)
	}
	if err := p.CatchUp(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println(cache)
	// Output: map[p2:{Joseph 61}]
}

func ExampleNewMemory() {
	memory := sink.NewMemory()
	p, err := couchflow.New("patients",
		couchflow.WithSource(source.FromSlice([]string{
			`{"_id":"p1","age":34,"phone":"555-0100"}`,
			`{"_id":"p2","age":61}`,
			`{"_id":"p2","_deleted":true}`,
		})),
		couchflow.WithTransformers(process.Drop("phone")),
		couchflow.WithSink(memory),
	)
	if err != nil {
		log.Fatal(err)
	}
	if err := p.CatchUp(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(memory.Doc("p1")))
	fmt.Println(len(memory.Docs()), "document after", len(memory.Changes()), "changes")
	// Output:
	// {"_id":"p1","age":34}
	// 1 document after 3 changes
}
