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
	"errors"
	"fmt"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/process/mapping"
)

// Config says where and how to write. It needs either Path or DB.
type Config struct {
	// Path is the database file. A new one is put in WAL mode, so that other
	// programs can read it meanwhile, and every commit is synced to disk.
	Path string
	// DB is a ready handle, which stays the caller's to close. Writes are as
	// durable as its synchronous setting.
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
	db     *sql.DB
	ownsDB bool
	writer *sqlsink.Writer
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

// New returns a sink for cfg. It does not touch the file, and reports all the
// mistakes in cfg together.
func New(cfg Config) (*Sink, error) {
	var mistakes []error
	if (cfg.Path == "") == (cfg.DB == nil) {
		mistakes = append(mistakes, driverutil.FieldErrorf("Path", "set either %s or %s", errs.Field("Path"), errs.Field("DB")))
	}
	if cfg.Path == ":memory:" || strings.HasPrefix(cfg.Path, "file:") {
		mistakes = append(mistakes, driverutil.FieldErrorf("Path", "must be the name of a file; for anything else, open it yourself and set %s", errs.Field("DB")))
	}
	s := &Sink{db: cfg.DB}
	if s.db == nil {
		s.db, s.ownsDB = open(cfg.Path), true
	}
	var err error
	s.writer, err = sqlsink.New(dialect(), database{sqlsink.Handle{DB: s.db, Spell: spell}}, cfg.options())
	if err = errors.Join(append(mistakes, err)...); err != nil {
		return nil, errors.Join(fmt.Errorf("sqlite: %w", err), s.Close())
	}
	return s, nil
}

// DB returns the sink's handle, for instance to keep checkpoints and dead letters
// beside the documents. One that the sink opened has a single connection, so an
// open *sql.Rows holds up the pipeline.
func (s *Sink) DB() *sql.DB { return s.db }

// Limits asks for one write at a time, which is all that SQLite can do.
func (s *Sink) Limits() couchflow.Limits { return couchflow.Limits{MaxChanges: 2000, Concurrency: 1} }

// CheckLinks fails unless every mapping has a column for the links to attachments.
func (s *Sink) CheckLinks(q couchflow.LinkQuery) error { return s.writer.CheckLinks(q) }

// Write stores the batch. Each document is written in one transaction, and usually all are.
func (s *Sink) Write(ctx context.Context, b couchflow.Batch) error { return s.writer.Write(ctx, b) }

// Start creates what it may, except in a dry run, and makes sure that the tables fit.
func (s *Sink) Start(ctx context.Context, env couchflow.Env) error { return s.writer.Start(ctx, env) }

// Check connects, and fails if Start would find a table unfit.
func (s *Sink) Check(ctx context.Context) error { return s.writer.Check(ctx) }

// Mirrors returns true, so a pipeline removes the documents that stop matching its filters.
func (s *Sink) Mirrors() bool { return true }

// IsEmpty reports whether none of the sink's tables has a row.
func (s *Sink) IsEmpty(ctx context.Context) (bool, error) { return s.writer.IsEmpty(ctx) }

// Warnings reports an account that cannot record who owns the tables.
func (s *Sink) Warnings() []string { return s.writer.Warnings() }

// PendingDDL returns the statements that CreateTables would run now, as a script.
func (s *Sink) PendingDDL(ctx context.Context) (string, error) { return s.writer.PendingDDL(ctx) }

// DDL returns a script that creates the tables of cfg in an empty database. It
// ignores where cfg says to connect.
func DDL(cfg Config) (string, error) { return sqlsink.DDL(dialect(), cfg.options()) }

// Close closes the file, unless the handle is the caller's.
func (s *Sink) Close() error {
	if !s.ownsDB {
		return nil
	}
	return s.db.Close()
}
