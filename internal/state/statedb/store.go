// Package statedb keeps couchflow's own tables in a PostgreSQL or SQLite database. It
// creates and upgrades them with versioned migrations, and classifies their errors.
package statedb

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// A Migration takes a schema from one version to the next, in one transaction.
type Migration struct {
	// Postgres and SQLite hold statements, separated by semicolons. If SQLite is empty,
	// the statements in Postgres serve both engines.
	Postgres, SQLite string
	// Func is optional. It runs after the statements, and must use only tx, since the
	// handle may have a single connection.
	Func func(ctx context.Context, tx *sql.Tx) error
}

func (m Migration) statements(isSQLite bool) string {
	if isSQLite && m.SQLite != "" {
		return m.SQLite
	}
	return m.Postgres
}

// A Schema describes the tables of one store.
type Schema struct {
	// Name starts the store's error messages. The applied versions are recorded in the
	// table couchflow_<Name>_migrations.
	Name string
	// Namespace is where the tables are. The migrations must name their tables by it.
	Namespace Namespace
	// Migrations[i] produces version i+1. Never change or remove a released migration.
	// The first must use IF NOT EXISTS, because it also adopts the tables of a database
	// that has no version table.
	Migrations []Migration
	// MainTable is optional, and names the table of version 1 that the store always uses.
	// If it exists, new tables are created in its PostgreSQL schema, and an account that
	// may not create tables can use the store until there is a second migration.
	MainTable string
	// Beside is optional, and names a table of another store. If none of this store's tables
	// exists, they are created in the PostgreSQL schema of that table.
	Beside string
}

// A Store manages the tables of one [Schema]. It is safe for concurrent use, and any
// number of processes may use the same database.
type Store struct {
	db        *sql.DB
	schema    Schema
	isCurrent atomic.Bool // The database is known to need no migration.
}

// NewStore returns a store in db, which stays the caller's to close. It does no I/O.
func NewStore(db *sql.DB, schema Schema) *Store { return &Store{db: db, schema: schema} }

// Migrate applies the migrations that the database lacks, and does nothing after its first
// success. In a dry run it only reads the version. A version later than the schema's last
// is a fatal error, and the database is left untouched.
func (s *Store) Migrate(ctx context.Context) error {
	if s.isCurrent.Load() {
		return nil
	}
	ctx = WithPurpose(ctx, ForState)
	version, err := s.version(ctx)
	if err != nil {
		return s.Wrap(err)
	}
	if version < len(s.schema.Migrations) {
		if couchflow.EnvFrom(ctx).DryRun {
			return nil
		}
		err := s.applyPending(ctx)
		if err != nil && !s.worksUnversioned(ctx, err) {
			return s.Wrap(s.withGrantHint(ctx, err))
		}
	}
	s.isCurrent.Store(true)
	return nil
}

// IsCurrent reports whether Migrate has found or made the database's tables up to date.
func (s *Store) IsCurrent() bool { return s.isCurrent.Load() }

// Check tests the connection and the version, and that the main table can be read, or created
// if it is missing. It fails on a PostgreSQL standby, and writes nothing.
func (s *Store) Check(ctx context.Context) error {
	ctx = WithPurpose(DryRun(ctx), ForState)
	if _, err := s.version(ctx); err != nil {
		return s.Wrap(err)
	}
	isMissing := false
	if s.schema.MainTable != "" {
		err := s.probeMainTable(ctx)
		isMissing = sqlerr.MissingTable(err)
		if err != nil && !isMissing {
			return s.Wrap(err)
		}
	}
	if IsSQLite(s.db) {
		return nil
	}
	err := s.db.QueryRowContext(ctx, sqlerr.ReadOnlyQuery).Scan(new(int))
	switch {
	case err == nil:
		return s.Wrap(sqlerr.ErrReadOnly)
	case !errors.Is(err, sql.ErrNoRows):
		return s.Wrap(err)
	case isMissing:
		return s.Wrap(s.checkMayCreate(ctx))
	}
	return nil
}

// mainTable returns the main table as it goes into a statement, or "" if the schema names none.
func (s *Store) mainTable() string {
	if s.schema.MainTable == "" {
		return ""
	}
	return s.schema.Namespace.Table(s.schema.MainTable)
}

func (s *Store) probeMainTable(ctx context.Context) error {
	_, err := s.db.ExecContext(ctx, "SELECT 1 FROM "+s.mainTable()+" WHERE 1 = 0")
	return err
}

// Use checks the version and calls use, without creating anything. It returns nil if a
// table is missing, since such a table has no rows to read or delete.
func (s *Store) Use(ctx context.Context, use func() error) error {
	if !s.isCurrent.Load() {
		if err := s.Migrate(DryRun(ctx)); err != nil {
			return err
		}
	}
	if err := use(); !sqlerr.MissingTable(err) {
		return s.Wrap(err)
	}
	return nil
}

// Write migrates the database and calls write. If a table is missing, because it was
// dropped or the database was replaced, Write creates the tables and calls write again.
func (s *Store) Write(ctx context.Context, write func() error) error {
	if err := s.Migrate(ctx); err != nil {
		return err
	}
	err := write()
	if !sqlerr.MissingTable(err) || couchflow.EnvFrom(ctx).DryRun {
		return s.Wrap(err)
	}
	ctx = WithPurpose(ctx, ForState)
	if err := s.recreateTables(ctx); err != nil {
		return s.Wrap(s.withGrantHint(ctx, err))
	}
	return s.Wrap(write())
}

// Wrap classifies err and names the store in it, or returns nil if err is nil. If err comes
// from a standby, Wrap also ends the connections there, so that the next attempt can reach
// the primary.
func (s *Store) Wrap(err error) error {
	if err == nil {
		return nil
	}
	if sqlerr.ReadOnly(err) {
		leaveStandby(s.db)
	}
	return fmt.Errorf("%s: state database: %w", s.schema.Name, sqlerr.Classify(err))
}

// leaveStandby ends the connections of db, until it meets one that can write.
func leaveStandby(db *sql.DB) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	// A handle that borrows from another pool counts no connections of its own.
	const usualPoolSize = 4
	for range max(db.Stats().OpenConnections, usualPoolSize) {
		if _, err := db.ExecContext(ctx, sqlerr.EndReadOnlySession); !sqlerr.SessionEnded(err) {
			return
		}
	}
}
