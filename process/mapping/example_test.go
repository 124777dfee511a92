package mapping_test

import (
	"context"
	"fmt"
	"log"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/process/mapping"
)

func ExampleCompile() {
	domain := func(value any, _ ...any) (any, error) {
		address, _ := value.(string)
		_, domain, _ := strings.Cut(address, "@")
		return domain, nil
	}
	set, err := mapping.Compile([]mapping.Mapping{{
		Match: mapping.Match{Field: "type", Value: "order"},
		Tables: []mapping.Table{{
			Name: "orders", PrimaryKey: []string{"id"},
			Columns: []mapping.Column{{Name: "id", Path: "$._id"}, {Name: "domain", Path: "$.email", Transform: "lowercase().domain()"}},
		}, {
			Name: "items", Parent: "orders", SourceArray: "$.items", ForeignKey: []string{"order_id"},
			Columns: []mapping.Column{{Name: "line", Path: "$._key", Type: "integer"}, {Name: "price", Path: "$.price", Transform: "to_decimal(,2)"}},
		}},
	}}, mapping.WithFunc("domain", domain))
	if err != nil {
		log.Fatal(err)
	}

	// A SQL sink takes the set as its Mapping. Rows shows what it would write.
	rows, err := set.Rows(couchflow.Change{ID: "order:1", Doc: []byte(`{"type":"order","email":"Ann@Example.com","items":[{"price":5}]}`)})
	if err != nil {
		log.Fatal(err)
	}
	for _, row := range rows {
		fmt.Printf("%s %s %s\n", row.Table, row.Columns, row.Values)
	}
	// Output:
	// orders [id domain] ["order:1" "example.com"]
	// items [line price order_id] [0 5.00 "order:1"]
}

func ExampleSet_Transform() {
	set, err := mapping.Parse("contact.json", []byte(`{"output_format": "json", "mapping": {
		"id": "$._id",
		"name": {"path": "$.first", "transform": "concat(, ' ', $.last).propercase()"}}}`))
	if err != nil {
		log.Fatal(err)
	}
	// In a pipeline: couchflow.WithTransformers(set).
	c, err := set.Transform(context.Background(), couchflow.Change{ID: "c1", Doc: []byte(`{"first":"ann","last":"LEE"}`)})
	fmt.Println(string(c.Doc), err)
	// Output: {"id":"c1","name":"Ann Lee"} <nil>
}

func ExampleTable_history() {
	set, err := mapping.Compile([]mapping.Mapping{{Tables: []mapping.Table{{
		Name: "order_history", History: true, Columns: []mapping.Column{{Name: "status", Path: "$.status"}},
	}}}})
	if err != nil {
		log.Fatal(err)
	}
	// A SQL sink also fills in written_at, change_number, change_id and mapping_id.
	rows, err := set.Rows(couchflow.Change{ID: "order:1", Rev: "2-b", Doc: []byte(`{"status":"paid"}`)})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s %s\n", rows[0].Columns, rows[0].Values)
	// Output: [status doc_id doc_rev op] ["paid" "order:1" "2-b" "upsert"]
}

func ExampleColumn_overflow() {
	set, err := mapping.Compile([]mapping.Mapping{{Tables: []mapping.Table{{
		Name: "people", PrimaryKey: []string{"id"},
		Columns: []mapping.Column{
			{Name: "id", Path: "$._id"},
			{Name: "name", Path: "$.name"},
			{Name: "age", Path: "$.age", Type: "integer"},
			{Name: "extra", Path: "$", Overflow: true, Except: []string{"$.password"}},
		},
	}}}})
	if err != nil {
		log.Fatal(err)
	}
	rows, err := set.Rows(couchflow.Change{ID: "p1", Doc: []byte(`{"name":"Ann","age":"about 40","phone":"555-0100","password":"secret"}`)})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s %s\n", rows[0].Columns, rows[0].Values)
	// Output: [id name age extra] ["p1" "Ann" null {"age":"about 40","phone":"555-0100"}]
}

func ExampleTable_match() {
	set, err := mapping.Parse("reports.json", []byte(`{"tables": [
		{"name": "reports", "primary_key": "id",
		 "columns": {"id": "$._id", "form": "$.form", "extra": {"path": "$", "overflow": true}}},
		{"name": "deliveries", "parent": "reports", "match": {"field": "form", "value": "delivery"},
		 "columns": {"id": "$._id", "place": "$.fields.place"}}]}`))
	if err != nil {
		log.Fatal(err)
	}
	for _, doc := range []string{`{"form":"delivery","fields":{"place":"home"}}`, `{"form":"visit","fields":{"place":"clinic"}}`} {
		rows, err := set.Rows(couchflow.Change{ID: "r1", Doc: []byte(doc)})
		if err != nil {
			log.Fatal(err)
		}
		for _, row := range rows {
			fmt.Printf("%s %s\n", row.Table, row.Values)
		}
	}
	// Output:
	// reports ["r1" "delivery" null]
	// deliveries ["r1" "home"]
	// reports ["r1" "visit" {"fields":{"place":"clinic"}}]
}
