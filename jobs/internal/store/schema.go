package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"maps"
	"slices"

	"github.com/couchflow/couchflow/internal/state/statedb"
)

// schema lists the migrations of the jobs tables. Append to it; never change a released migration.
var schema = statedb.Schema{Name: "jobs", MainTable: "couchflow_records", Migrations: []statedb.Migration{
	{Postgres: `CREATE TABLE IF NOT EXISTS couchflow_records (kind TEXT NOT NULL, id TEXT NOT NULL, record TEXT NOT NULL, PRIMARY KEY (kind, id))`},
	{
		// The constraint and the trigger make the first release's edits fail, since none would be read.
		Postgres: desiredStateTables + `;
			DROP TABLE IF EXISTS couchflow_calls, couchflow_replicas;
			ALTER TABLE couchflow_records ADD CONSTRAINT couchflow_was_upgraded
				CHECK (kind NOT IN (` + version1Kinds + `)) NOT VALID`,
		SQLite: desiredStateTables + `;
			CREATE TRIGGER couchflow_was_upgraded BEFORE INSERT ON couchflow_records WHEN NEW.kind IN (` + version1Kinds + `)
			BEGIN SELECT RAISE(ABORT, 'couchflow_was_upgraded: this state needs a later release'); END`,
		Func: moveVersion1Jobs,
	},
	{Postgres: `
		ALTER TABLE couchflow_operations ADD COLUMN resume TEXT NOT NULL DEFAULT '';
		CREATE TABLE couchflow_differences (
			operation_id TEXT NOT NULL,
			difference_key TEXT NOT NULL,
			document TEXT NOT NULL,
			kind TEXT NOT NULL,
			is_repaired BOOLEAN NOT NULL,
			PRIMARY KEY (operation_id, difference_key)
		)`,
	},
	{Postgres: `CREATE TABLE couchflow_failures (job_id TEXT PRIMARY KEY, error TEXT NOT NULL, failed_at BIGINT NOT NULL)`},
}}

const desiredStateTables = `
	CREATE TABLE couchflow_desired (
		id INTEGER PRIMARY KEY CHECK (id = 1),
		generation BIGINT NOT NULL,
		restart_generation BIGINT NOT NULL,
		is_offline BOOLEAN NOT NULL,
		needs_vacuum BOOLEAN NOT NULL
	);
	INSERT INTO couchflow_desired VALUES (1, 1, 0, FALSE, FALSE);
	CREATE TABLE couchflow_jobs (
		id TEXT PRIMARY KEY,
		name TEXT UNIQUE,
		record TEXT NOT NULL DEFAULT '',
		mode TEXT NOT NULL,
		restart_generation BIGINT NOT NULL DEFAULT 0
	);
	CREATE TABLE couchflow_processes (
		id TEXT PRIMARY KEY,
		expires_at DOUBLE PRECISION NOT NULL,
		report TEXT NOT NULL
	);
	CREATE TABLE couchflow_operations (
		id TEXT PRIMARY KEY,
		job_id TEXT NOT NULL,
		kind TEXT NOT NULL,
		state TEXT NOT NULL,
		process_id TEXT NOT NULL,
		request TEXT NOT NULL,
		progress TEXT NOT NULL DEFAULT '',
		result TEXT NOT NULL DEFAULT '',
		error TEXT NOT NULL DEFAULT '',
		created_at BIGINT NOT NULL,
		updated_at BIGINT NOT NULL
	)`

// version1Kinds are the kinds of records in which the first release kept the desired state.
const version1Kinds = `'job', 'stopped', 'new', 'offline'`

// readVersion1 reads the desired state from the records of the first release.
func readVersion1(ctx context.Context, db querier) (Desired, error) {
	desired := Desired{Jobs: map[string]Job{}}
	scan := func(rows *sql.Rows) error {
		var kind, id, record string
		if err := rows.Scan(&kind, &id, &record); err != nil {
			return err
		}
		job := desired.Job(id)
		switch kind {
		case "offline":
			desired.IsOffline = true
			return nil
		case "job":
			job.Record = record
		case "new":
			job.Mode = ModeNew
		case "stopped":
			job.Mode = ModeStopped
		}
		desired.Jobs[id] = job
		return nil
	}
	// In this order, "stopped" wins over "new".
	err := forEachRow(ctx, db, scan, `SELECT kind, id, record FROM couchflow_records WHERE kind IN (`+version1Kinds+`) ORDER BY kind`)
	return desired, err
}

// moveVersion1Jobs moves the desired state of the first release into its own tables.
func moveVersion1Jobs(ctx context.Context, tx *sql.Tx) error {
	desired, err := readVersion1(ctx, tx)
	if err != nil {
		return err
	}
	isTaken := map[string]bool{}
	for _, id := range slices.Sorted(maps.Keys(desired.Jobs)) { // In this order, the manager chooses which of two jobs keeps a name.
		job := desired.Jobs[id]
		// A damaged record moves as it is, without a name. So does the second job of one name,
		// which that release could create. The manager reports both, and they can be fixed.
		var record struct{ Body struct{ Name string } }
		_ = json.Unmarshal([]byte(job.Record), &record)
		name := sql.NullString{String: record.Body.Name, Valid: record.Body.Name != "" && !isTaken[record.Body.Name]}
		isTaken[name.String] = true
		_, err := tx.ExecContext(ctx, `INSERT INTO couchflow_jobs (id, name, record, mode) VALUES ($1, $2, $3, $4)`, id, name, job.Record, job.Mode)
		if err != nil {
			return err
		}
	}
	if _, err := tx.ExecContext(ctx, `UPDATE couchflow_desired SET is_offline = $1, needs_vacuum = TRUE`, desired.IsOffline); err != nil {
		return err
	}
	// The job records go, since they hold secrets in the clear. The flags stay, so
	// that a running replica of the first release does not start a stopped job.
	_, err = tx.ExecContext(ctx, `DELETE FROM couchflow_records WHERE kind = 'job'`)
	return err
}
