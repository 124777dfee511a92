package dlq

import (
	"cmp"
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/sqltable"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// SQL keeps dead letters in the table couchflow_dead_letters of a PostgreSQL or
// SQLite database, and creates it if it is missing. They are as durable as the
// handle's commits. For a job with a lease it also keeps the table
// couchflow_dead_letter_epochs, by which it refuses the letters of an earlier run.
type SQL struct {
	table  sqltable.Table
	epochs sqltable.Table // has the epoch of each job's latest run under a lease
}

// NewSQL returns a queue in db, which stays the caller's to close. The sinks for
// both databases offer their handle as DB.
func NewSQL(db *sql.DB) *SQL {
	return &SQL{
		table: sqltable.Table{
			DB: db, Owner: "dlq", Name: "couchflow_dead_letters",
			// summary is letter without the bodies, for listing. epoch is that of a lease, or 0.
			Columns: "job_id TEXT NOT NULL, doc_key TEXT NOT NULL, summary TEXT NOT NULL, letter TEXT NOT NULL, epoch BIGINT NOT NULL, PRIMARY KEY (job_id, doc_key)",
		},
		epochs: sqltable.Table{
			DB: db, Owner: "dlq", Name: "couchflow_dead_letter_epochs",
			Columns: "job_id TEXT NOT NULL PRIMARY KEY, epoch BIGINT NOT NULL",
		},
	}
}

// rowKey is a hash because the queue must take the very ids that the database
// refused: those with NUL, or too long for an index.
func rowKey(key couchflow.DocKey) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d:%s%s", len(key.Origin), key.Origin, key.ID))
	return hex.EncodeToString(sum[:])
}

// Start creates the table, except in a dry run. Under a lease, it records the run's epoch.
func (s *SQL) Start(ctx context.Context, env couchflow.Env) error {
	ctx = couchflow.ContextWithEnv(ctx, env)
	if err := s.table.Ensure(ctx); err != nil {
		return err
	}
	if env.Lease.Epoch == 0 {
		return nil
	}
	return s.epochs.Write(ctx, func() error {
		_, err := s.epochs.DB.ExecContext(ctx, `
			INSERT INTO couchflow_dead_letter_epochs (job_id, epoch) VALUES ($1, $2)
			ON CONFLICT (job_id) DO UPDATE SET epoch = excluded.epoch
			WHERE couchflow_dead_letter_epochs.epoch < excluded.epoch`, env.Lease.Job, env.Lease.Epoch)
		return err
	})
}

// Check tests the connection, and that the table can be read if it exists.
func (s *SQL) Check(ctx context.Context) error { return s.table.Check(ctx) }

// rowsAtOnce bounds a statement. There are no transactions, which a frozen process could hold open.
const rowsAtOnce = 128

// Put implements [couchflow.DLQ]. Under a lease, it fails with [couchflow.ErrFenced] once
// a later run has started, which may have stored a newer change of the document.
func (s *SQL) Put(ctx context.Context, letters []couchflow.DeadLetter) error {
	for chunk := range slices.Chunk(letters, rowsAtOnce) {
		if err := s.table.Write(ctx, func() error { return s.put(ctx, chunk) }); err != nil {
			return err
		}
	}
	return nil
}

func (s *SQL) put(ctx context.Context, letters []couchflow.DeadLetter) error {
	lease := couchflow.EnvFrom(ctx).Lease
	args := []any{lease.Epoch}
	condition := "TRUE"
	if lease.Epoch != 0 {
		args = append(args, lease.Job)
		condition = "NOT EXISTS (SELECT 1 FROM couchflow_dead_letter_epochs WHERE job_id = $2 AND epoch > $1)"
	}

	var rows []string
	seen := map[[2]string]bool{}
	for _, l := range slices.Backward(letters) {
		key := [2]string{l.Job, rowKey(l.Change.Key())}
		if seen[key] {
			continue
		}
		seen[key] = true
		summary, summaryErr := encode(withoutBodies(l))
		letter, letterErr := encode(l)
		if err := cmp.Or(summaryErr, letterErr); err != nil {
			return err
		}
		n := len(args)
		args = append(args, key[0], key[1], string(summary), string(letter))
		rows = append(rows, fmt.Sprintf("($%d, $%d, $%d, $%d)", n+1, n+2, n+3, n+4))
	}

	result, err := s.table.DB.ExecContext(ctx, `
		INSERT INTO couchflow_dead_letters (epoch, job_id, doc_key, summary, letter)
		SELECT CAST($1 AS BIGINT), letters.* FROM (VALUES `+strings.Join(rows, ", ")+`) AS letters WHERE `+condition+`
		ON CONFLICT (job_id, doc_key) DO UPDATE SET epoch = excluded.epoch, summary = excluded.summary, letter = excluded.letter
		WHERE excluded.epoch = 0 OR couchflow_dead_letters.epoch <= excluded.epoch`, args...)
	if err != nil {
		return err
	}
	stored, err := result.RowsAffected()
	if err == nil && stored < int64(len(rows)) {
		return couchflow.Fatal(couchflow.ErrFenced)
	}
	return err
}

