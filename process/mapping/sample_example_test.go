package mapping_test

import (
	"context"
	"fmt"
	"log"
	"strings"

	"github.com/couchflow/couchflow/process/mapping"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

func ExampleSample() {
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	db := server.DB("shop")
	for n := range 1000 {
		_, _ = db.Put(fmt.Sprint(n), `{"type":"order","total":20}`)
	}
	_, _ = db.Put("1000", `{"type":"refund","reason":"broken"}`)

	source, err := couch.New(couch.Config{URL: db.URL()})
	if err != nil {
		log.Print(err)
		return
	}
	samples, err := mapping.Sample(context.Background(), source, mapping.SampleOptions{MaxDocs: 10})
	if err != nil {
		log.Print(err)
		return
	}
	fmt.Println(samples)
	fmt.Println("refunds:", strings.Count(fmt.Sprintf("%s", samples.Docs), "refund"))
	// Output:
	// Read the whole database, and kept 10 of 1001 documents.
	// refunds: 1
}
