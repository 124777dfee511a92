package mapping_test

import (
	"encoding/json"
	"fmt"
	"log"

	"github.com/couchflow/couchflow/process/mapping"
)

func ExampleInfer() {
	mappings, err := mapping.Infer([]json.RawMessage{
		[]byte(`{"_id":"p1","type":"person","name":"Ann","seen":"2026-03-01T22:30:00-05:00"}`),
		[]byte(`{"_id":"r1","type":"report","form":"pregnancy","fields":{"weeks":12}}`),
		[]byte(`{"_id":"r2","type":"report","form":"delivery","fields":{"place":"home"}}`),
	}, mapping.InferOptions{})
	if err != nil {
		log.Fatal(err)
	}
	// Marshal makes a file of the mappings, and Compile a Set for a SQL sink.
	for _, m := range mappings {
		for _, table := range m.Tables {
			var names []string
			for _, column := range table.Columns {
				names = append(names, column.Name)
			}
			fmt.Println(table.Name, names)
		}
	}
	// Output:
	// person [doc_id doc_rev name seen seen_offset type extra]
	// report [doc_id doc_rev form type extra]
	// report_delivery [doc_id place extra]
	// report_pregnancy [doc_id weeks extra]
	// other_documents [doc_id doc_rev extra]
}

func ExampleExtend() {
	mappings := []mapping.Mapping{{Tables: []mapping.Table{{
		Name: "people", PrimaryKey: []string{"id"},
		Columns: []mapping.Column{
			{Name: "id", Path: "$._id"},
			{Name: "email_hash", Path: "$.email", Transform: "sha256()"},
			{Name: "extra", Path: "$", Overflow: true, Except: []string{"$.password"}},
		},
	}}}}
	mappings, err := mapping.Extend(mappings, []json.RawMessage{
		[]byte(`{"_id":"p1","email":"ann@example.com","password":"secret","born":"2000-02-01"}`),
	})
	if err != nil {
		log.Fatal(err)
	}
	for _, column := range mappings[0].Tables[0].Columns[3:] {
		fmt.Println(column.Name, column.Path, column.Type)
	}
	// Output: born $.born date
}
