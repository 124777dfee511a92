package blob_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/fileblob"
)

func Example() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	var store blob.Store
	if store, err = fileblob.New(fileblob.Config{Root: dir}); err != nil { // Or a cloud's.
		panic(err)
	}
	ctx := context.Background()
	_, err = store.Stat(ctx, "notes/1.txt")
	fmt.Println(errors.Is(err, blob.ErrNotFound))

	err = store.Put(ctx, blob.Object{Key: "notes/1.txt", Body: strings.NewReader("hello")})
	info, _ := store.Stat(ctx, "notes/1.txt")
	fmt.Println(info.Size, err)
	// Output:
	// true
	// 5 <nil>
}
