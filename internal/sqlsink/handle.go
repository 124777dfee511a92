package sqlsink

import (
	"cmp"
	"context"
	"database/sql"
	"strconv"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/sqltable"
)

// A Handle is the part of a [Database] that all drivers of database/sql share.
type Handle struct {
	DB *sql.DB
	// Spell returns the calls that carry out a statement: one for a Select.
	Spell func(s *Statement, rows Rows) []Call
	// Options are those of each transaction, and LastStatement is run at its end.
	Options       *sql.TxOptions
	LastStatement string
	// EndIfSilent, if it is set, returns statements that make the server drop a connection
	// that is silent for a time, and that undo this.
	EndIfSilent func(time.Duration) (set, undo string)
}

// A Call is a statement with its arguments.
type Call struct {
	SQL  string
	Args []any
}

// Flatten returns the arguments of a statement that has a placeholder for each
// value. bind is not called for NULL.
func Flatten(s *Statement, rows Rows, bind func(c *Column, text string) any) []any {
	args := make([]any, 0, len(rows)*len(s.Columns))
	for _, row := range rows {
		for i, value := range row {
			if args = append(args, nil); value.Valid {
				args[len(args)-1] = bind(s.Columns[i], value.String)
			}
		}
	}
	return args
}

// Define implements [Database].
func (h Handle) Define(ctx context.Context, statement string) error {
	_, err := h.DB.ExecContext(ctx, statement)
	return err
}

// Query returns all that a query gives, as text.
func (h Handle) Query(ctx context.Context, query string, args ...any) (Rows, error) {
	return readAll(h.DB.QueryContext(ctx, query, args...))
}

func readAll(result *sql.Rows, err error) (rows Rows, _ error) {
	if err != nil {
		return nil, err
	}
	defer func() { _ = result.Close() }()
	names, err := result.Columns()
	for err == nil && result.Next() {
		row, targets := make(Row, len(names)), make([]any, len(names))
		for i := range row {
			targets[i] = &row[i]
		}
		rows, err = append(rows, row), result.Scan(targets...)
	}
	return rows, cmp.Or(err, result.Err())
}

// Transact implements [Database].
func (h Handle) Transact(ctx context.Context, work func(Tx) error) error {
	var db sqltable.Beginner = h.DB
	if lease := couchflow.EnvFrom(ctx).Lease.Duration; lease > 0 && h.EndIfSilent != nil {
		conn, err := h.DB.Conn(ctx)
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close() }()
		set, undo := h.EndIfSilent(lease)
		if _, err := conn.ExecContext(ctx, set); err != nil {
			return err
		}
		defer func() { _, _ = conn.ExecContext(ctx, undo) }() // At worst, the connection ends early.
		db = conn
	}
	return sqltable.Transact(ctx, db, h.Options, func(tx *sql.Tx) error {
		err := work(handleTx{tx, h.Spell})
		if err == nil && h.LastStatement != "" {
			_, err = tx.ExecContext(ctx, h.LastStatement)
		}
		return err
	})
}

type handleTx struct {
	tx    *sql.Tx
	spell func(*Statement, Rows) []Call
}

func (t handleTx) Exec(ctx context.Context, s *Statement, rows Rows) error {
	for _, call := range t.spell(s, rows) {
		if _, err := t.tx.ExecContext(ctx, call.SQL, call.Args...); err != nil {
			return s.Wrap(err)
		}
	}
	return nil
}

func (t handleTx) Select(ctx context.Context, s *Statement, rows Rows) (Rows, error) {
	call := t.spell(s, rows)[0]
	found, err := readAll(t.tx.QueryContext(ctx, call.SQL, call.Args...))
	return found, s.Wrap(err)
}

func (t handleTx) ExecText(ctx context.Context, text string) error {
	_, err := t.tx.ExecContext(ctx, text)
	return err
}

func (t handleTx) SelectText(ctx context.Context, text string) (Rows, error) {
	return readAll(t.tx.QueryContext(ctx, text))
}

// Number returns a value of a catalogue, or 0 for NULL.
func Number(value sql.NullString) int {
	n, _ := strconv.Atoi(value.String)
	return n
}

// True reports whether a value of a catalogue is 1.
func True(value sql.NullString) bool { return value.String == "1" }
