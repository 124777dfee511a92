package checkpointtest_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/checkpoint/checkpointtest"
)

// A test passes a function that returns such a target to Run.
func ExampleTarget() {
	dir, err := os.MkdirTemp("", "checkpoints")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	path := filepath.Join(dir, "state.json")
	store := checkpoint.NewFile(path)
	target := checkpointtest.Target{
		Store: store,
		Reopen: func() couchflow.CheckpointStore {
			_ = store.Close()
			return checkpoint.NewFile(path)
		},
	}

	saveErr := target.Store.Save(context.Background(), couchflow.Checkpoint{Job: "orders", Position: "42"})
	saved, loadErr := target.Reopen().Load(context.Background(), "orders")
	fmt.Println(saved.Position, saveErr, loadErr)
	// Output: 42 <nil> <nil>
}
