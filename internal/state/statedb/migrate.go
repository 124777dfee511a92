package statedb

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"

	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/database"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

// errAlreadyApplied rolls back a migration that another process applied first.
var errAlreadyApplied = errors.New("another process has applied the migration")

func (s *Store) versionTable() string {
	return s.schema.Namespace.Table("couchflow_" + s.schema.Name + "_migrations")
}

// grantVersionSQL lets every account that shares the store's tables read their version.
func (s *Store) grantVersionSQL() string { return "GRANT SELECT ON " + s.versionTable() + " TO PUBLIC" }

// versionQuery is used instead of goose's GetDBVersion, which creates the version table.
func (s *Store) versionQuery() string {
	return "SELECT coalesce(max(version_id), 0) FROM " + s.versionTable()
}

// version returns the database's version, which is 0 if there is no version table. It
// fails for a handle or a version that the store cannot use.
func (s *Store) version(ctx context.Context) (int, error) {
	if err := checkHandle(s.db); err != nil {
		return 0, err
	}
	if err := s.schema.Namespace.check(s.db); err != nil {
		return 0, err
	}
	var version int
	err := s.db.QueryRowContext(ctx, s.versionQuery()).Scan(&version)
	if err != nil && !sqlerr.MissingTable(err) {
		return 0, err
	}
	if latest := len(s.schema.Migrations); version > latest {
		return 0, couchflow.Fatal(fmt.Errorf("%s records version %d, but this program knows only up to %d; upgrade couchflow",
			s.versionTable(), version, latest))
	}
	return version, nil
}

// applyPending brings the database to the latest version.
func (s *Store) applyPending(ctx context.Context) error {
	dialect := database.DialectPostgres
	if IsSQLite(s.db) {
		dialect = database.DialectSQLite3
	}
	versions, err := database.NewStore(dialect, s.versionTable())
	if err != nil {
		return err
	}
	if err := s.createVersionTable(ctx, versions); err != nil {
		return err
	}
	var migrations []*goose.Migration
	for i := range s.schema.Migrations {
		up := func(ctx context.Context, tx *sql.Tx) error { return s.applyOnce(ctx, tx, i+1) }
		migrations = append(migrations, goose.NewGoMigration(int64(i+1), &goose.GoFunc{RunTx: up}, nil))
	}
	provider, err := goose.NewProvider(goose.DialectCustom, s.db, nil,
		// The wrapper hides TableExists, which looks only at the first schema of the search path.
		goose.WithStore(struct{ database.Store }{versions}),
		goose.WithGoMigrations(migrations...),
		goose.WithDisableGlobalRegistry(true),
	)
	if err != nil {
		return err
	}
	_, err = provider.Up(ctx)
	for errors.Is(err, errAlreadyApplied) {
		_, err = provider.Up(ctx)
	}
	if failure, ok := errors.AsType[*goose.PartialError](err); ok {
		return fmt.Errorf("migrate to version %d: %w", failure.Failed.Source.Version, failure.Err)
	}
	if err != nil {
		return err
	}
	_, err = s.version(ctx) // A later release may have migrated meanwhile.
	return err
}

// createVersionTable creates the version table if it is missing. goose would do so too, but
// it waits a second whenever that fails, as it does for all but one of a set of replicas.
func (s *Store) createVersionTable(ctx context.Context, versions database.Store) error {
	_, err := s.db.ExecContext(ctx, s.versionQuery())
	if !sqlerr.MissingTable(err) {
		return err
	}
	createErr := Transact(ctx, s.db, nil, func(tx *sql.Tx) error {
		if !IsSQLite(s.db) {
			if err := s.lock(ctx, tx); err != nil {
				return err
			}
		}
		if err := versions.CreateVersionTable(ctx, tx); err != nil {
			return err
		}
		if !IsSQLite(s.db) {
			if _, err := tx.ExecContext(ctx, s.grantVersionSQL()); err != nil {
				return err
			}
		}
		return versions.Insert(ctx, tx, database.InsertRequest{Version: 0})
	})
	// A failure does not matter if another process created the table.
	if _, err := s.db.ExecContext(ctx, s.versionQuery()); err == nil || createErr == nil {
		return err
	}
	return fmt.Errorf("create table %s: %w", s.versionTable(), createErr)
}

