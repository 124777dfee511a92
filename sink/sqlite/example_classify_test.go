package sqlite_test

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink/sqlite"
)

// A sink of your own returns Classify(err) for each error of the driver.
func ExampleClassify() {
	db, err := sql.Open("sqlite", ":memory:")
	if err != nil {
		panic(err)
	}
	defer func() { _ = db.Close() }()
	_, err = db.ExecContext(context.Background(), "CREATE TABLE patients (age INTEGER CHECK (age >= 0)); INSERT INTO patients VALUES (-1)")
	err = sqlite.Classify(err)
	fmt.Println(couchflow.ClassOf(err), err)
	// Output: rejected constraint failed: CHECK constraint failed: age >= 0 (275)
}
