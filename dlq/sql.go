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
	"github.com/couchflow/couchflow/internal/state/statedb"
)

// SQL keeps dead letters in the table couchflow_dead_letters of a PostgreSQL or SQLite
// database. They are as durable as the handle's commits. The table
// couchflow_dead_letter_epochs holds the epoch of each job's latest run under a lease, so
// that the dead letters of an earlier run are refused. The queue creates and upgrades both
// tables, and records their version in couchflow_dlq_migrations.
type SQL struct {
	db        *sql.DB
	store     *statedb.Store
	namespace statedb.Namespace
	// These are the tables as they go into a statement.
	letters, epochs string
}

// An SQLOption is a setting of [NewSQL].
type SQLOption func(*SQL)

// InSchema keeps the tables in a PostgreSQL schema, which must exist, whatever the connection's
// search path says. The name is taken as it is, with its case. If a job still has dead letters
// in the search path's table, it halts with the statement that moves them.
func InSchema(name string) SQLOption {
	return func(s *SQL) { s.namespace = statedb.Namespace(name) }
}

// NewSQL returns a queue in db, which stays the caller's to close. The sinks for
// both databases offer their handle as DB.
func NewSQL(db *sql.DB, opts ...SQLOption) *SQL {
	const mainTable = "couchflow_dead_letters"
	s := &SQL{db: db}
	for _, opt := range opts {
		opt(s)
	}
	s.letters = s.namespace.Table(mainTable)
	s.epochs = s.namespace.Table("couchflow_dead_letter_epochs")
	// The column letter has the record, and summary the same without bodies, for listing.
	// epoch is the lease's, or 0 without one.
	tables := `CREATE TABLE IF NOT EXISTS ` + s.letters + ` (
  job_id TEXT NOT NULL,
  doc_key TEXT NOT NULL,
  summary TEXT NOT NULL,
  letter TEXT NOT NULL,
  epoch BIGINT NOT NULL,
  PRIMARY KEY (job_id, doc_key)
);
CREATE TABLE IF NOT EXISTS ` + s.epochs + ` (
  job_id TEXT NOT NULL PRIMARY KEY,
  epoch BIGINT NOT NULL
);`
	s.store = statedb.NewStore(db, statedb.Schema{
		Name: "dlq", Namespace: s.namespace, MainTable: mainTable, Migrations: []statedb.Migration{{Postgres: tables}},
	})
	return s
}

// DDL returns a script that creates the tables and records their version, for use in your own
// migrations. It is safe to run twice. It needs no connection, and is for PostgreSQL if the handle is nil.
func (s *SQL) DDL() (string, error) { return s.store.DDL() }

// rowKey returns the doc_key of a document. It is a hash, because the queue must accept the
// ids that the sink's database refused: those with NUL, or too long for an index.
func rowKey(key couchflow.DocKey) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d:%s%s", len(key.Origin), key.Origin, key.ID))
	return hex.EncodeToString(sum[:])
}

// Start creates or upgrades the tables, except in a dry run. Under a lease, it records the run's epoch.
// For a job of many origins it also indexes the dead letters by origin, if the account may.
// It fails if [InSchema] would hide dead letters of the job.
func (s *SQL) Start(ctx context.Context, env couchflow.Env) error {
	ctx = couchflow.ContextWithEnv(ctx, env)
	if err := s.store.Migrate(ctx); err != nil {
		return err
	}
	if _, err := s.store.CheckLeftBehind(ctx); err != nil {
		return err
	}
	if env.ManyOrigins && !env.DryRun {
		s.indexOrigins(ctx)
	}
	if env.Lease.Epoch == 0 {
		return nil
	}
	return s.store.Write(ctx, func() error {
		_, err := s.store.Exec(ctx, `
			INSERT INTO `+s.epochs+` (job_id, epoch) VALUES ($1, $2)
			ON CONFLICT (job_id) DO UPDATE SET epoch = excluded.epoch
			WHERE couchflow_dead_letter_epochs.epoch < excluded.epoch`, env.Lease.Job, env.Lease.Epoch)
		return err
	})
}

