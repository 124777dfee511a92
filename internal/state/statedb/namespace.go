package statedb

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// A Namespace is the name of a PostgreSQL schema. If it is empty, the search path decides.
type Namespace string

// Table returns the name of a table as it goes into a statement.
func (n Namespace) Table(name string) string {
	if n == "" {
		return name
	}
	return `"` + strings.ReplaceAll(string(n), `"`, `""`) + `".` + name
}

// check fails for a name that the database cannot have. db may be nil.
func (n Namespace) check(db *sql.DB) error {
	const maxBytes = 63 // The server would truncate a longer name.
	switch name := string(n); {
	case name != "" && db != nil && IsSQLite(db):
		return couchflow.Fatal(errors.New("InSchema needs PostgreSQL, since SQLite has no schemas"))
	case len(name) > maxBytes || strings.ContainsRune(name, 0) || !utf8.ValidString(name):
		return couchflow.Fatal(fmt.Errorf("the schema name %q is longer than %d bytes, holds NUL or is not UTF-8", name, maxBytes))
	}
	return nil
}

// checkMayCreate fails unless the account may create the store's tables in PostgreSQL.
func (s *Store) checkMayCreate(ctx context.Context) error {
	var mayCreate bool
	err := s.QueryRow(ctx, `SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = coalesce(nullif($1, ''), current_schema())`,
		string(s.schema.Namespace)).Scan(&mayCreate)
	switch {
	case errors.Is(err, sql.ErrNoRows) && s.schema.Namespace != "":
		return couchflow.Fatal(fmt.Errorf("the schema %q does not exist", s.schema.Namespace))
	case errors.Is(err, sql.ErrNoRows):
		return couchflow.Fatal(errors.New("the search path has no schema that the account may use"))
	case err != nil || mayCreate:
		return err
	}
	return couchflow.Fatal(fmt.Errorf("the table %s is missing, and the account may not create it; %s", s.mainTable(), s.grantHint(ctx)))
}

// A namesake is a table in another PostgreSQL schema that has the name of the store's main table.
type namesake struct {
	table                      string
	isOnSearchPath, isReadable bool
}

// namesakes returns the first of those tables, beginning with the search path. A database
// with a schema for each tenant can have thousands.
func (s *Store) namesakes(ctx context.Context) (found []namesake, err error) {
	rows, err := s.Query(ctx, `
		SELECT format('%I.%I', nspname, relname), nspname = ANY (current_schemas(false)),
			has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
		FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
		WHERE relname = $1 AND relkind IN ('r', 'p') AND c.oid IS DISTINCT FROM to_regclass($2)
		ORDER BY 2 DESC, 1 LIMIT 20`, s.schema.MainTable, s.mainTable())
	if err != nil {
		return nil, err
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		var n namesake
		if err := rows.Scan(&n.table, &n.isOnSearchPath, &n.isReadable); err != nil {
			return nil, err
		}
		found = append(found, n)
	}
	return found, rows.Err()
}

func (s *Store) hasJob(ctx context.Context, table, job string) (has bool, err error) {
	err = s.QueryRow(ctx, "SELECT EXISTS (SELECT FROM "+table+" WHERE job_id = $1)", job).Scan(&has)
	if sqlerr.MissingTable(err) {
		return false, nil
	}
	return has, err
}

// CheckLeftBehind looks for rows of the calling job in other PostgreSQL schemas. The main table
// must have the column job_id.
//
// It fails if the store has a namespace, and the job has rows where it kept them without one.
// Rows in any other schema could be another tenant's, so it only logs those, and only if the
// store has no rows of the job. In that case it also returns the tables that it may not read.
func (s *Store) CheckLeftBehind(ctx context.Context) (unreadable []string, err error) {
	env := couchflow.EnvFrom(ctx)
	if env.Job == "" || IsSQLite(s.db) {
		return nil, nil
	}
	namesakes, err := s.namesakes(ctx)
	if err != nil || len(namesakes) == 0 {
		return nil, s.Wrap(err)
	}
	isKnownHere, err := s.hasJob(ctx, s.mainTable(), env.Job)
	if err != nil {
		return nil, s.Wrap(err)
	}
	for _, other := range namesakes {
		isFormerTable := other.isOnSearchPath && s.schema.Namespace != ""
		if !other.isReadable && !isKnownHere {
			unreadable = append(unreadable, other.table)
		}
		if !other.isReadable || isKnownHere && !isFormerTable {
			continue
		}
		hasJob, err := s.hasJob(ctx, other.table, env.Job)
		switch {
		case err != nil:
			return nil, s.Wrap(err)
		case hasJob && isFormerTable:
			return nil, s.Wrap(couchflow.Fatal(fmt.Errorf("the job has rows in %s, which it would no longer see; "+
				"if they are another job's, give this job another id; otherwise stop the job everywhere, and once %s exists, run: %s",
				other.table, s.mainTable(), s.moveSQL(other.table, env))))
		case hasJob:
			env.Logger.WarnContext(ctx, "another schema has state for this job id, which is not used",
				"table", other.table, "statement_to_move_it", s.moveSQL(other.table, env))
		}
	}
	return unreadable, nil
}

// moveSQL returns a statement for a person to run. It moves the rows of a job, and of its parts, into the main table.
func (s *Store) moveSQL(from string, env couchflow.Env) string {
	job := "'" + strings.ReplaceAll(env.Job, "'", "''") + "'"
	condition := "job_id = " + job
	if env.ManyOrigins {
		condition += " OR regexp_replace(job_id, '@[0-9]+$', '') = " + job // See couchflow.PartName.
	}
	return fmt.Sprintf("WITH moved AS (DELETE FROM %s WHERE %s RETURNING *) INSERT INTO %s SELECT * FROM moved ON CONFLICT DO NOTHING",
		from, condition, s.mainTable())
}