// lock makes tx the only migration that runs, until tx ends. It must be the first use of tx.
// goose's own locks do not fit: its session lock fails behind a pooler in transaction mode,
// and its table lock needs a second connection and outlives a killed process.
func (s *Store) lock(ctx context.Context, tx *sql.Tx) error {
	if IsSQLite(s.db) {
		// Any write takes the database's write lock.
		_, err := tx.ExecContext(ctx, "DELETE FROM "+s.versionTable()+" WHERE 1 = 0")
		return err
	}
	// READ COMMITTED shows what the previous holder of the lock did, the timeout frees the
	// lock of a frozen process, and the key is "couchflo" in ASCII.
	_, err := tx.ExecContext(ctx, `
		SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
		SET LOCAL idle_in_transaction_session_timeout = '60s';
		SELECT pg_advisory_xact_lock(x'636f756368666c6f'::bigint)`)
	if err != nil {
		return err
	}
	// The tables may be in a later schema of the search path. CREATE TABLE IF NOT EXISTS
	// would then hide them behind empty tables in the first.
	_, err = tx.ExecContext(ctx, `
		SELECT set_config('search_path', relnamespace::regnamespace || ',' || current_setting('search_path'), true)
		FROM pg_class WHERE oid = coalesce(to_regclass($1), to_regclass(nullif($2, '')), to_regclass(nullif($3, '')))`,
		s.versionTable(), s.mainTable(), s.schema.Beside)
	return err
}

// applyOnce runs the migration to version, unless another process did while tx waited for the lock.
func (s *Store) applyOnce(ctx context.Context, tx *sql.Tx, version int) error {
	if err := s.lock(ctx, tx); err != nil {
		return err
	}
	var current int
	if err := tx.QueryRowContext(ctx, s.versionQuery()).Scan(&current); err != nil {
		return err
	}
	if current >= version {
		return errAlreadyApplied
	}
	return s.run(ctx, tx, s.schema.Migrations[version-1])
}

func (s *Store) run(ctx context.Context, tx *sql.Tx, m Migration) error {
	if statements := m.statements(IsSQLite(s.db)); statements != "" {
		if _, err := tx.ExecContext(ctx, statements); err != nil {
			return err
		}
	}
	if m.Func == nil {
		return nil
	}
	return m.Func(ctx, tx)
}

// recreateTables migrates a database that was replaced by an empty or older one. A table
// that was dropped alone comes back only at version 1, whose migration is safe to repeat.
func (s *Store) recreateTables(ctx context.Context) error {
	if _, err := s.version(ctx); err != nil {
		return err
	}
	if err := s.applyPending(ctx); err != nil || len(s.schema.Migrations) > 1 {
		return err
	}
	return Transact(ctx, s.db, nil, func(tx *sql.Tx) error {
		if err := s.lock(ctx, tx); err != nil {
			return err
		}
		return s.run(ctx, tx, s.schema.Migrations[0])
	})
}

// worksUnversioned reports whether the store can be used although migrating failed with
// err. That is so if the account may not create tables, and those of the only version exist.
func (s *Store) worksUnversioned(ctx context.Context, err error) bool {
	if !sqlerr.PermissionDenied(err) || len(s.schema.Migrations) > 1 || s.schema.MainTable == "" {
		return false
	}
	// Any other failure of the probe shows again when the table is used.
	return !sqlerr.MissingTable(s.probeMainTable(ctx))
}

// withGrantHint adds the remedy to err, if PostgreSQL refused a migration for lack of a right.
func (s *Store) withGrantHint(ctx context.Context, err error) error {
	if !sqlerr.PermissionDenied(err) {
		return err
	}
	return fmt.Errorf("%w; %s", err, s.grantHint(ctx))
}

// grantHint says how an account that may not create the tables can get them.
func (s *Store) grantHint(ctx context.Context) string {
	schema := "<schema>"
	account := "<account>"
	// If this query fails, the placeholders stay.
	_ = s.db.QueryRowContext(ctx, `SELECT quote_ident(coalesce(nullif($1, ''), current_schema())), quote_ident(current_user)`,
		string(s.schema.Namespace)).Scan(&schema, &account)

	alternative := "start once with an account that has those rights"
	if first := s.schema.Migrations[0]; len(s.schema.Migrations) == 1 && first.Func == nil {
		oneLine := strings.NewReplacer("(\n  ", "(", "\n)", ")", "\n  ", " ", "\n", " ").Replace(first.Postgres)
		alternative = "have another account run `" + oneLine + "`"
	}
	return fmt.Sprintf("run `GRANT CREATE ON SCHEMA %s TO %s` and make that account the owner of the couchflow_ tables, "+
		"or %s and then grant SELECT, INSERT, UPDATE and DELETE on the new tables", schema, account, alternative)
}
