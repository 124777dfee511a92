package store

import (
	"context"
	"database/sql"
	"time"
)

// A Failure is the last error of a job, or of a part of one, that has not worked since.
type Failure struct {
	// Error is JSON.
	Error string
	At    time.Time
}

// Failures returns the stored failures, by the name of their part.
func (s *Store) Failures(ctx context.Context) (map[string]Failure, error) {
	return s.readFailures(ctx, `TRUE`)
}

// isOfJob is the SQL condition for the failures of all the parts of the job $1.
const isOfJob = `(job_id = $1 OR substr(job_id, 1, length($1) + 1) = $1 || '@')`

// FailuresOf is like Failures, for the parts of one job.
func (s *Store) FailuresOf(ctx context.Context, jobID string) (map[string]Failure, error) {
	return s.readFailures(ctx, isOfJob, jobID)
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

// SaveFailure replaces the failure of the part with the given name. A zero failure deletes it.
func (s *Store) SaveFailure(ctx context.Context, name string, failure Failure) error {
	if failure.Error == "" {
		return s.db.exec(ctx, `DELETE FROM couchflow_failures WHERE job_id = $1`, name)
	}
	return s.db.exec(ctx, `
		INSERT INTO couchflow_failures (job_id, error, failed_at) VALUES ($1, $2, $3)
		ON CONFLICT (job_id) DO UPDATE SET error = excluded.error, failed_at = excluded.failed_at`, name, failure.Error, failure.At.UnixMilli())
}

func deleteFailures(ctx context.Context, db database, jobID string) error {
	return db.exec(ctx, `DELETE FROM couchflow_failures WHERE `+isOfJob, jobID)
}
