package store

import (
	"context"
	"database/sql"
	"errors"
)

// A Mode says whether a job should run.
type Mode string

// The modes of a job. A job without a row is started.
const (
	// ModeNew is the mode of a job document that has never been started.
	ModeNew     Mode = "new"
	ModeStarted Mode = "started"
	ModeStopped Mode = "stopped"
	// ModeKilled is like ModeStopped, but the job's run must skip its drain.
	ModeKilled Mode = "killed"
)

// IsStopped reports whether an operator has stopped or killed the job.
func (m Mode) IsStopped() bool { return m == ModeStopped || m == ModeKilled }

// Desired is the state that all processes work towards.
type Desired struct {
	// Generation rises with each change.
	Generation int64
	// RestartGeneration is the generation of the last request to restart all jobs.
	RestartGeneration int64
	IsOffline         bool
	Jobs              map[string]Job
	// Operations are the queued and running operations, oldest first.
	Operations []Operation
}

// A Job is the desired state of one job.
type Job struct {
	// Record is the stored form of the job's document, which [Store.JobDocument] decodes.
	// It is empty for a job from code or from a config file.
	Record string
	Mode   Mode
	// RestartGeneration is the generation of the last request to restart this job.
	RestartGeneration int64
}

// Job returns the desired state of the job with the given ID.
func (d Desired) Job(id string) Job {
	if job, ok := d.Jobs[id]; ok {
		return job
	}
	return Job{Mode: ModeStarted}
}

var (
	// ErrNameTaken reports that another job document has the name.
	ErrNameTaken = errors.New("another job has that name")
	// ErrChanged reports that a job was changed or deleted after it was read.
	ErrChanged = errors.New("the job was changed or deleted by another request; read it again")
)

// Generation returns the generation of the desired state, with one small query.
// If the database has been replaced by an empty one, it creates the tables again.
func (s *Store) Generation(ctx context.Context) (int64, error) {
	var generation int64
	err := s.coordination.tables.Write(ctx, func() error {
		return forEachRow(ctx, s.coordination.querier, into(&generation), `SELECT generation FROM couchflow_desired`)
	})
	return generation, err
}

// Desired reads the desired state. The jobs may be newer than the generation, but never older.
func (s *Store) Desired(ctx context.Context) (Desired, error) {
	desired := Desired{Jobs: map[string]Job{}}
	err := s.coordination.query(ctx, into(&desired.Generation, &desired.RestartGeneration, &desired.IsOffline),
		`SELECT generation, restart_generation, is_offline FROM couchflow_desired`)
	if err != nil {
		return Desired{}, err
	}
	scan := func(rows *sql.Rows) error {
		var id string
		var job Job
		err := rows.Scan(&id, &job.Record, &job.Mode, &job.RestartGeneration)
		desired.Jobs[id] = job
		return err
	}
	if err := s.coordination.query(ctx, scan, `SELECT id, record, mode, restart_generation FROM couchflow_jobs`); err != nil {
		return Desired{}, err
	}
	desired.Operations, err = listOperations(ctx, s.coordination, isUnfinished+` ORDER BY created_at, id`)
	return desired, err
}

// DesiredInDryRun is [Store.Desired] for a database that may not have been migrated or created yet.
func (s *Store) DesiredInDryRun(ctx context.Context) (Desired, error) {
	desired, err := s.Desired(ctx)
	if !isMissing(err) {
		return desired, err
	}
	desired, err = readVersion1(ctx, s.db.querier)
	if isMissing(err) {
		return Desired{}, nil
	}
	return desired, s.db.wrap(err)
}

// JobDocument decodes the record of the job with the given ID.
func (s *Store) JobDocument(id string, job Job) Record {
	return s.codec.decode(jobKind, id, job.Record)
}

// SetMode starts, stops or kills a job.
func (tx *Tx) SetMode(ctx context.Context, id string, mode Mode) error {
	return tx.db.exec(ctx, `
		INSERT INTO couchflow_jobs (id, mode) VALUES ($1, $2)
		ON CONFLICT (id) DO UPDATE SET mode = excluded.mode`, id, mode)
}

// Restart asks for a new run of a job, and starts the job if it is new. A stopped job stays stopped.
func (tx *Tx) Restart(ctx context.Context, id string) error {
	return tx.db.exec(ctx, `
		INSERT INTO couchflow_jobs (id, mode, restart_generation) VALUES ($1, 'started', $2)
		ON CONFLICT (id) DO UPDATE SET restart_generation = excluded.restart_generation,
			mode = CASE couchflow_jobs.mode WHEN 'new' THEN 'started' ELSE couchflow_jobs.mode END`, id, tx.generation)
}

// RestartAll asks for a new run of every job that should run.
func (tx *Tx) RestartAll(ctx context.Context) error {
	return tx.db.exec(ctx, `UPDATE couchflow_desired SET restart_generation = generation`)
}

// StartNewJobs starts the job documents that have never been started.
func (tx *Tx) StartNewJobs(ctx context.Context) error {
	return tx.db.exec(ctx, `UPDATE couchflow_jobs SET mode = 'started' WHERE mode = 'new'`)
}

// SetOffline stops all jobs, or lets them run again.
func (tx *Tx) SetOffline(ctx context.Context, isOffline bool) error {
	return tx.db.exec(ctx, `UPDATE couchflow_desired SET is_offline = $1`, isOffline)
}

// SaveJob stores a job's document in place of oldRecord, which is empty for a new job.
// It returns [ErrNameTaken], [ErrChanged] or [ErrNoKey] if it refuses.
func (tx *Tx) SaveJob(ctx context.Context, id, name string, document []byte, oldRecord string) error {
	// The unique constraint would refuse the name too, but with an error that depends on the driver.
	var otherID string
	if err := tx.db.query(ctx, into(&otherID), `SELECT id FROM couchflow_jobs WHERE name = $1 AND id <> $2`, name, id); err != nil {
		return err
	}
	if otherID != "" {
		return ErrNameTaken
	}
	record, err := tx.codec.encode(jobKind, id, document)
	if err != nil {
		return err
	}
	if oldRecord == "" {
		return tx.db.exec(ctx, `INSERT INTO couchflow_jobs (id, name, record, mode) VALUES ($1, $2, $3, 'new')`, id, name, record)
	}
	return tx.changeJob(ctx, `UPDATE couchflow_jobs SET name = $1, record = $2 WHERE id = $3 AND record = $4`, name, record, id, oldRecord)
}

// DeleteJob deletes a stopped job, its operations and its failure. It returns [ErrChanged] if the job is not stopped.
func (tx *Tx) DeleteJob(ctx context.Context, id string) error {
	if err := tx.changeJob(ctx, `DELETE FROM couchflow_jobs WHERE id = $1 AND mode IN ('stopped', 'killed')`, id); err != nil {
		return err
	}
	if err := deleteFailures(ctx, tx.db, id); err != nil {
		return err
	}
	err := tx.db.exec(ctx, `DELETE FROM couchflow_differences WHERE operation_id IN (SELECT id FROM couchflow_operations WHERE job_id = $1)`, id)
	if err != nil {
		return err
	}
	return tx.db.exec(ctx, `DELETE FROM couchflow_operations WHERE job_id = $1`, id)
}

// changeJob runs a statement, and returns [ErrChanged] if it matches no row.
func (tx *Tx) changeJob(ctx context.Context, statement string, args ...any) error {
	hasMatched, err := tx.db.execAny(ctx, statement, args...)
	if err == nil && !hasMatched {
		return ErrChanged
	}
	return err
}
