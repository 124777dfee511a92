// Package oracle writes documents to Oracle Database 12.2 and later: into the
// tables of a mapping, or else one row for each, in
//
//	DOCUMENTS(ID VARCHAR2(4000) PRIMARY KEY, REV VARCHAR2(4000), DOC CLOB, UPDATED_AT TIMESTAMP)
//
// Plain names are put in upper case, times are UTC, and empty text is NULL. Each
// batch is one transaction, whose commit waits for the log. Batches commit in the
// order of UPDATED_AT, for which the sink keeps the table COUCHFLOW_STAMPS. In
// COUCHFLOW_OWNERS it records whose documents each table holds, and it refuses the documents
// of another database.
//
// This package has never run against an Oracle server. Its statements, binds and
// error classes are tested against the go-ora driver's rules alone.
package oracle

import (
	"database/sql"

	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/process/mapping"
)

// Config says where and how to write. It needs either URL or DB.
type Config struct {
	// URL is such as "oracle://user:password@host:1521/service", with any of
	// go-ora's options.
	URL string
	// DB is an open handle of go-ora's, which the caller must close. Give it the
	// option TIMEOUT, without which go-ora waits for ever on a server that stops answering.
	// The sink holds at most half of the connections that SetMaxOpenConns allows when [New] is called.
	DB *sql.DB

	// Schema owns the tables. The default is the connection's.
	Schema string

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
		Schema: c.Schema, Mapping: c.Mapping, CreateTables: c.CreateTables, AllowMixedOrigins: c.AllowMixedOrigins,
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
//   - ServerInstance ([couchflow.ServerIdentifier]) changes when a standby takes over.
//   - WatchDrift ([couchflow.DriftReporter]) reports the parts of documents that the mapping has no column for.
//   - ExistingTables(ctx) ([]string, error) names the tables of the sink that the database has already.
//   - PendingDDL(ctx) (string, error) returns the part of [DDL] that the database lacks.
//   - Close() error closes the connections, unless the handle is the caller's.
type Sink struct {
	*sharedSink
	db database
}

// The alias keeps the embedded field unexported.
type sharedSink = sqlsink.Sink

// New returns a sink for cfg. It does not connect, and reports all the invalid fields of cfg together.
func New(cfg Config) (*Sink, error) {
	db, dbErr := openDatabase(cfg)
	shared, err := sqlsink.New(dialect(), db, cfg.options(), dbErr)
	if err != nil {
		return nil, err
	}
	return &Sink{shared, db}, nil
}

// DB returns the sink's handle. A handle that the sink opened has up to 8 connections.
func (s *Sink) DB() *sql.DB { return s.db.DB }

// BookkeepingDDL returns a script that creates couchflow_owners and couchflow_epochs, which the sinks
// of a schema share. An account that may not create tables needs them beside those of [DDL].
func BookkeepingDDL(cfg Config) (string, error) {
	return sqlsink.BookkeepingDDL(dialect(), cfg.options())
}

// DDL returns a script that creates the tables of cfg. It ignores where cfg says to connect.
func DDL(cfg Config) (string, error) { return sqlsink.DDL(dialect(), cfg.options()) }
