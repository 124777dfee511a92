// Package postgres writes documents to PostgreSQL: into the tables of a mapping,
// or else one row for each, in
//
//	documents(id text PRIMARY KEY, rev text, doc jsonb, updated_at timestamptz)
//
// Each batch is one transaction, whose commit is synchronous even where the
// server's default is not. The sink keeps no state on a connection, so it works
// behind PgBouncer in transaction mode. Batches commit in the order of updated_at,
// for which the sink keeps the table couchflow_stamps. In couchflow_owners it records
// whose documents each table holds, and it refuses the documents of another database.
//
// With [LayoutCouch2pg], the sink takes the place of couch2pg instead.
//
// [Config.InTx] adds writes of your own to the sink's transactions, such as an outbox.
package postgres

import (
	"database/sql"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// A Sink writes to one database. It is safe for concurrent use, and several pipelines may share it.
// Besides the methods below, it has these, which every SQL sink has:
//
//   - Write ([couchflow.Sink]) stores a batch. Each document is written in one transaction.
//   - Start ([couchflow.Starter]) creates the tables that it may, except in a dry run, and checks them.
//   - Check ([couchflow.Checker]) makes the checks of Start, and changes nothing. It fails on a standby.
//   - CheckLinks ([couchflow.LinkChecker]) fails unless every mapping has a column for attachment links.
//   - CheckManyOrigins ([couchflow.OriginChecker]) fails unless every table is keyed by origin, or origins may mix.
//   - Limits ([couchflow.Limiter]) asks for as many writes at once as the sink's part of the pool allows, up to four.
//   - Mirrors ([couchflow.Mirror]) returns true, so documents that stop matching a filter are removed.
//   - HoldsState ([couchflow.StateHolder]) returns true, unless the mapping has a history table.
//   - IsEmpty ([couchflow.EmptyChecker]) reports whether none of the sink's tables has a row.
//   - Erase ([couchflow.Eraser]) deletes all rows of some documents in one transaction, even with soft deletes.
//   - Warnings ([couchflow.Warner]) reports an account that cannot record who owns the tables, and skipped removals.
//   - List ([couchflow.Verifier]) yields each document that has a row in any table. It holds no connection between pages.
//   - Compare ([couchflow.Verifier]) says how the stored rows of documents differ from those that Write would leave.
//   - CheckVerifiable ([couchflow.Verifier]) returns nil.
//   - Version ([couchflow.Versioner]) changes with the database, the schema, the mapping and the options that decide what is stored.
//   - ServerInstance ([couchflow.ServerIdentifier]) changes when the server restarts or fails over.
//   - WatchDrift ([couchflow.DriftReporter]) reports the parts of documents that the mapping has no column for.
//   - ExistingTables(ctx) ([]string, error) names the tables of the sink that the database has already.
//   - PendingDDL(ctx) (string, error) returns the part of [DDL] that the database lacks.
//   - Close() error closes the connections, unless the pool is the caller's.
type Sink struct {
	*sharedSink
	db *database
}

// The alias keeps the embedded field unexported.
type sharedSink = sqlsink.Sink

// New returns a sink for cfg. It does not connect, and reports all the invalid fields of cfg together.
func New(cfg Config) (*Sink, error) {
	db, dbErr := openDatabase(cfg)
	shared, err := sqlsink.New(dialect(), db, cfg.options(), errors.Join(dbErr, cfg.Layout.check()))
	if err != nil {
		return nil, err
	}
	return &Sink{shared, db}, nil
}

// DB returns a handle on the sink's connections, for instance to keep checkpoints
// and dead letters beside the documents. Closing the sink closes the handle. Behind
// PgBouncer, a Pool that the caller supplies must not be in pgx's default query mode.
func (s *Sink) DB() *sql.DB { return s.db.handle() }

// BookkeepingDDL returns a script that creates couchflow_owners and couchflow_epochs, which the sinks
// of a schema share. An account that may not create tables needs them beside those of [DDL].
func BookkeepingDDL(cfg Config) (string, error) {
	return sqlsink.BookkeepingDDL(dialect(), cfg.options())
}

// DDL returns a script that creates the tables of cfg. It ignores where cfg says to connect.
func DDL(cfg Config) (string, error) {
	if err := cfg.Layout.check(); err != nil {
		return "", fmt.Errorf("postgres: %w", err)
	}
	return sqlsink.DDL(dialect(), cfg.options())
}
