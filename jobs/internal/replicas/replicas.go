// Package replicas lets managers that share a PostgreSQL database see and call each other.
// Nothing here decides who may write: that is for the leases. Its rows are short-lived.
package replicas

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/couchflow/couchflow/internal/state/sqltable"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// A Board is one replica's view of the two tables.
type Board struct {
	id             string
	reports, calls sqltable.Table
}

// NewBoard does no I/O.
func NewBoard(db *sql.DB, id string) *Board {
	return &Board{
		id:      id,
		reports: sqltable.Table{DB: db, Owner: "jobs", Name: "couchflow_replicas", Columns: "id TEXT PRIMARY KEY, ends_at TIMESTAMPTZ NOT NULL, report TEXT NOT NULL"},
		calls: sqltable.Table{
			DB: db, Owner: "jobs", Name: "couchflow_calls",
			Columns: "id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, caller TEXT NOT NULL, replica TEXT NOT NULL, request TEXT NOT NULL, reply TEXT",
		},
	}
}

// A Message is a report with its replica's id, or a request with its own.
type Message struct{ ID, Body string }

func (b *Board) query(ctx context.Context, statement string, args ...any) (messages []Message, _ error) {
	rows, err := b.reports.DB.QueryContext(ctx, statement, args...)
	if err != nil {
		return nil, b.reports.Wrap(err)
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		var m Message
		if err := rows.Scan(&m.ID, &m.Body); err != nil {
			return nil, b.reports.Wrap(err)
		}
		messages = append(messages, m)
	}
	return messages, b.reports.Wrap(rows.Err())
}

// Join creates the tables, and clears away what replicas that are long gone have left.
func (b *Board) Join(ctx context.Context) (isFirst bool, _ error) {
	if err := errors.Join(b.reports.Ensure(ctx), b.calls.Ensure(ctx)); err != nil {
		return false, err
	}
	_, err := b.query(ctx, `
		WITH gone AS (DELETE FROM couchflow_replicas WHERE ends_at < now() - interval '1 hour')
		DELETE FROM couchflow_calls WHERE caller NOT IN (SELECT id FROM couchflow_replicas)`)
	if err != nil {
		return false, err
	}
	others, err := b.Others(ctx)
	return err == nil && len(others) == 0, err
}

// Post says that this replica is there for so long.
func (b *Board) Post(ctx context.Context, report string, lasts time.Duration) error {
	_, err := b.query(ctx, `
		INSERT INTO couchflow_replicas VALUES ($1, clock_timestamp() + make_interval(secs => $2), $3)
		ON CONFLICT (id) DO UPDATE SET ends_at = excluded.ends_at, report = excluded.report`, b.id, lasts.Seconds(), report)
	return err
}

// Stay makes the last report last so long from now.
func (b *Board) Stay(ctx context.Context, lasts time.Duration) error {
	_, err := b.query(ctx, `UPDATE couchflow_replicas SET ends_at = clock_timestamp() + make_interval(secs => $2) WHERE id = $1`, b.id, lasts.Seconds())
	return err
}

// IsLeased reports whether any process holds a job's lease.
func (b *Board) IsLeased(ctx context.Context, job string) (bool, error) {
	held, err := b.query(ctx, `SELECT job_id, '' FROM couchflow_leases WHERE job_id = $1 AND ends_at > clock_timestamp()`, job)
	if sqlerr.MissingTable(err) {
		return false, nil
	}
	return len(held) > 0, err
}

// Others returns the reports of the other replicas that are there.
func (b *Board) Others(ctx context.Context) ([]Message, error) {
	return b.query(ctx, `SELECT id, report FROM couchflow_replicas WHERE id <> $1 AND ends_at > clock_timestamp()`, b.id)
}

// Leave takes this replica's report down.
func (b *Board) Leave(ctx context.Context) error {
	_, err := b.query(ctx, `DELETE FROM couchflow_replicas WHERE id = $1`, b.id)
	return err
}

// ErrGone reports a replica that has left or died without replying.
var ErrGone = errors.New("the replica is gone")

// Call waits for another replica's reply.
func (b *Board) Call(ctx context.Context, replica, request string) (reply string, _ error) {
	made, err := b.query(ctx, `INSERT INTO couchflow_calls (caller, replica, request) VALUES ($1, $2, $3) RETURNING id::text, ''`, b.id, replica, request)
	if err != nil {
		return "", err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		_, _ = b.query(ctx, `DELETE FROM couchflow_calls WHERE id = $1::text::bigint`, made[0].ID) // Or else a later Join does.
	}()
	for poll := time.Tick(50 * time.Millisecond); ; <-poll {
		found, err := b.query(ctx, `
			SELECT id::text, coalesce(reply, '') FROM couchflow_calls
			WHERE id = $1::text::bigint AND (reply IS NOT NULL OR replica IN (SELECT id FROM couchflow_replicas WHERE ends_at > clock_timestamp()))`, made[0].ID)
		switch {
		case err != nil:
			return "", err
		case len(found) == 0:
			return "", ErrGone
		case found[0].Body != "":
			return found[0].Body, nil
		}
	}
}

// Requests returns those for this replica that have no reply yet.
func (b *Board) Requests(ctx context.Context) ([]Message, error) {
	return b.query(ctx, `SELECT id::text, request FROM couchflow_calls WHERE replica = $1 AND reply IS NULL`, b.id)
}

// Reply answers a request. The reply must not be empty.
func (b *Board) Reply(ctx context.Context, id, reply string) error {
	_, err := b.query(ctx, `UPDATE couchflow_calls SET reply = $2 WHERE id = $1::text::bigint`, id, reply)
	return err
}
