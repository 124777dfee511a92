package checkpoint_test

import (
	"fmt"
	"strings"

	"github.com/couchflow/couchflow/checkpoint"
)

// The script is for a migration of your own, so that the service's account needs no right to create tables.
func ExampleInSchema() {
	// For couchflow.WithCheckpoints, pass a handle such as the sink's DB instead of nil.
	script, err := checkpoint.NewSQL(nil, checkpoint.InSchema("sync")).DDL()
	if err != nil {
		panic(err)
	}
	for line := range strings.Lines(script) {
		if table, ok := strings.CutPrefix(line, "CREATE TABLE IF NOT EXISTS "); ok {
			fmt.Println(strings.Fields(table)[0])
		}
	}
	// Output:
	// "sync".couchflow_checkpoint_migrations
	// "sync".couchflow_checkpoints
	// "sync".couchflow_leases
}