// Check tests the connection, and that the table can be read or created. Like Start, it fails for hidden dead letters.
func (s *SQL) Check(ctx context.Context) error {
	if err := s.store.Check(ctx); err != nil {
		return err
	}
	_, err := s.store.CheckLeftBehind(ctx)
	return err
}

// rowsPerStatement limits the size of a statement. The queue uses no transactions, since a
// frozen process could hold one open.
const rowsPerStatement = 128

// Put implements [couchflow.DLQ]. Under a lease, it fails with [couchflow.ErrFenced] once
// a later run has started, which may have stored a newer change of the document.
func (s *SQL) Put(ctx context.Context, deadLetters []couchflow.DeadLetter) error {
	for chunk := range slices.Chunk(deadLetters, rowsPerStatement) {
		if err := s.store.Write(ctx, func() error { return s.put(ctx, chunk) }); err != nil {
			return err
		}
	}
	return nil
}

func (s *SQL) put(ctx context.Context, deadLetters []couchflow.DeadLetter) error {
	lease := couchflow.EnvFrom(ctx).Lease
	args := []any{lease.Epoch}
	condition := "TRUE"
	if lease.Epoch != 0 {
		args = append(args, lease.Job)
		condition = "NOT EXISTS (SELECT 1 FROM " + s.epochs + " WHERE job_id = $2 AND epoch > $1)"
	}

	// An upsert cannot touch a row twice, so only the last dead letter of each document is stored.
	var rows []string
	seen := map[[2]string]bool{}
	for _, l := range slices.Backward(deadLetters) {
		docKey := rowKey(l.Change.Key())
		if seen[[2]string{l.Job, docKey}] {
			continue
		}
		seen[[2]string{l.Job, docKey}] = true
		summary, err := encode(withoutBodies(l))
		if err != nil {
			return err
		}
		whole, err := encode(l)
		if err != nil {
			return err
		}
		n := len(args)
		args = append(args, l.Job, docKey, string(summary), string(whole))
		rows = append(rows, fmt.Sprintf("($%d, $%d, $%d, $%d)", n+1, n+2, n+3, n+4))
	}

	result, err := s.store.Exec(ctx, `
		INSERT INTO `+s.letters+` (epoch, job_id, doc_key, summary, letter)
		SELECT CAST($1 AS BIGINT), letters.* FROM (VALUES `+strings.Join(rows, ", ")+`) AS letters WHERE `+condition+`
		ON CONFLICT (job_id, doc_key) DO UPDATE SET epoch = excluded.epoch, summary = excluded.summary, letter = excluded.letter
		WHERE excluded.epoch = 0 OR couchflow_dead_letters.epoch <= excluded.epoch`, args...)
	if err != nil {
		return err
	}
	stored, err := result.RowsAffected()
	if err == nil && stored < int64(len(rows)) {
		return couchflow.ErrFenced
	}
	return err
}

// List implements [couchflow.DLQ].
func (s *SQL) List(ctx context.Context, q couchflow.DLQQuery) (deadLetters []couchflow.DeadLetter, err error) {
	err = s.store.Use(ctx, func() error {
		deadLetters, err = s.list(ctx, q)
		return err
	})
	return deadLetters, err
}

func (s *SQL) listQuery(q couchflow.DLQQuery) (query string, args []any, err error) {
	column := "letter"
	if q.OmitBodies {
		column = "summary"
	}
	query = "SELECT " + column + " FROM " + s.letters + " WHERE job_id = $1"
	args = []any{q.Job}
	addClause := func(clause string, arg any) {
		args = append(args, arg)
		query += fmt.Sprintf(clause, len(args))
	}
	if q.Key.ID != "" {
		addClause(" AND doc_key = $%d", rowKey(q.Key))
	}
	if q.Origin != "" {
		sample, err := encode(couchflow.DeadLetter{Change: couchflow.Change{Origin: q.Origin}})
		if err != nil {
			return "", nil, err
		}
		addClause(" AND "+s.sameOrigin("CAST($%[1]d AS TEXT)"), string(sample))
	}
	if q.After.ID != "" {
		addClause(" AND doc_key > $%d", rowKey(q.After))
	}
	query += " ORDER BY doc_key"
	if q.Limit > 0 {
		addClause(" LIMIT $%d", q.Limit)
	}
	return query, args, nil
}

