package azureblob_test

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow/blob/azureblob"
)

func Example() {
	store, err := azureblob.New(azureblob.Config{Container: "lake", AccountURL: "http://localhost:10000/account", SASToken: "sv=2025-01-05&sig=secret"})
	if err != nil {
		panic(err)
	}
	defer func() { _ = store.Close() }()
	// Give it to package object or attach. This is where a key is then to be found:
	fmt.Println(store.URL(context.Background(), "orders/1.json"))
	fmt.Println(store.Provider())
	// Output:
	// http://localhost:10000/account/lake/orders/1.json <nil>
	// azure
}
