package sqlsink

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"time"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/state/statedb"
)

const defaultPoolSize = 8

// A Handle is the part of a [Database] that all drivers of database/sql share.
type Handle struct {
	DB *sql.DB
	// OwnsDB is set if Close is to close DB.
	OwnsDB bool
	slots  Slots
	// Render returns the calls that carry out a statement. A Select, Lookup or Page has exactly one.
	Render    func(s *Statement, rows Rows) []Call
	TxOptions *sql.TxOptions
	// BeforeCommit, if set, is the last statement of each transaction.
	BeforeCommit string
	// IdleTimeoutSQL, if set, returns a statement that makes the server drop the connection
	// once it has been idle for the given time, and a statement that undoes this.
	IdleTimeoutSQL func(time.Duration) (set, undo string)
	// NeedsReconnect, if set, reports whether the connections are of no more use after an
	// error, for instance because their server has become a replica.
	NeedsReconnect func(error) bool
	// Watch, if set, interrupts the calls on conn when ctx ends, until stop is called.
	// It is for a driver that does not do so itself.
	Watch func(ctx context.Context, conn *sql.Conn) (stop func())
}

// A Call is SQL with its arguments.
type Call struct {
	SQL  string
	Args []any
}

// OpenHandle returns a Handle for the fields URL and DB of a Config, of which exactly one
// must be set. An error of newConnector is reported as the URL's, unless it names a field.
func OpenHandle(url string, db *sql.DB, newConnector func(url string) (driver.Connector, error)) (Handle, error) {
	if (url == "") == (db == nil) {
		return Handle{}, driverutil.FieldErrorf("URL", "set either %s or %s", errs.Field("URL"), errs.Field("DB"))
	}
	if db != nil {
		return BorrowHandle(db), nil
	}
	connector, err := newConnector(url)
	if _, namesField := errors.AsType[*couchflow.FieldError](err); namesField {
		return Handle{}, err
	}
	if err != nil {
		return Handle{}, &couchflow.FieldError{Field: "URL", Err: err}
	}
	db = sql.OpenDB(connector)
	db.SetMaxOpenConns(defaultPoolSize)
	db.SetMaxIdleConns(defaultPoolSize)
	db.SetConnMaxIdleTime(3 * time.Minute) // A firewall may silently drop an idle connection.
	return Handle{DB: db, OwnsDB: true}, nil
}

// BorrowHandle returns a Handle that uses at most half of the caller's connections.
func BorrowHandle(db *sql.DB) Handle {
	h := Handle{DB: db}
	if size := db.Stats().MaxOpenConnections; size > 0 {
		h.slots = NewSlots(size / 2)
	}
	return h
}

// Limits implements [Database]. Of its own pool, which may have been resized, the sink leaves one connection for other work.
func (h Handle) Limits() couchflow.Limits {
	if size := h.DB.Stats().MaxOpenConnections; h.OwnsDB && size > 0 {
		return NewSlots(size - 1).Limits()
	}
	return h.slots.Limits()
}

// Close implements [Database].
func (h Handle) Close() error {
	if !h.OwnsDB {
		return nil
	}
	return h.DB.Close()
}

// Flatten returns the arguments of a statement that has a placeholder for each value.
// It does not call bind for NULL.
func Flatten(s *Statement, rows Rows, bind func(c *Column, text string) any) []any {
	args := make([]any, 0, len(rows)*len(s.Columns))
	for _, row := range rows {
		for i, value := range row {
			var arg any
			if value.Valid {
				arg = bind(s.Columns[i], value.String)
			}
			args = append(args, arg)
		}
	}
	return args
}

// ProbeCall returns the statement's call for one row of NULLs.
func (h Handle) ProbeCall(s *Statement) Call { return h.Render(s, Rows{make(Row, len(s.Columns))})[0] }

