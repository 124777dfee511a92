// Package sqlite writes documents to a SQLite file, one row for each:
//
//	documents(id TEXT PRIMARY KEY, rev TEXT, doc TEXT, updated_at TEXT)
//
// The file and the table are created if they are missing. Bodies are stored byte
// for byte, times are UTC in RFC 3339 form, and each batch is one transaction.
// The driver is modernc.org/sqlite, which needs no cgo.
package sqlite

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/sqlsink"
	"github.com/couchflow/couchflow/internal/sqltable"
)

// Config says where and how to write. It needs either Path or DB.
type Config struct {
	// Path is the database file. A new one is put in WAL mode, so that other
	// programs can read it meanwhile, and every commit is synced to disk.
	Path string
	// DB is a ready handle, which stays the caller's to close. Writes are as
	// durable as its synchronous setting.
	DB *sql.DB

	// Table is the table's name. The default is "documents".
	Table string
	// SoftDelete keeps the row of a deleted document, with the body that it last
	// stored or else the tombstone, and sets a further column, deleted_at.
	SoftDelete bool
	// KeyByOrigin adds the column origin to the key, so that several databases
	// can share the table.
	KeyByOrigin bool
}

// A Sink writes to one table. It is safe for concurrent use, and several
// pipelines may share it.
type Sink struct {
	db     *sql.DB
	ownsDB bool
	table  *sqlsink.Documents
}

var _ interface {
	couchflow.Sink
	couchflow.Starter
	couchflow.Checker
	couchflow.Limiter
} = (*Sink)(nil)

// New returns a sink for cfg. It does not touch the file, and reports all the
// mistakes in cfg together.
func New(cfg Config) (*Sink, error) {
	var mistakes []error
	if (cfg.Path == "") == (cfg.DB == nil) {
		mistakes = append(mistakes, errors.New("set either Path or DB"))
	}
	if cfg.Path == ":memory:" || strings.HasPrefix(cfg.Path, "file:") {
		mistakes = append(mistakes, errors.New("Path must be the name of a file; for anything else, open it yourself and set DB"))
	}
	if strings.ContainsRune(cfg.Table, 0) {
		mistakes = append(mistakes, errors.New("Table cannot hold NUL"))
	}
	if len(mistakes) > 0 {
		return nil, fmt.Errorf("sqlite: %w", errors.Join(mistakes...))
	}

	dialect := sqlsink.Dialect{
		Name: "sqlite", DocType: "TEXT", TimeType: "TEXT", Now: "strftime('%Y-%m-%dT%H:%M:%fZ')",
		Rows: "(SELECT $1 AS origin, $2 AS id, $3 AS rev, $4 AS doc) AS c",
		// A column of any other type stores "01" as 1.
		InexactKey: `SELECT name FROM pragma_table_info($2) WHERE $1 <> '' AND lower(name) IN ('id', 'origin') AND (
			type LIKE '%INT%' OR NOT (type = '' OR type LIKE '%CHAR%' OR type LIKE '%CLOB%' OR type LIKE '%TEXT%' OR type LIKE '%BLOB%')
			OR name IN (SELECT k.name FROM pragma_index_list($2) i, pragma_index_xinfo(i.name) k WHERE i."unique" AND k.key AND upper(k.coll) <> 'BINARY'))`,
	}
	s := &Sink{db: cfg.DB, table: sqlsink.NewDocuments(dialect, sqlsink.Options{Table: cfg.Table, SoftDelete: cfg.SoftDelete, KeyByOrigin: cfg.KeyByOrigin})}
	if s.db == nil {
		s.db, s.ownsDB = open(cfg.Path), true
	}
	return s, nil
}

// DB returns the sink's handle, for instance to keep checkpoints and dead letters
// beside the documents. One that the sink opened has a single connection, so an
// open *sql.Rows holds up the pipeline.
func (s *Sink) DB() *sql.DB { return s.db }

// Limits asks for one write at a time, which is all that SQLite can do.
func (s *Sink) Limits() couchflow.Limits { return couchflow.Limits{MaxChanges: 2000, Concurrency: 1} }

// Start creates the file and the table if they are missing, except in a dry run,
// and makes sure that the table fits.
func (s *Sink) Start(ctx context.Context, env couchflow.Env) error {
	return s.prepare(couchflow.ContextWithEnv(ctx, env))
}

// Check makes sure that the file can be read and the table fits, if they exist.
func (s *Sink) Check(ctx context.Context) error { return s.prepare(sqltable.DryRun(ctx)) }

func (s *Sink) prepare(ctx context.Context) error {
	return s.table.Prepare(ctx, func(ctx context.Context, statement string, args ...any) (first string, err error) {
		if strings.HasPrefix(statement, "SELECT") {
			err = s.db.QueryRowContext(ctx, statement, args...).Scan(&first)
		} else {
			_, err = s.db.ExecContext(ctx, statement, args...)
		}
		if errors.Is(err, sql.ErrNoRows) {
			err = nil
		}
		return first, err
	})
}

// Write stores the batch in one transaction.
func (s *Sink) Write(ctx context.Context, b couchflow.Batch) error {
	plan, err := s.table.Plan(b, func(_ *couchflow.Change, body []byte) ([]byte, error) {
		if body != nil && (!json.Valid(body) || !utf8.Valid(body)) {
			return nil, couchflow.Reject(errors.New("the body is not valid JSON"))
		}
		return body, nil
	})
	if err != nil {
		return err
	}
	err = sqltable.Transact(ctx, s.db, func(tx *sql.Tx) error {
		if err := execEach(ctx, tx, s.table.Delete, plan.Deletes); err != nil {
			return err
		}
		return execEach(ctx, tx, s.table.Upsert, plan.Upserts)
	})
	if err != nil {
		return s.table.Wrap(err)
	}
	return plan.Refused.Err()
}

// execEach runs the statement once for each row, as there is no round trip to save.
func execEach(ctx context.Context, tx *sql.Tx, statement string, rows sqlsink.Rows) error {
	if len(rows.IDs) == 0 {
		return nil
	}
	prepared, err := tx.PrepareContext(ctx, statement)
	if err != nil {
		return err
	}
	defer func() { _ = prepared.Close() }()
	// The driver starts a goroutine for each call that can be cancelled. The
	// transaction still ends with ctx, and takes the loop with it.
	ctx = context.WithoutCancel(ctx)
	for i, id := range rows.IDs {
		if _, err := prepared.ExecContext(ctx, rows.Origins[i], id, rows.Revs[i], string(rows.Docs[i])); err != nil {
			return err
		}
	}
	return nil
}

// Close closes the file, unless the handle is the caller's.
func (s *Sink) Close() error {
	if !s.ownsDB {
		return nil
	}
	return s.db.Close()
}
