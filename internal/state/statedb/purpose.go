package statedb

import (
	"context"
	"database/sql"
)

// A Purpose says what a connection is wanted for. A sink that lends its handle to the stores
// reads it, to limit their connections.
type Purpose int

// The purposes. A context without a purpose has the zero value.
const (
	ForState Purpose = iota + 1
	ForLease
)

type purposeKey struct{}

// WithPurpose returns a context for statements that have the purpose.
func WithPurpose(ctx context.Context, p Purpose) context.Context {
	return context.WithValue(ctx, purposeKey{}, p)
}

// PurposeOf returns the purpose that [WithPurpose] has set.
func PurposeOf(ctx context.Context) Purpose {
	p, _ := ctx.Value(purposeKey{}).(Purpose)
	return p
}

// Exec runs a statement [ForState]. Like Query and QueryRow, it leaves the error unclassified.
func (s *Store) Exec(ctx context.Context, statement string, args ...any) (sql.Result, error) {
	return s.db.ExecContext(WithPurpose(ctx, ForState), statement, args...)
}

// Query runs a query [ForState].
func (s *Store) Query(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	return s.db.QueryContext(WithPurpose(ctx, ForState), query, args...)
}

// QueryRow runs a query for one row [ForState].
func (s *Store) QueryRow(ctx context.Context, query string, args ...any) *sql.Row {
	return s.db.QueryRowContext(WithPurpose(ctx, ForState), query, args...)
}
