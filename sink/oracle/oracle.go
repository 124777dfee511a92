// Package oracle writes documents to Oracle Database 12.2 and later: into the
// tables of a mapping, or else one row for each, in
//
//	DOCUMENTS(ID VARCHAR2(4000) PRIMARY KEY, REV VARCHAR2(4000), DOC CLOB, UPDATED_AT TIMESTAMP)
//
// Plain names are put in upper case, times are UTC, and empty text is NULL. Each
// batch is one transaction, whose commit waits for the log. Batches commit in the
// order of UPDATED_AT, for which the sink keeps the table COUCHFLOW_STAMPS. In
// COUCHFLOW_OWNERS it records whose documents each table holds, and it refuses those
// of another database.
//
// This package has never run against an Oracle server. Its statements, binds and
// error classes are tested against the go-ora driver's rules alone.
package oracle

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
	"github.com/couchflow/couchflow/process/mapping"
)

// Config says where and how to write. It needs either URL or DB.
type Config struct {
	// URL is such as "oracle://user:password@host:1521/service", with any of
	// go-ora's options.
	URL string
	// DB is a ready handle of go-ora's, which stays the caller's to close. Give it the
	// option TIMEOUT, without which go-ora waits for ever on a server that stops answering.
	DB *sql.DB

	// Schema owns the tables. The default is the connection's.
	Schema string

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
		Schema: c.Schema, Mapping: c.Mapping, CreateTables: c.CreateTables, AllowMixedOrigins: c.AllowMixedOrigins,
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

// New returns a sink for cfg. It does not connect, and reports all the mistakes
// in cfg together.
func New(cfg Config) (*Sink, error) {
	db, dbErr := sqlsink.ChooseDB(cfg.URL, cfg.DB, newConnector)
	s := &Sink{db: db, ownsDB: db != nil && cfg.DB == nil}
	var err error
	s.writer, err = sqlsink.New(dialect(), newDatabase(db), cfg.options())
	if err = errors.Join(dbErr, err); err != nil {
		return nil, errors.Join(fmt.Errorf("oracle: %w", err), s.Close())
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

// Check connects, and fails if Start would find a table unfit.
func (s *Sink) Check(ctx context.Context) error { return s.writer.Check(ctx) }

// Mirrors returns true, so a pipeline removes the documents that stop matching its filters.
func (s *Sink) Mirrors() bool { return true }

// IsEmpty reports whether none of the sink's tables has a row.
func (s *Sink) IsEmpty(ctx context.Context) (bool, error) { return s.writer.IsEmpty(ctx) }

// Erase deletes every row of the documents in one transaction, whatever on_delete or SoftDelete say.
func (s *Sink) Erase(ctx context.Context, docs []couchflow.Change) (couchflow.Erasure, error) {
	return s.writer.Erase(ctx, docs)
}

// Warnings reports an account that cannot record who owns the tables.
func (s *Sink) Warnings() []string { return s.writer.Warnings() }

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
