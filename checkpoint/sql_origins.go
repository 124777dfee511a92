package checkpoint

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/encoding/wire"
	"github.com/couchflow/couchflow/internal/state/statedb"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

const originTable = "couchflow_origins"

// originSchema has versions of its own, so that a job of one origin never needs its table.
func originSchema(namespace statedb.Namespace, checkpointTable string) statedb.Schema {
	table := namespace.Table(originTable)
	create := func(byteOrder string) string {
		return `CREATE TABLE IF NOT EXISTS ` + table + ` (
  job_id TEXT NOT NULL,
  origin TEXT COLLATE ` + byteOrder + ` NOT NULL,
  state TEXT NOT NULL,
  backlog BIGINT NOT NULL,
  checkpoint TEXT NOT NULL,
  PRIMARY KEY (job_id, origin)
);
CREATE INDEX IF NOT EXISTS couchflow_origins_by_state ON ` + table + ` (job_id, state, origin, backlog);`
	}
	return statedb.Schema{
		Name: "origin", Namespace: namespace, MainTable: originTable, Beside: namespace.Table(checkpointTable),
		Migrations: []statedb.Migration{{Postgres: create(`"C"`), SQLite: create("BINARY")}},
	}
}

var _ couchflow.OriginStore = (*SQL)(nil)

// OriginDDL is like [SQL.DDL], for the tables that a job of many origins needs besides.
func (s *SQL) OriginDDL() (string, error) { return s.originStore.DDL() }

