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
// and it refuses those of another database.
package mysql

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"

	"github.com/go-sql-driver/mysql"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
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
	// it, the connections need TLS and the server's certificate is verified. The host's
	// name is verified too, unless the URL has an ssl-mode that does not ask for that.
	CAFile string
	// DB is a ready handle, which stays the caller's to close. Its connections
	// must be in a strict sql_mode and utf8mb4, and in UTC for TIMESTAMP columns.
	DB *sql.DB

	// Mapping turns documents into rows of its tables. Without one, each document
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
	// SoftDelete keeps the row of a deleted document there, with the body that it
	// last stored or else the tombstone, and sets a further column, deleted_at.
	// A Remove only marks a row that is there.
	SoftDelete bool
	// KeyByOrigin adds the column origin to its key, so that several databases
	// can share it.
	KeyByOrigin bool
}

func (c Config) options() sqlsink.Options {
	return sqlsink.Options{
		Mapping: c.Mapping, CreateTables: c.CreateTables, AllowMixedOrigins: c.AllowMixedOrigins,
		Table: c.Table, SoftDelete: c.SoftDelete, KeyByOrigin: c.KeyByOrigin,
	}
}

// A Sink writes to one database. It is safe for concurrent use, and several
// pipelines may share it.
type Sink struct {
	db       *sql.DB
	ownsDB   bool
	database database
	writer   *sqlsink.Writer
}

var _ interface {
	couchflow.Sink
	couchflow.Starter
	couchflow.Checker
	couchflow.Limiter
	couchflow.LinkChecker
	couchflow.Mirror
	couchflow.EmptyChecker
	couchflow.Eraser
	couchflow.Warner
} = (*Sink)(nil)

// New returns a sink for cfg. It does not connect, and reports all the mistakes
// in cfg together.
func New(cfg Config) (*Sink, error) {
	logsClearText := false
	db, dbErr := sqlsink.ChooseDB(cfg.URL, cfg.DB, func(address string) (driver.Connector, error) {
		config, err := driverConfig(address, cfg.CAFile)
		if err != nil {
			return nil, err
		}
		logsClearText = isClearTextNotable(config)
		return mysql.NewConnector(config)
	})
	if cfg.DB != nil && cfg.CAFile != "" {
		dbErr = errors.Join(dbErr, driverutil.FieldErrorf("CAFile", "goes with %s; a %s has its own TLS settings", errs.Field("URL"), errs.Field("DB")))
	}
	s := &Sink{db: db, ownsDB: db != nil && cfg.DB == nil, database: newDatabase(db, logsClearText)}
	var err error
	s.writer, err = sqlsink.New(dialect(), s.database, cfg.options())
	if err = errors.Join(dbErr, err); err != nil {
		return nil, errors.Join(fmt.Errorf("mysql: %w", err), s.Close())
	}
	return s, nil
}

// DB returns the sink's handle. One that the sink opened has up to 8 connections.
func (s *Sink) DB() *sql.DB { return s.db }

// Limits leaves one connection of the pool free for other work.
func (s *Sink) Limits() couchflow.Limits { return sqlsink.Limits(s.db.Stats().MaxOpenConnections) }

// CheckLinks fails unless every mapping has a column for the links to attachments.
func (s *Sink) CheckLinks(q couchflow.LinkQuery) error { return s.writer.CheckLinks(q) }

// Write stores the batch. Each document is written in one transaction, and usually all are.
func (s *Sink) Write(ctx context.Context, b couchflow.Batch) error { return s.writer.Write(ctx, b) }

// Start creates what it may, except in a dry run, and makes sure that the tables fit.
func (s *Sink) Start(ctx context.Context, env couchflow.Env) error { return s.writer.Start(ctx, env) }

// Check connects, and fails on a read-only server or if Start would find a table unfit.
func (s *Sink) Check(ctx context.Context) error { return s.writer.Check(ctx) }

// Mirrors returns true, so a pipeline removes the documents that stop matching its filters.
func (s *Sink) Mirrors() bool { return true }

// IsEmpty reports whether none of the sink's tables has a row.
func (s *Sink) IsEmpty(ctx context.Context) (bool, error) { return s.writer.IsEmpty(ctx) }

// Erase deletes every row of the documents in one transaction, whatever on_delete or SoftDelete say.
func (s *Sink) Erase(ctx context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	return s.writer.Erase(ctx, docs)
}

// Warnings reports a server that does not flush its log at each commit, and an account
// that cannot record who owns the tables.
func (s *Sink) Warnings() []string {
	warnings := s.writer.Warnings()
	if s.database.skipsFlush.Load() {
		warnings = append(warnings, flushWarning)
	}
	return warnings
}

// PendingDDL returns the statements that CreateTables would run now, as a script.
func (s *Sink) PendingDDL(ctx context.Context) (string, error) { return s.writer.PendingDDL(ctx) }

// DDL returns a script that creates the tables of cfg in an empty database. It
// ignores where cfg says to connect.
func DDL(cfg Config) (string, error) { return sqlsink.DDL(dialect(), cfg.options()) }

// Close closes the connections, unless the handle is the caller's.
func (s *Sink) Close() error {
	if !s.ownsDB {
		return nil
	}
	return s.db.Close()
}
