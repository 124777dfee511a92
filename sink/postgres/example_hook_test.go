package postgres_test

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/sink/postgres"
)

// Each change that alters the table adds one row to an outbox, however often it is delivered.
func ExampleConfig_inTx() {
	sink, err := postgres.New(postgres.Config{
		URL: "postgres://app@localhost/shop",
		InTx: func(ctx context.Context, tx pgx.Tx, changes []couchflow.Change) error {
			var inserts pgx.Batch
			for _, c := range changes {
				inserts.Queue("INSERT INTO outbox (doc_id, rev, op) VALUES ($1, $2, $3)", c.ID, c.Rev, c.Op.String())
			}
			return tx.SendBatch(ctx, &inserts).Close()
		},
	})
	if err != nil {
		panic(err)
	}
	defer func() { _ = sink.Close() }()
	// Pass the sink to couchflow.WithSink.
}

// A sink of your own returns Classify(err) for each error of pgx.
func ExampleClassify() {
	for _, err := range []error{
		&pgconn.PgError{Severity: "ERROR", Code: "22P02", Message: `invalid input syntax for type integer: "Jane Doe"`},
		&pgconn.PgError{Severity: "ERROR", Code: "42P01", Message: `relation "patients" does not exist`},
		&pgconn.PgError{Severity: "ERROR", Code: "40P01", Message: "deadlock detected"},
	} {
		err = postgres.Classify(err)
		fmt.Println(couchflow.ClassOf(err), err)
	}
	// Output:
	// rejected ERROR: invalid input syntax for type integer: "..." (SQLSTATE 22P02)
	// fatal ERROR: relation "patients" does not exist (SQLSTATE 42P01)
	// transient ERROR: deadlock detected (SQLSTATE 40P01)
}
