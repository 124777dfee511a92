package gcsblob_test

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow/blob/gcsblob"
)

func Example() {
	store, err := gcsblob.New(gcsblob.Config{Bucket: "lake", Endpoint: "http://localhost:4443", Anonymous: true})
	if err != nil {
		panic(err)
	}
	defer func() { _ = store.Close() }()
	// Give it to package object or attach. This is where a key is then to be found:
	fmt.Println(store.URL(context.Background(), "orders/1.json"))
	fmt.Println(store.Provider())
	// Output:
	// http://localhost:4443/lake/orders/1.json <nil>
	// gcs
}