// withConn runs use on one connection of the pool.
func (h Handle) withConn(ctx context.Context, use func(*sql.Conn) error) error {
	release, err := h.slots.Take(ctx)
	if err != nil {
		return err
	}
	defer release()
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
		h.DiscardIdle(ctx)
	}
	if err != nil && h.Watch != nil && ctx.Err() != nil && !errors.Is(err, ctx.Err()) {
		return fmt.Errorf("%w: %w", ctx.Err(), err) // The driver knows only that it was interrupted.
	}
	return err
}

// DiscardIdle closes the connections that nobody is using.
func (h Handle) DiscardIdle(ctx context.Context) {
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

// ExecDDL implements [Database].
func (h Handle) ExecDDL(ctx context.Context, statement string) error {
	return h.withConn(ctx, func(conn *sql.Conn) error {
		_, err := conn.ExecContext(ctx, statement)
		return err
	})
}

// Query implements [Database].
func (h Handle) Query(ctx context.Context, text string, args ...any) (rows Rows, err error) {
	err = h.withConn(ctx, func(conn *sql.Conn) error {
		rows, err = readAll(conn.QueryContext(ctx, text, args...))
		return err
	})
	return rows, err
}

// Read implements [Database].
func (h Handle) Read(ctx context.Context, s *Statement, rows Rows, visit func(Row)) error {
	call := h.Render(s, rows)[0]
	return h.withConn(ctx, func(conn *sql.Conn) error {
		result, err := conn.QueryContext(ctx, call.SQL, call.Args...)
		if err != nil {
			return err
		}
		return readEach(result, visit)
	})
}

// readAll takes the results of QueryContext, and returns all the rows as text.
func readAll(result *sql.Rows, err error) (Rows, error) {
	if err != nil {
		return nil, err
	}
	var rows Rows
	err = readEach(result, func(row Row) { rows = append(rows, row) })
	return rows, err
}

// readEach gives visit each row as text, and closes result.
func readEach(result *sql.Rows, visit func(Row)) error {
	defer func() { _ = result.Close() }()
	names, err := result.Columns()
	if err != nil {
		return err
	}
	targets := make([]any, len(names))
	for result.Next() {
		row := make(Row, len(names))
		for i := range row {
			targets[i] = &row[i]
		}
		if err := result.Scan(targets...); err != nil {
			return err
		}
		visit(row)
	}
	return result.Err()
}

// Transact implements [Database].
func (h Handle) Transact(ctx context.Context, work func(Tx) error) error {
	return h.withConn(ctx, func(conn *sql.Conn) error {
		if h.IdleTimeoutSQL != nil {
			lease := couchflow.EnvFrom(ctx).Lease.Duration
			set, undo := h.IdleTimeoutSQL(min(cmp.Or(lease, IdleTimeout), IdleTimeout))
			if _, err := conn.ExecContext(ctx, set); err != nil {
				return err
			}
			defer func() { _, _ = conn.ExecContext(ctx, undo) }() // At worst, the connection ends early.
		}
		return statedb.Transact(ctx, conn, h.TxOptions, func(tx *sql.Tx) error {
			err := work(handleTx{tx, h.Render})
			if err == nil && h.BeforeCommit != "" {
				_, err = tx.ExecContext(ctx, h.BeforeCommit)
			}
			return err
		})
	})
}

// A handleTx is the [Tx] of a Handle.
type handleTx struct {
	tx     *sql.Tx
	render func(*Statement, Rows) []Call
}

func (t handleTx) Run(ctx context.Context, s *Statement, rows Rows) (Rows, error) {
	for _, call := range t.render(s, rows) {
		if s.Verb == Select {
			found, err := t.Query(ctx, call.SQL, call.Args...)
			return found, s.Wrap(err)
		}
		if err := t.Exec(ctx, call.SQL, call.Args...); err != nil {
			return nil, s.Wrap(err)
		}
	}
	return nil, nil
}

func (t handleTx) Exec(ctx context.Context, text string, args ...any) error {
	_, err := t.tx.ExecContext(ctx, text, args...)
	return err
}

func (t handleTx) Query(ctx context.Context, text string, args ...any) (Rows, error) {
	return readAll(t.tx.QueryContext(ctx, text, args...))
}
