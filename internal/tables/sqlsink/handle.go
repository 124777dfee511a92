package sqlsink

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/sqltable"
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
	// NeedsReconnect, if it is set, reports whether the connections are of no more use
	// after an error, for instance since their server has become a replica.
	NeedsReconnect func(error) bool
	// Watch, if it is set, interrupts the calls on conn when ctx ends, until stop is called.
	// It is for a driver that does not do so itself.
	Watch func(ctx context.Context, conn *sql.Conn) (stop func())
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

// withConn runs use on one connection of the pool.
func (h Handle) withConn(ctx context.Context, use func(*sql.Conn) error) error {
	conn, err := h.DB.Conn(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	stopWatching := func() {}
	if h.Watch != nil {
		stopWatching = h.Watch(ctx, conn)
	}
	err = use(conn)
	stopWatching()
	if err != nil && h.NeedsReconnect != nil && h.NeedsReconnect(err) {
		discard(conn)
		h.discardIdle(ctx)
	}
	if err != nil && h.Watch != nil && ctx.Err() != nil && !errors.Is(err, ctx.Err()) {
		return fmt.Errorf("%w: %w", ctx.Err(), err) // The driver knows only that it was interrupted.
	}
	return err
}

// discardIdle closes the connections that nobody is using.
func (h Handle) discardIdle(ctx context.Context) {
	for range h.DB.Stats().Idle {
		conn, err := h.DB.Conn(ctx)
		if err != nil {
			return
		}
		discard(conn)
	}
}

// discard closes a connection, which would otherwise return to its pool.
func discard(conn *sql.Conn) {
	_ = conn.Raw(func(any) error { return driver.ErrBadConn })
}

// Define implements [Database].
func (h Handle) Define(ctx context.Context, statement string) error {
	return h.withConn(ctx, func(conn *sql.Conn) error {
		_, err := conn.ExecContext(ctx, statement)
		return err
	})
}

// SelectText implements [Database].
func (h Handle) SelectText(ctx context.Context, text string) (Rows, error) { return h.Query(ctx, text) }

// Query returns all that a query gives, as text.
func (h Handle) Query(ctx context.Context, query string, args ...any) (Rows, error) {
	return h.QueryAndCheck(ctx, func(Rows) error { return nil }, query, args...)
}

// QueryAndCheck is Query, and treats an error of check as one of the connection that gave the rows.
func (h Handle) QueryAndCheck(ctx context.Context, check func(Rows) error, query string, args ...any) (rows Rows, err error) {
	err = h.withConn(ctx, func(conn *sql.Conn) error {
		rows, err = readAll(conn.QueryContext(ctx, query, args...))
		if err != nil {
			return err
		}
		return check(rows)
	})
	return rows, err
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
	return h.withConn(ctx, func(conn *sql.Conn) error {
		if h.EndIfSilent != nil {
			lease := couchflow.EnvFrom(ctx).Lease.Duration
			set, undo := h.EndIfSilent(min(cmp.Or(lease, MaxSilence), MaxSilence))
			if _, err := conn.ExecContext(ctx, set); err != nil {
				return err
			}
			defer func() { _, _ = conn.ExecContext(ctx, undo) }() // At worst, the connection ends early.
		}
		return sqltable.Transact(ctx, conn, h.Options, func(tx *sql.Tx) error {
			err := work(handleTx{tx, h.Spell})
			if err == nil && h.LastStatement != "" {
				_, err = tx.ExecContext(ctx, h.LastStatement)
			}
			return err
		})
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

func (t handleTx) ExecText(ctx context.Context, text string, args ...string) error {
	values := make([]any, len(args))
	for i, arg := range args {
		values[i] = arg
	}
	_, err := t.tx.ExecContext(ctx, text, values...)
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