func (s *SQL) list(ctx context.Context, q couchflow.DLQQuery) (deadLetters []couchflow.DeadLetter, err error) {
	query, args, err := s.listQuery(q)
	if err != nil {
		return nil, err
	}
	rows, err := s.store.Query(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		var data []byte
		if err := rows.Scan(&data); err != nil {
			return nil, err
		}
		deadLetter, err := decode(data, q.OmitBodies)
		if err != nil {
			return nil, err
		}
		deadLetters = append(deadLetters, deadLetter)
	}
	return deadLetters, rows.Err()
}

// Delete implements [couchflow.DLQ]. Under a lease, it leaves alone the entries of a later run.
func (s *SQL) Delete(ctx context.Context, job string, keys []couchflow.DocKey) error {
	return s.store.Use(ctx, func() error { return s.delete(ctx, job, keys) })
}

func (s *SQL) delete(ctx context.Context, job string, keys []couchflow.DocKey) error {
	// Most jobs have no entries, and one read is cheaper than a write for each chunk.
	mayHaveEntries, err := s.mayHaveEntries(ctx, job)
	if err != nil || !mayHaveEntries {
		return err
	}
	maxEpoch := cmp.Or(couchflow.EnvFrom(ctx).Lease.Epoch, math.MaxInt64)
	for chunk := range slices.Chunk(keys, rowsPerStatement) {
		args := []any{job, maxEpoch}
		placeholders := make([]string, len(chunk))
		for i, key := range chunk {
			args = append(args, rowKey(key))
			placeholders[i] = fmt.Sprintf("$%d", len(args))
		}
		_, err := s.store.Exec(ctx, `
			DELETE FROM `+s.letters+`
			WHERE job_id = $1 AND epoch <= $2 AND doc_key IN (`+strings.Join(placeholders, ", ")+`)`, args...)
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *SQL) mayHaveEntries(ctx context.Context, job string) (may bool, err error) {
	query := `SELECT EXISTS (SELECT 1 FROM ` + s.letters + ` WHERE job_id = $1)`
	if !statedb.IsSQLite(s.db) {
		query += " OR pg_is_in_recovery()" // A standby may be behind.
	}
	err = s.store.QueryRow(ctx, query, job).Scan(&may)
	return may, err
}

// Erase implements [couchflow.Eraser]. On SQLite it rewrites the file, so that no deleted
// entry stays in it. On PostgreSQL it reports where deleted entries remain.
func (s *SQL) Erase(ctx context.Context, _ []couchflow.Change) (couchflow.Erasure, error) {
	if statedb.IsSQLite(s.db) {
		return couchflow.Erasure{}, s.store.Wrap(statedb.DropDeletedText(ctx, s.db))
	}
	if _, err := s.store.CheckLeftBehind(ctx); err != nil {
		return couchflow.Erasure{}, err
	}
	return couchflow.Erasure{Unreachable: []string{
		"if the documents ever had dead letters, PostgreSQL keeps those in its data files until they are vacuumed and overwritten, " +
			"and in its WAL and backups until those expire",
	}}, nil
}

// Count implements [couchflow.DLQ].
func (s *SQL) Count(ctx context.Context, job string) (n int, err error) {
	err = s.store.Use(ctx, func() error {
		return s.store.QueryRow(ctx, `SELECT count(*) FROM `+s.letters+` WHERE job_id = $1`, job).Scan(&n)
	})
	return n, err
}
