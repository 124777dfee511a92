package sqlite_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/checkpoint"
	"github.com/couchflow/couchflow/sink/sqlite"
	"github.com/couchflow/couchflow/source/couch"
	"github.com/couchflow/couchflow/source/couch/couchtest"
)

// With a database for each user, the job removes the rows of a user who leaves, and repairs one user's rows alone.
func Example_oneOfManyDatabases() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	server := couchtest.NewServer(couchtest.Config{})
	defer server.Close()
	for _, name := range []string{"userdb-ann", "userdb-bob"} {
		_, _ = server.DB(name).Put("settings", `{"theme":"dark"}`)
	}

	source, err := couch.NewMulti(couch.MultiConfig{Config: couch.Config{URL: server.URL()}, Databases: []string{"userdb-*"}})
	if err != nil {
		panic(err)
	}
	sink, err := sqlite.New(sqlite.Config{Path: filepath.Join(dir, "users.db"), KeyByOrigin: true})
	if err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()
	pipeline, err := couchflow.New("users", couchflow.WithSource(source), couchflow.WithSink(sink),
		couchflow.WithCheckpoints(checkpoint.NewMemory()), couchflow.WithRemoveDeletedOrigins())
	if err != nil {
		panic(err)
	}
	catchUp := func() {
		var rows int
		if err := pipeline.CatchUp(ctx); err != nil {
			panic(err)
		}
		if err := sink.DB().QueryRowContext(ctx, "SELECT count(*) FROM documents").Scan(&rows); err != nil {
			panic(err)
		}
		fmt.Println("rows:", rows)
	}
	catchUp()
	server.Drop("userdb-bob")
	catchUp()

	if _, err := sink.DB().ExecContext(ctx, "DELETE FROM documents"); err != nil {
		panic(err)
	}
	result, err := pipeline.Verify(ctx, couchflow.VerifyOptions{Origin: "userdb-ann", Repair: true})
	if err != nil {
		panic(err)
	}
	fmt.Printf("%d missing, %d repaired\n", result.Missing, result.Repaired)
	// Output:
	// rows: 2
	// rows: 1
	// 1 missing, 1 repaired
}
