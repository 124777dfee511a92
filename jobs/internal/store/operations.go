package store

import (
	"context"
	"database/sql"
	"errors"
	"time"
)

// An OperationState says how far an operation has come.
type OperationState string

// The states of an operation. The last three are final.
const (
	Queued    OperationState = "queued"
	Running   OperationState = "running"
	Succeeded OperationState = "succeeded"
	Failed    OperationState = "failed"
	Canceled  OperationState = "canceled"
)

// IsFinal reports whether an operation in this state has ended.
func (s OperationState) IsFinal() bool { return s != Queued && s != Running }

// isUnfinished is the SQL condition for the states that are not final.
const isUnfinished = `state IN ('queued', 'running')`

// An Operation is long work on one job.
type Operation struct {
	ID    string
	JobID string
	Kind  string
	State OperationState
	// Process is the process that runs the operation, or is meant to. If it is
	// empty, or that process has died, any process may claim the operation.
	Process string
	// Request, Progress, Result and Error are JSON, or empty. Request may name
	// documents, so it is emptied when the operation ends.
	Request, Progress, Result, Error string
	// Resume says where an interrupted operation goes on. Only [Tx.Claim] reads it, since it can be long.
	Resume               string
	CreatedAt, UpdatedAt time.Time
}

// Enqueue adds an operation.
func (tx *Tx) Enqueue(ctx context.Context, op Operation) error {
	return tx.db.exec(ctx, `
		INSERT INTO couchflow_operations (id, job_id, kind, state, process_id, request, progress, created_at, updated_at)
		VALUES ($1, $2, $3, 'queued', $4, $5, $6, $7, $7)`, op.ID, op.JobID, op.Kind, op.Process, op.Request, op.Progress, time.Now().UnixMilli())
}

// ErrNotClaimed reports an operation that has ended, or that belongs to another live process.
var ErrNotClaimed = errors.New("the operation has ended, or another process runs it")

// Claim marks an operation as running in a process, and returns it with its latest Progress
// and Resume. It may return [ErrNotClaimed].
func (tx *Tx) Claim(ctx context.Context, op Operation, process string) (Operation, error) {
	op.Process = process
	op.State = ""
	err := tx.db.query(ctx, into(&op.State, &op.Request, &op.Progress, &op.Resume), `
		UPDATE couchflow_operations SET state = 'running', process_id = $1, updated_at = $2
		WHERE id = $3 AND `+isUnfinished+` AND (process_id = $1 OR process_id NOT IN (
			SELECT id FROM couchflow_processes WHERE expires_at > `+tx.now+`))
		RETURNING state, request, progress, resume`, process, time.Now().UnixMilli(), op.ID)
	if err == nil && op.State != Running {
		return op, ErrNotClaimed
	}
	return op, err
}

// SaveProgress stores the Progress and Resume of an operation, if its Process is still running it.
// A new Resume clears the Error of an earlier attempt.
func (s *Store) SaveProgress(ctx context.Context, op Operation) error {
	return s.db.exec(ctx, `
		UPDATE couchflow_operations SET progress = $1, resume = $2, updated_at = $3, error = CASE WHEN resume = $2 THEN error ELSE '' END
		WHERE id = $4 AND process_id = $5 AND state = 'running'`, op.Progress, op.Resume, time.Now().UnixMilli(), op.ID, op.Process)
}

// SaveError stores the Error of an operation that goes on, if its Process is still running it.
func (s *Store) SaveError(ctx context.Context, op Operation) error {
	return s.db.exec(ctx, `UPDATE couchflow_operations SET error = $1 WHERE id = $2 AND process_id = $3 AND state = 'running'`,
		op.Error, op.ID, op.Process)
}

// Requeue queues an operation that belongs to a process again, for the next process or, if that is empty, for any.
func (tx *Tx) Requeue(ctx context.Context, id, process, next string) error {
	return tx.db.exec(ctx, `
		UPDATE couchflow_operations SET state = 'queued', process_id = $4, updated_at = $1
		WHERE id = $2 AND process_id = $3 AND `+isUnfinished, time.Now().UnixMilli(), id, process, next)
}

