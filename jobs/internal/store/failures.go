package store

import (
	"context"
	"database/sql"
	"time"
)

// A Failure is the last error of a job that has not worked since.
type Failure struct {
	// Error is JSON.
	Error string
	At    time.Time
}

// Failures returns the stored failures, by job ID.
func (s *Store) Failures(ctx context.Context) (map[string]Failure, error) {
	return s.readFailures(ctx, `TRUE`)
}

// Failure returns the stored failure of a job, which is zero if there is none.
func (s *Store) Failure(ctx context.Context, jobID string) (Failure, error) {
	failures, err := s.readFailures(ctx, `job_id = $1`, jobID)
	return failures[jobID], err
}

func (s *Store) readFailures(ctx context.Context, condition string, args ...any) (map[string]Failure, error) {
	failures := map[string]Failure{}
	scan := func(rows *sql.Rows) error {
		var jobID, text string
		var at int64
		err := rows.Scan(&jobID, &text, &at)
		failures[jobID] = Failure{Error: text, At: time.UnixMilli(at)}
		return err
	}
	err := s.db.query(ctx, scan, `SELECT job_id, error, failed_at FROM couchflow_failures WHERE `+condition, args...)
	if isMissing(err) {
		return nil, nil
	}
	return failures, err
}

// SaveFailure replaces the failure of a job. A zero failure deletes it.
func (s *Store) SaveFailure(ctx context.Context, jobID string, failure Failure) error {
	if failure.Error == "" {
		return deleteFailure(ctx, s.db, jobID)
	}
	return s.db.exec(ctx, `
		INSERT INTO couchflow_failures (job_id, error, failed_at) VALUES ($1, $2, $3)
		ON CONFLICT (job_id) DO UPDATE SET error = excluded.error, failed_at = excluded.failed_at`, jobID, failure.Error, failure.At.UnixMilli())
}

func deleteFailure(ctx context.Context, db database, jobID string) error {
	return db.exec(ctx, `DELETE FROM couchflow_failures WHERE job_id = $1`, jobID)
}
