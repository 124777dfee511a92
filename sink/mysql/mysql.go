// Package mysql writes documents to MySQL 8.0.17 or MariaDB 10.6 and later: into
// the tables of a mapping, or else one row for each, in
//
//	documents(id VARCHAR(750) PRIMARY KEY, rev VARCHAR(750), doc LONGTEXT, updated_at DATETIME(6))
//
// Bodies are text, since the type JSON rounds long numbers, and times are UTC.
// Each batch is one transaction. A table whose collation would take two ids for
// one is refused, and no unique index can make a document overwrite another.
// Batches commit in the order of updated_at, for which the sink keeps the table
// couchflow_stamps. In couchflow_owners it records whose documents each table holds,
// and it refuses the documents of another database.
package mysql

import (
	"database/sql"

	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/process/mapping"
)

// Config says where and how to write. It needs either URL or DB.
type Config struct {
	// URL is such as "mysql://user:password@host:3306/database?ssl-mode=VERIFY_IDENTITY",
	// or a DSN of go-sql-driver/mysql, whose parameters it also takes. Without an
	// ssl-mode, connections use TLS if the server offers it, with any certificate.
	URL string
	// CAFile names a file of PEM certificates to trust, in place of the system's. With
	// a CAFile, connections need TLS and the server's certificate is verified. The host's
	// name is verified too, unless the URL has an ssl-mode that does not ask for that.
	CAFile string
	// DB is an open handle, which the caller must close. Its connections
	// must be in a strict sql_mode and utf8mb4, and in UTC for TIMESTAMP columns.
	// The sink holds at most half of the connections that SetMaxOpenConns allows when [New] is called.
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
//   - Check ([couchflow.Checker]) makes the checks of Start, and changes nothing. It fails on a read-only server.
//   - CheckLinks ([couchflow.LinkChecker]) fails unless every mapping has a column for attachment links.
//   - CheckManyOrigins ([couchflow.OriginChecker]) fails unless every table is keyed by origin, or origins may mix.
//   - Limits ([couchflow.Limiter]) asks for as many writes at once as the sink's part of the pool allows, up to four.
//   - Mirrors ([couchflow.Mirror]) returns true, so documents that stop matching a filter are removed.
//   - HoldsState ([couchflow.StateHolder]) returns true, unless the mapping has a history table.
//   - IsEmpty ([couchflow.EmptyChecker]) reports whether none of the sink's tables has a row.
//   - Erase ([couchflow.Eraser]) deletes all rows of some documents in one transaction, even with soft deletes.
//   - List ([couchflow.Verifier]) yields each document that has a row in any table. It holds no connection between pages.
//   - Compare ([couchflow.Verifier]) says how the stored rows of documents differ from those that Write would leave.
//   - CheckVerifiable ([couchflow.Verifier]) returns nil.
//   - Version ([couchflow.Versioner]) changes with the database, the mapping and the options that decide what is stored.
//   - ServerInstance ([couchflow.ServerIdentifier]) changes at a failover, and at a restart of a server that does not flush.
//   - WatchDrift ([couchflow.DriftReporter]) reports the parts of documents that the mapping has no column for.
//   - ExistingTables(ctx) ([]string, error) names the tables of the sink that the database has already.
//   - PendingDDL(ctx) (string, error) returns the part of [DDL] that the database lacks.
//   - Close() error closes the connections, unless the handle is the caller's.
type Sink struct {
	*sharedSink
	db *database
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

// Warnings implements [couchflow.Warner]. It reports a server that does not flush its log at
// each commit, an account that cannot record who owns the tables, and skipped removals.
func (s *Sink) Warnings() []string {
	warnings := s.sharedSink.Warnings()
	if s.db.skipsFlush.Load() {
		warnings = append(warnings, flushWarning)
	}
	return warnings
}

// BookkeepingDDL returns a script that creates couchflow_owners and couchflow_epochs, which the sinks
// of a schema share. An account that may not create tables needs them beside those of [DDL].
func BookkeepingDDL(cfg Config) (string, error) {
	return sqlsink.BookkeepingDDL(dialect(), cfg.options())
}

// DDL returns a script that creates the tables of cfg. It ignores where cfg says to connect.
func DDL(cfg Config) (string, error) { return sqlsink.DDL(dialect(), cfg.options()) }