// List implements [couchflow.DLQ].
func (s *SQL) List(ctx context.Context, q couchflow.DLQQuery) ([]couchflow.DeadLetter, error) {
	letters, err := s.list(ctx, q)
	return letters, s.wrapRead(err)
}

func (s *SQL) list(ctx context.Context, q couchflow.DLQQuery) (letters []couchflow.DeadLetter, err error) {
	column := "letter"
	if q.OmitBodies {
		column = "summary"
	}
	query, args := "SELECT "+column+" FROM couchflow_dead_letters WHERE job_id = $1", []any{q.Job}
	and := func(clause string, arg any) {
		args = append(args, arg)
		query += fmt.Sprintf(clause, len(args))
	}
	if q.Key.ID != "" {
		and(" AND doc_key = $%d", rowKey(q.Key))
	}
	if q.After.ID != "" {
		and(" AND doc_key > $%d", rowKey(q.After))
	}
	if query += " ORDER BY doc_key"; q.Limit > 0 {
		and(" LIMIT $%d", q.Limit)
	}

	rows, err := s.table.DB.QueryContext(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		var data []byte
		if err := rows.Scan(&data); err != nil {
			return nil, err
		}
		letter, err := decode(data, q.OmitBodies)
		if err != nil {
			return nil, err
		}
		letters = append(letters, letter)
	}
	return letters, rows.Err()
}

// Delete implements [couchflow.DLQ]. Under a lease, it leaves alone the entries of a later run.
func (s *SQL) Delete(ctx context.Context, job string, keys []couchflow.DocKey) error {
	// Most jobs have no entries, and one read is cheaper than a write for each chunk.
	mayHaveEntries, err := s.mayHaveEntries(ctx, job)
	if err != nil || !mayHaveEntries {
		return s.wrapRead(err)
	}
	for chunk := range slices.Chunk(keys, rowsAtOnce) {
		args, marks := []any{job, cmp.Or(couchflow.EnvFrom(ctx).Lease.Epoch, math.MaxInt64)}, make([]string, len(chunk))
		for i, key := range chunk {
			args, marks[i] = append(args, rowKey(key)), fmt.Sprintf("$%d", i+3)
		}
		statement := "DELETE FROM couchflow_dead_letters WHERE job_id = $1 AND epoch <= $2 AND doc_key IN (" + strings.Join(marks, ", ") + ")"
		if _, err := s.table.DB.ExecContext(ctx, statement, args...); err != nil {
			return s.wrapRead(err)
		}
	}
	return nil
}

func (s *SQL) mayHaveEntries(ctx context.Context, job string) (may bool, err error) {
	query := `SELECT EXISTS (SELECT 1 FROM couchflow_dead_letters WHERE job_id = $1)`
	if !sqltable.IsSQLite(s.table.DB) {
		query += " OR pg_is_in_recovery()" // A standby may be behind.
	}
	err = s.table.DB.QueryRowContext(ctx, query, job).Scan(&may)
	return may, err
}

// Erase implements [couchflow.Eraser], for what the database keeps of entries that were
// deleted. On SQLite it rewrites the file.
func (s *SQL) Erase(ctx context.Context, _ []couchflow.Change) (couchflow.Erasure, error) {
	if sqltable.IsSQLite(s.table.DB) {
		return couchflow.Erasure{}, s.table.Wrap(sqltable.DropDeletedText(ctx, s.table.DB))
	}
	return couchflow.Erasure{Unreachable: []string{
		"if the documents ever had dead letters, PostgreSQL keeps those in its data files until they are vacuumed and overwritten, and in its WAL and backups until those expire",
	}}, nil
}

// Count implements [couchflow.DLQ].
func (s *SQL) Count(ctx context.Context, job string) (n int, err error) {
	err = s.table.DB.QueryRowContext(ctx, `SELECT count(*) FROM couchflow_dead_letters WHERE job_id = $1`, job).Scan(&n)
	return n, s.wrapRead(err)
}

// wrapRead takes a table that does not exist yet for an empty one.
func (s *SQL) wrapRead(err error) error {
	if sqlerr.MissingTable(err) {
		return nil
	}
	return s.table.Wrap(err)
}
