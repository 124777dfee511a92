package fileblob_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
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
	store, err := fileblob.New(fileblob.Config{Root: dir})
	if err != nil {
		panic(err)
	}
	err = store.Put(context.Background(), blob.Object{Key: "notes/1.txt", Body: strings.NewReader("hello")})
	content, _ := os.ReadFile(filepath.Join(dir, "notes", "1.txt"))
	fmt.Println(string(content), err)
	fmt.Println(store.Provider())
	// Output:
	// hello <nil>
	// filesystem
}
