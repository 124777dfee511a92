package postgres

import (
	"context"
	"database/sql"
	"fmt"
	"math"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
	"github.com/couchflow/couchflow/internal/tables/sqlsink"
)

// durableCommit makes one commit synchronous. It leaves a stricter setting as it is.
const durableCommit = `SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'`

// lowerTimeout lowers the timeout $1 to $2 milliseconds for one transaction, if the server has that setting.
const lowerTimeout = `SELECT set_config($1, $2, true) WHERE current_setting($1, true)::interval NOT BETWEEN '1ms' AND ($2 || 'ms')::interval`

// A database implements [sqlsink.Database]. It uses only unnamed statements, which suit any
// pooler whatever mode the caller's pool is in.
type database struct {
	// pool may be nil if the Config is invalid.
	pool     *pgxpool.Pool
	ownsPool bool
	share    share
	// handle opens a *sql.DB on the pool when it is first called.
	handle func() *sql.DB
	// buffers holds *[]byte, to encode rows in.
	buffers sync.Pool
}

// openDatabase returns a database that can be closed, even with an error.
func openDatabase(cfg Config) (d *database, err error) {
	d = &database{pool: cfg.Pool, ownsPool: cfg.Pool == nil}
	d.handle = sync.OnceValue(func() *sql.DB { return d.share.openHandle(d.pool) })
	d.buffers.New = func() any { return new([]byte) }
	if (cfg.URL == "") == (cfg.Pool == nil) {
		return d, driverutil.FieldErrorf("URL", "set either %s or %s", errs.Field("URL"), errs.Field("Pool"))
	}
	if !d.ownsPool {
		d.share = borrowedShare(int(d.pool.Stat().MaxConns()))
		return d, nil
	}
	config, err := parseURL(cfg.URL)
	if err != nil {
		return d, &couchflow.FieldError{Field: "URL", Err: err}
	}
	d.share = ownShare(int(config.MaxConns))
	d.pool, err = pgxpool.NewWithConfig(context.Background(), config)
	return d, err
}

func (d *database) Limits() couchflow.Limits { return d.share.tables.Limits() }

func (d *database) Close() error {
	if d.pool == nil {
		return nil
	}
	err := d.handle().Close()
	if d.ownsPool {
		d.pool.Close()
	}
	return err
}

// withConn runs use on one connection of the pool. If the server is a standby, withConn closes all the pool's connections.
func (d *database) withConn(ctx context.Context, use func(context.Context, *pgx.Conn) error) error {
	return d.share.useTables(ctx, func(ctx context.Context) error {
		return d.pool.AcquireFunc(ctx, func(pooled *pgxpool.Conn) error {
			err := use(ctx, pooled.Conn())
			if sqlerr.ReadOnly(err) {
				endPoolerSession(ctx, pooled.Conn().PgConn())
				d.pool.Reset()
			}
			return err
		})
	})
}

func (d *database) CheckConnection(ctx context.Context) error {
	return d.withConn(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		if encoding := conn.PgConn().ParameterStatus("client_encoding"); encoding != "UTF8" {
			return couchflow.Fatal(fmt.Errorf("the connection's client_encoding is %s, which would garble text; set it to UTF8", encoding))
		}
		return requireWritable(ctx, conn.PgConn())
	})
}

func (d *database) Query(ctx context.Context, text string, args ...any) (rows sqlsink.Rows, err error) {
	err = d.withConn(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		result := conn.PgConn().ExecParams(ctx, text, toBytes(args...), nil, nil, nil).Read()
		if result.Err == nil {
			rows = rowsOf(result)
		}
		return result.Err
	})
	return rows, err
}

// toBytes converts arguments that are strings or nil.
func toBytes(args ...any) [][]byte {
	values := make([][]byte, len(args))
	for i, arg := range args {
		if arg != nil {
			values[i] = []byte(arg.(string))
		}
	}
	return values
}

func rowsOf(result *pgconn.Result) sqlsink.Rows {
	rows := make(sqlsink.Rows, len(result.Rows))
	for i, values := range result.Rows {
		rows[i] = rowOf(values)
	}
	return rows
}

func (d *database) ExecDDL(ctx context.Context, statement string) error {
	_, err := d.Query(ctx, statement)
	return err
}

func (d *database) Probe(ctx context.Context, s *sqlsink.Statement) error {
	_, err := d.Query(ctx, "EXPLAIN "+render(s), make([]any, len(s.Columns))...)
	return err
}

func (d *database) Transact(ctx context.Context, work func(sqlsink.Tx) error) error {
	// The pool drops a connection whose rollback failed.
	return d.withConn(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		tx := &transaction{conn: conn, buffers: &d.buffers}
		// At a stricter level, a transaction would fail whenever another had updated couchflow_stamps first.
		tx.queue("BEGIN ISOLATION LEVEL READ COMMITTED", nil, nil)
		tx.queue(durableCommit, nil, nil)
		queueTimeouts(ctx, tx)
		err := work(tx)
		if err == nil {
			err = tx.flushQueued(ctx)
		}
		if err != nil {
			_ = conn.PgConn().Exec(ctx, "ROLLBACK").Close()
			return err
		}
		// COMMIT is sent alone. If it were sent with the rest, the write of a dead process
		// could wait for a lock, and then overwrite newer rows.
		return conn.PgConn().Exec(ctx, "COMMIT").Close()
	})
}

// queueTimeouts has the server end a transaction whose client is silently cut off,
// which would otherwise keep its locks for hours.
func queueTimeouts(ctx context.Context, tx *transaction) {
	lower := func(setting string, timeout time.Duration) {
		milliseconds := strconv.FormatInt(min(timeout.Milliseconds(), math.MaxInt32), 10)
		tx.queue(lowerTimeout, nil, toBytes(setting, milliseconds))
	}
	idleTimeout := sqlsink.IdleTimeout
	if deadline, ok := ctx.Deadline(); ok {
		// A second later, so that the error is the client's own.
		timeLeft := max(time.Until(deadline), 0) + time.Second
		idleTimeout = min(idleTimeout, timeLeft)
		// This setting also covers a message that is cut short. It came with PostgreSQL 17.
		lower("transaction_timeout", timeLeft)
	}
	lower("idle_in_transaction_session_timeout", idleTimeout)
}
