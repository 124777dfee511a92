// Package sqlite writes documents to a SQLite file: into the tables of a mapping,
// or else one row for each, in
//
//	documents(id TEXT PRIMARY KEY, rev TEXT, doc TEXT, updated_at TEXT)
//
// The file is created if it is missing. Bodies are stored byte for byte, times
// are UTC in RFC 3339 form, and each batch is one transaction. The table
// couchflow_stamps keeps updated_at from going back with the clock, and
// couchflow_owners keeps one database from overwriting another's documents.
// The driver is modernc.org/sqlite, which needs no cgo.
package sqlite

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/statedb"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/process/mapping"
)

// Config says where and how to write. It needs either Path or DB.
type Config struct {
	// Path is the database file. A new file is put in WAL mode, so that other
	// programs can read it meanwhile, and every commit is synced to disk.
	Path string
	// DB is an open handle, which the caller must close. Writes are as
	// durable as its synchronous setting.
	DB *sql.DB

	// Mapping turns documents into rows of its tables. Without a mapping, each document
	// is a row of the document table, which is created if it is missing.
	Mapping *mapping.Set
	// CreateTables lets Start create missing tables, keys and indexes, and add
	// columns. It never drops or alters what is there.
	CreateTables bool
	// AllowMixedOrigins lets the sink write to tables that hold another database's
	// documents, which it otherwise refuses. Equal ids then overwrite each other, so it is
	// for databases whose ids differ, or of which one replaces the other.
	AllowMixedOrigins bool

	// Table names the document table. The default is "documents".
	Table string
	// SoftDelete keeps a deleted document's row in the document table, with its last
	// body or else the tombstone, and sets a further column, deleted_at.
	// A [couchflow.Remove] sets deleted_at only on a row that exists.
	SoftDelete bool
	// KeyByOrigin adds the column origin to the document table's key, so that several
	// databases can share the table.
	KeyByOrigin bool
}

func (c Config) options() sqlsink.Options {
	return sqlsink.Options{
		Mapping: c.Mapping, CreateTables: c.CreateTables, AllowMixedOrigins: c.AllowMixedOrigins,
		Table: c.Table, SoftDelete: c.SoftDelete, KeyByOrigin: c.KeyByOrigin,
	}
}

// A Sink writes to one database. It is safe for concurrent use, and several pipelines may share it.
// Besides the methods below, it has these, which every SQL sink has:
//
//   - Write ([couchflow.Sink]) stores a batch. Each document is written in one transaction.
//   - Start ([couchflow.Starter]) creates the tables that it may, except in a dry run, and checks them.
//   - Check ([couchflow.Checker]) makes the checks of Start, and changes nothing.
//   - CheckLinks ([couchflow.LinkChecker]) fails unless every mapping has a column for attachment links.
//   - CheckManyOrigins ([couchflow.OriginChecker]) fails unless every table is keyed by origin, or origins may mix.
//   - Limits ([couchflow.Limiter]) asks for one write at a time, which is all that SQLite can do.
//   - Mirrors ([couchflow.Mirror]) returns true, so documents that stop matching a filter are removed.
//   - HoldsState ([couchflow.StateHolder]) returns true, unless the mapping has a history table.
//   - IsEmpty ([couchflow.EmptyChecker]) reports whether none of the sink's tables has a row.
//   - Warnings ([couchflow.Warner]) reports an account that cannot record who owns the tables, and skipped removals.
//   - List ([couchflow.Verifier]) yields each document that has a row in any table. It holds no connection between pages.
//   - Compare ([couchflow.Verifier]) says how the stored rows of documents differ from those that Write would leave.
//   - CheckVerifiable ([couchflow.Verifier]) returns nil.
//   - Version ([couchflow.Versioner]) changes with the file's path, the mapping and the options that decide what is stored.
//   - ServerInstance ([couchflow.ServerIdentifier]) returns "", since there is no server.
//   - WatchDrift ([couchflow.DriftReporter]) reports the parts of documents that the mapping has no column for.
//   - ExistingTables(ctx) ([]string, error) names the tables of the sink that the database has already.
//   - PendingDDL(ctx) (string, error) returns the part of [DDL] that the database lacks.
//   - Close() error closes the file, unless the handle is the caller's.
type Sink struct {
	*sharedSink
	db database
}

// The alias keeps the embedded field unexported.
type sharedSink = sqlsink.Sink

// New returns a sink for cfg. It does not touch the file, and reports all the invalid fields of cfg together.
func New(cfg Config) (*Sink, error) {
	db, dbErr := openDatabase(cfg)
	shared, err := sqlsink.New(dialect(), db, cfg.options(), dbErr)
	if err != nil {
		return nil, err
	}
	return &Sink{shared, db}, nil
}

// DB returns the sink's handle, for instance to keep checkpoints and dead letters
// beside the documents. A handle that the sink opened has a single connection, so an
// open *sql.Rows blocks the pipeline.
func (s *Sink) DB() *sql.DB { return s.db.DB }

// Erase implements [couchflow.Eraser]. It deletes every row of the documents in one transaction,
// whatever on_delete or SoftDelete say. It then rewrites the file and empties its WAL, so that
// neither holds anything that was deleted from any table. Writes wait meanwhile.
func (s *Sink) Erase(ctx context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	erasure, err := s.sharedSink.Erase(ctx, docs)
	if err != nil {
		return erasure, err
	}
	if err := statedb.DropDeletedText(ctx, s.db.DB); err != nil {
		return erasure, fmt.Errorf("sqlite: the rows are deleted, but their text may still be in the file: %w", sqlerr.Classify(err))
	}
	return erasure, nil
}

// BookkeepingDDL returns a script that creates couchflow_owners and couchflow_epochs, which the sinks
// of a schema share. An account that may not create tables needs them beside those of [DDL].
func BookkeepingDDL(cfg Config) (string, error) {
	return sqlsink.BookkeepingDDL(dialect(), cfg.options())
}

// DDL returns a script that creates the tables of cfg. It ignores where cfg says to connect.
func DDL(cfg Config) (string, error) { return sqlsink.DDL(dialect(), cfg.options()) }