// Postpone is Requeue for a running operation that has failed for now. It stores the operation's Error.
func (tx *Tx) Postpone(ctx context.Context, op Operation, next string) error {
	return tx.db.exec(ctx, `
		UPDATE couchflow_operations SET state = 'queued', process_id = $5, error = $1, updated_at = $2
		WHERE id = $3 AND process_id = $4 AND state = 'running'`, op.Error, time.Now().UnixMilli(), op.ID, op.Process, next)
}

// Rewrite stores a new Request for an operation, and drops its Resume and Error. It returns
// [ErrNotClaimed] unless the operation's Process is still running it.
func (tx *Tx) Rewrite(ctx context.Context, op Operation) error {
	isClaimed, err := tx.db.execAny(ctx, `
		UPDATE couchflow_operations SET request = $1, resume = '', error = '', updated_at = $2
		WHERE id = $3 AND process_id = $4 AND state = 'running'`, op.Request, time.Now().UnixMilli(), op.ID, op.Process)
	if err == nil && !isClaimed {
		return ErrNotClaimed
	}
	return err
}

// Finish stores the final state, progress, result and error of an operation,
// unless it was canceled or another process has claimed it.
func (tx *Tx) Finish(ctx context.Context, op Operation) error {
	return tx.db.exec(ctx, `
		UPDATE couchflow_operations SET state = $1, progress = $2, result = $3, error = $4, request = '', resume = '', updated_at = $5
		WHERE id = $6 AND process_id = $7 AND state = 'running'`,
		op.State, op.Progress, op.Result, op.Error, time.Now().UnixMilli(), op.ID, op.Process)
}

// Cancel cancels an operation, unless it has ended.
func (tx *Tx) Cancel(ctx context.Context, id string) error {
	return tx.db.exec(ctx, `
		UPDATE couchflow_operations SET state = 'canceled', error = '', request = '', resume = '', updated_at = $1
		WHERE id = $2 AND `+isUnfinished, time.Now().UnixMilli(), id)
}

// Operation returns the operation with the given ID, and whether there is one.
func (s *Store) Operation(ctx context.Context, id string) (Operation, bool, error) {
	operations, err := listOperations(ctx, s.db, `id = $1`, id)
	if len(operations) == 0 {
		return Operation{}, false, err
	}
	return operations[0], true, err
}

// Operations returns the latest operations of a job, or of all jobs if jobID is empty, newest first.
func (s *Store) Operations(ctx context.Context, jobID string, limit int) ([]Operation, error) {
	operations, err := listOperations(ctx, s.db, `$1 IN (job_id, '') ORDER BY created_at DESC, id LIMIT $2`, jobID, limit)
	if isMissing(err) {
		return nil, nil
	}
	return operations, err
}

// DeleteOperationsBefore deletes the operations that were last updated before a time, and their
// differences. That includes a queued operation whose job no process has.
func (s *Store) DeleteOperationsBefore(ctx context.Context, limit time.Time) error {
	if err := s.db.exec(ctx, `DELETE FROM couchflow_operations WHERE updated_at < $1`, limit.UnixMilli()); err != nil {
		return err
	}
	return s.db.exec(ctx, `DELETE FROM couchflow_differences WHERE operation_id NOT IN (SELECT id FROM couchflow_operations)`)
}

func listOperations(ctx context.Context, db database, condition string, args ...any) ([]Operation, error) {
	var operations []Operation
	scan := func(rows *sql.Rows) error {
		var op Operation
		var createdAt, updatedAt int64
		err := rows.Scan(&op.ID, &op.JobID, &op.Kind, &op.State, &op.Process, &op.Request, &op.Progress, &op.Result, &op.Error, &createdAt, &updatedAt)
		op.CreatedAt = time.UnixMilli(createdAt)
		op.UpdatedAt = time.UnixMilli(updatedAt)
		operations = append(operations, op)
		return err
	}
	err := db.query(ctx, scan, `
		SELECT id, job_id, kind, state, process_id, request, progress, result, error, created_at, updated_at
		FROM couchflow_operations WHERE `+condition, args...)
	return operations, err
}
