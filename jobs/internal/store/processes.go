package store

import (
	"context"
	"database/sql"
	"time"
)

// now returns the SQL for the database's clock, in seconds since 1970.
func (s *Store) now() string {
	if s.isSQLite {
		return `((julianday('now') - 2440587.5) * 86400)`
	}
	return `extract(epoch FROM clock_timestamp())::float8`
}

// Publish stores a process's report. The process counts as live for the given time.
func (s *Store) Publish(ctx context.Context, process, report string, lifetime time.Duration) error {
	return s.coordination.exec(ctx, `
		INSERT INTO couchflow_processes (id, expires_at, report) VALUES ($1, `+s.now()+` + $2, $3)
		ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, report = excluded.report`, process, lifetime.Seconds(), report)
}

// Reports returns the reports of the live processes, by ID, except the given process's own.
func (s *Store) Reports(ctx context.Context, except string) (map[string]string, error) {
	reports := map[string]string{}
	scan := func(rows *sql.Rows) error {
		var id, report string
		err := rows.Scan(&id, &report)
		if !s.hasDied(id) {
			reports[id] = report
		}
		return err
	}
	err := s.coordination.query(ctx, scan, `SELECT id, report FROM couchflow_processes WHERE id <> $1 AND expires_at > `+s.now(), except)
	if isMissing(err) {
		return nil, nil
	}
	return reports, err
}

// hasDied reports whether a process is known to be dead before its report expires, which takes a SQLite state.
func (s *Store) hasDied(process string) bool {
	return s.isSQLite && s.locks.isFree(processLock(process))
}

func processLock(process string) string { return "process " + process }

// Unpublish deletes a process's report.
func (s *Store) Unpublish(ctx context.Context, process string) error {
	return s.coordination.exec(ctx, `DELETE FROM couchflow_processes WHERE id = $1`, process)
}

// LockProcess shows the other processes on a SQLite state that this one is alive, until
// unlock is called or the process dies. On PostgreSQL it does nothing.
func (s *Store) LockProcess(process string) (unlock func(), err error) {
	if !s.isSQLite {
		return func() {}, nil
	}
	return s.locks.lockAndRemove(processLock(process))
}

// RemoveDeadProcesses deletes the reports that have expired. On SQLite it also deletes the
// reports of processes whose lock is free, so that a restart after a crash waits for nothing.
func (s *Store) RemoveDeadProcesses(ctx context.Context, self string) error {
	if !s.isSQLite {
		return s.coordination.exec(ctx, `DELETE FROM couchflow_processes WHERE expires_at <= `+s.now())
	}
	var others []string
	scan := func(rows *sql.Rows) error {
		var id string
		err := rows.Scan(&id)
		others = append(others, id)
		return err
	}
	if err := s.coordination.query(ctx, scan, `SELECT id FROM couchflow_processes WHERE id <> $1`, self); err != nil {
		return err
	}
	for _, other := range others {
		if !s.hasDied(other) {
			continue
		}
		s.locks.remove(processLock(other))
		if err := s.Unpublish(ctx, other); err != nil {
			return err
		}
	}
	return nil
}
