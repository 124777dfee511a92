package blobtest_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/blob/blobtest"
	"github.com/couchflow/couchflow/blob/fileblob"
)

// A test passes a function that returns such a target to Run.
func ExampleTarget() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	store, err := fileblob.New(fileblob.Config{Root: dir})
	if err != nil {
		panic(err)
	}
	target := blobtest.Target{Store: store, Read: func(_ context.Context, key string) ([]byte, error) {
		content, err := os.ReadFile(filepath.Join(dir, key))
		if errors.Is(err, fs.ErrNotExist) {
			err = blob.ErrNotFound
		}
		return content, err
	}}
	_, err = target.Read(context.Background(), "none")
	fmt.Println(err)
	// Output: no such object
}
