package store

import (
	"context"
	"database/sql"

	"github.com/couchflow/couchflow/internal/state/statedb"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// A querier is a pool or a transaction.
type querier interface {
	ExecContext(context.Context, string, ...any) (sql.Result, error)
	QueryContext(context.Context, string, ...any) (*sql.Rows, error)
}

// A database runs statements, and classifies their errors.
type database struct {
	querier querier
	wrap    func(error) error
	// These are nil in a transaction.
	pool   *sql.DB
	tables *statedb.Store
}

func newDatabase(pool *sql.DB) database {
	tables := statedb.NewStore(pool, schema)
	return database{querier: pool, pool: pool, tables: tables, wrap: tables.Wrap}
}

func (d database) exec(ctx context.Context, statement string, args ...any) error {
	_, err := d.querier.ExecContext(ctx, statement, args...)
	return d.wrap(err)
}

// execAny runs a statement, and reports whether it changed any row.
func (d database) execAny(ctx context.Context, statement string, args ...any) (bool, error) {
	changed, err := d.execCounting(ctx, statement, args...)
	return changed > 0, err
}

// execCounting runs a statement, and returns the number of rows that it changed.
func (d database) execCounting(ctx context.Context, statement string, args ...any) (int, error) {
	result, err := d.querier.ExecContext(ctx, statement, args...)
	if err != nil {
		return 0, d.wrap(err)
	}
	changed, err := result.RowsAffected()
	return int(changed), d.wrap(err)
}

// query calls scan for each row of a query.
func (d database) query(ctx context.Context, scan func(*sql.Rows) error, statement string, args ...any) error {
	return d.wrap(forEachRow(ctx, d.querier, scan, statement, args...))
}

func forEachRow(ctx context.Context, db querier, scan func(*sql.Rows) error, statement string, args ...any) error {
	rows, err := db.QueryContext(ctx, statement, args...)
	if err != nil {
		return err
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		if err := scan(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}

// into returns the scan function for a query with at most one row.
func into(targets ...any) func(*sql.Rows) error {
	return func(rows *sql.Rows) error { return rows.Scan(targets...) }
}

// isMissing reports whether err tells of a table, or a SQLite file, that a dry run did not create.
func isMissing(err error) bool { return sqlerr.MissingTable(err) }
