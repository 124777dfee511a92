package dlq

import (
	"context"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/state/statedb"
)

// originIndex finds the dead letters of one origin. The table has no column for the origin, so the
// index is on an expression. It is not part of any migration: only a job of many origins creates
// it, and every query works without it.
const originIndex = "couchflow_dead_letters_by_origin"

// originOf returns the expression for the origin in the text of a record, as a JSON string. The two
// names that surround the origin cannot occur earlier, since a JSON string has its quotes escaped.
// The JSON functions would fail on some ids, such as those with NUL.
func (s *SQL) originOf(record string) string {
	if !statedb.IsSQLite(s.db) {
		return `split_part(split_part(` + record + `, ',"doc_id":', 1), ',"origin":', 2)`
	}
	return `substr(substr(` + record + `, 1, instr(` + record + `, ',"doc_id":') - 1), instr(` + record + `, ',"origin":') + 10)`
}

// indexedOriginOf is like originOf, but short enough for an index.
func (s *SQL) indexedOriginOf(record string) string {
	return `substr(` + s.originOf(record) + `, 1, 250)`
}

// sameOrigin returns the condition that a row has the same origin as a record.
func (s *SQL) sameOrigin(record string) string {
	return s.indexedOriginOf("summary") + " = " + s.indexedOriginOf(record) + " AND " + s.originOf("summary") + " = " + s.originOf(record)
}

// indexOrigins creates originIndex if it is missing. A failure costs only speed, so it is logged.
func (s *SQL) indexOrigins(ctx context.Context) {
	// On PostgreSQL even IF NOT EXISTS needs the table's owner, and waits for a lock.
	exists := func() (found bool) {
		if !statedb.IsSQLite(s.db) {
			_ = s.store.QueryRow(ctx, `SELECT to_regclass($1) IS NOT NULL`, s.namespace.Table(originIndex)).Scan(&found) // If not, CREATE tells.
		}
		return found
	}
	if exists() {
		return
	}
	statement := `CREATE INDEX IF NOT EXISTS ` + originIndex + ` ON ` + s.letters + ` (job_id, ` + s.indexedOriginOf("summary") + `, doc_key)`
	if _, err := s.store.Exec(ctx, statement); err != nil && !exists() {
		couchflow.EnvFrom(ctx).Logger.WarnContext(ctx, "could not index the dead letters by origin, so listing those of one origin reads all of the job's",
			"error", s.store.Wrap(err), "statement_for_the_owner", statement)
	}
}
