package s3blob_test

import (
	"context"
	"fmt"

	"github.com/couchflow/couchflow/blob/s3blob"
)

func Example() {
	store, err := s3blob.New(s3blob.Config{Bucket: "lake", Endpoint: "http://localhost:9000", AccessKeyID: "id", SecretAccessKey: "secret"})
	if err != nil {
		panic(err)
	}
	defer func() { _ = store.Close() }()
	// Give it to package object or attach. This is where a key is then to be found:
	fmt.Println(store.URL(context.Background(), "orders/1.json"))
	fmt.Println(store.Provider())
	// Output:
	// http://localhost:9000/lake/orders/1.json <nil>
	// s3
}