// SaveWithOrigins implements [couchflow.OriginStore]. It writes up to 2,000 origins in each atomic step.
func (s *SQL) SaveWithOrigins(ctx context.Context, c couchflow.Checkpoint, origins []couchflow.OriginCheckpoint) error {
	if len(origins) == 0 {
		return s.Save(ctx, c)
	}
	record, err := encode(c, nil) // The statement checks the epoch.
	if err != nil {
		return s.store.Wrap(err)
	}
	rows, err := encodeOrigins(origins)
	if err != nil {
		return s.originStore.Wrap(err)
	}
	if err := s.store.Migrate(ctx); err != nil {
		return err
	}
	for chunk := range slices.Chunk(rows, originsPerWrite) {
		array, err := json.Marshal(chunk)
		if err != nil {
			return s.originStore.Wrap(couchflow.Fatal(err))
		}
		save := func() error { return s.saveRows(ctx, c, string(record), string(array)) }
		err = s.originStore.Write(ctx, save)
		if sqlerr.MissingTable(err) { // It is the table of checkpoints, then.
			err = s.store.Write(ctx, save)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// saveRows stores the record of c together with a JSON array of [originRow] values.
func (s *SQL) saveRows(ctx context.Context, c couchflow.Checkpoint, record, rows string) error {
	insert := `INSERT INTO ` + s.origins + ` (job_id, origin, state, backlog, checkpoint) `
	const orUpdate = ` ON CONFLICT (job_id, origin)
		DO UPDATE SET state = excluded.state, backlog = excluded.backlog, checkpoint = excluded.checkpoint`
	var err error
	if statedb.IsSQLite(s.db) {
		err = statedb.Transact(statedb.WithPurpose(ctx, statedb.ForState), s.db, nil, func(tx *sql.Tx) error {
			if err := tx.QueryRowContext(ctx, s.saveStatement()+` RETURNING 1`, c.Job, c.Epoch, record).Scan(new(int)); err != nil {
				return err
			}
			_, err := tx.ExecContext(ctx, insert+`
				SELECT value ->> 'job_id', value ->> 'origin', value ->> 'state', value ->> 'backlog', value ->> 'checkpoint'
				FROM json_each($1) WHERE TRUE`+orUpdate, rows)
			return err
		})
	} else {
		// This is one statement, since a frozen process could hold a transaction open. It locks
		// the job's row first, so it cannot overlap the save of a later run.
		err = s.store.QueryRow(ctx, `
			WITH saved AS (`+s.saveStatement()+` RETURNING 1),
			saved_origins AS (`+insert+`
				SELECT * FROM json_to_recordset($4::text::json) AS r (job_id text, origin text, state text, backlog bigint, checkpoint text)
				WHERE EXISTS (SELECT FROM saved)`+orUpdate+`)
			SELECT 1 FROM saved`, c.Job, c.Epoch, record, rows).Scan(new(int))
	}
	if errors.Is(err, sql.ErrNoRows) {
		return couchflow.ErrFenced
	}
	return err
}

// ListOrigins implements [couchflow.OriginStore].
func (s *SQL) ListOrigins(ctx context.Context, q couchflow.OriginQuery) (origins []couchflow.OriginCheckpoint, err error) {
	if !isText(q.Origin) || !isText(string(q.State)) {
		return nil, nil // No such origin can have been saved.
	}
	if !isText(q.After) {
		return nil, s.originStore.Wrap(couchflow.Fatal(fmt.Errorf("cannot list after %.200q, which is not the name of an origin", q.After)))
	}
	err = s.originStore.Use(ctx, func() error {
		origins, err = s.listOrigins(ctx, q)
		return err
	})
	return origins, err
}

func (s *SQL) listOrigins(ctx context.Context, q couchflow.OriginQuery) (origins []couchflow.OriginCheckpoint, err error) {
	query := "SELECT origin, checkpoint FROM " + s.origins + " WHERE job_id = $1"
	args := []any{q.Job}
	addClause := func(clause string, arg any) {
		args = append(args, arg)
		query += fmt.Sprintf(clause, len(args))
	}
	if q.Origin != "" {
		addClause(" AND origin = $%d", q.Origin)
	}
	if q.State != "" {
		addClause(" AND state = $%d", string(q.State))
	}
	if q.After != "" {
		addClause(" AND origin > $%d", q.After)
	}
	query += " ORDER BY origin"
	if q.Limit > 0 {
		addClause(" LIMIT $%d", q.Limit)
	}

	rows, err := s.originStore.Query(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		var name string
		var data []byte
		if err := rows.Scan(&name, &data); err != nil {
			return nil, err
		}
		origin, err := decodeOrigin(data)
		if err == nil && (origin.Job != q.Job || origin.Origin != name) {
			err = wire.Damaged(errors.New("the record has another job_id or origin than its row"))
		}
		if err != nil {
			return nil, fmt.Errorf("the origin %q: %w", name, err)
		}
		origins = append(origins, origin)
	}
	return origins, rows.Err()
}

// SummarizeOrigins implements [couchflow.OriginStore].
func (s *SQL) SummarizeOrigins(ctx context.Context, job string) (summary couchflow.OriginSummary, err error) {
	err = s.originStore.Use(ctx, func() error {
		rows, err := s.originStore.Query(ctx, `
			SELECT state, count(*), CAST(sum(backlog) AS BIGINT) FROM `+s.origins+` WHERE job_id = $1 GROUP BY state`, job)
		if err != nil {
			return err
		}
		defer func() { _ = rows.Close() }()
		for rows.Next() {
			var state couchflow.OriginState
			var count int
			var backlog int64
			if err := rows.Scan(&state, &count, &backlog); err != nil {
				return err
			}
			addToSummary(&summary, state, count, backlog)
		}
		return rows.Err()
	})
	return summary, err
}

// DeleteOrigins implements [couchflow.OriginStore].
func (s *SQL) DeleteOrigins(ctx context.Context, c couchflow.Checkpoint) error {
	isFenced := `EXISTS (SELECT 1 FROM ` + s.checkpoints + ` WHERE job_id = $1 AND epoch > $2)`
	deleteRows := func() error {
		_, err := s.store.Exec(ctx, `DELETE FROM `+s.origins+` WHERE job_id = $1 AND NOT `+isFenced, c.Job, c.Epoch)
		return err
	}
	checkFence := func() error {
		var wasFenced bool
		err := s.store.QueryRow(ctx, `SELECT `+isFenced, c.Job, c.Epoch).Scan(&wasFenced)
		if err == nil && wasFenced {
			return couchflow.ErrFenced
		}
		return err
	}
	// The first check creates the table of checkpoints, without which nothing would be deleted.
	if err := s.store.Write(ctx, checkFence); err != nil {
		return err
	}
	if err := s.originStore.Write(ctx, deleteRows); err != nil {
		return err
	}
	return s.store.Wrap(checkFence())
}
