// Package store keeps the state of package jobs in SQLite or PostgreSQL: the desired state
// of each job, the saved inputs and outputs, the operations, and the reports of the live
// processes. That database is the only channel between the processes.
package store

import (
	"cmp"
	"context"
	"database/sql"

	"github.com/couchflow/couchflow/internal/state/statedb"
)

// Config says where a [Store] keeps its state.
type Config struct {
	// DB serves requests.
	DB *sql.DB
	// CoordinationDB serves the reconciler and the leases. The default is DB.
	CoordinationDB *sql.DB
	// Keys is the list of encryption keys, in the form of [KeyVariable]. It may be empty.
	Keys string
	// MaskSecrets returns a document without its secrets, and whether it had any.
	MaskSecrets func(document []byte) (masked []byte, hasSecrets bool)
}

// A Store reads and writes the state. It is safe for concurrent use.
type Store struct {
	db           database
	coordination database
	isSQLite     bool
	codec        *codec
	locks        fileLocks
}

// New returns a store. It does no I/O.
func New(cfg Config) (*Store, error) {
	codec, err := newCodec(cfg.Keys, cfg.MaskSecrets)
	if err != nil {
		return nil, err
	}
	return &Store{
		db:           newDatabase(cfg.DB),
		coordination: newDatabase(cmp.Or(cfg.CoordinationDB, cfg.DB)),
		isSQLite:     statedb.IsSQLite(cfg.DB),
		codec:        codec,
	}, nil
}

// IsSQLite reports whether the state is in SQLite, and so on one machine.
func (s *Store) IsSQLite() bool { return s.isSQLite }

// Open migrates the tables, unless ctx is that of a dry run. Call it before any other I/O.
func (s *Store) Open(ctx context.Context) error {
	if err := s.db.tables.Migrate(ctx); err != nil {
		return err
	}
	if !s.isSQLite {
		return nil
	}
	var path string // It stays empty for a database in memory.
	err := s.db.query(ctx, into(&path), `SELECT file FROM pragma_database_list WHERE name = 'main'`)
	if isMissing(err) { // A dry run has not created the file.
		return nil
	}
	if err != nil {
		return err
	}
	s.codec.useKeyFileBeside(path)
	s.locks.useDirectoryBeside(path)
	return nil
}

// IsMigrated reports whether Open has found or made the tables up to date. In a dry run it may have done neither.
func (s *Store) IsMigrated() bool { return s.db.tables.IsCurrent() }

// Size returns the bytes of a SQLite database, or in PostgreSQL the bytes of the state tables.
func (s *Store) Size(ctx context.Context) (int64, error) {
	query := `
		SELECT coalesce(sum(pg_total_relation_size(to_regclass('couchflow_' || name))), 0)::bigint
		FROM unnest(ARRAY['jobs', 'records', 'operations', 'differences', 'checkpoints', 'dead_letters']) AS name`
	if s.isSQLite {
		query = `SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()`
	}
	var size int64
	err := s.db.query(ctx, into(&size), query)
	return size, err
}

// A Tx is one change of the desired state. Changes run one at a time, across all processes.
type Tx struct {
	db         database
	codec      *codec
	generation int64
	now        string // see [Store.now]
}

// Update runs change in a transaction, and returns the generation that the change created.
func (s *Store) Update(ctx context.Context, change func(*Tx) error) (int64, error) {
	// The database's errors are wrapped once the connection is back in the pool, since wrapping
	// the error of a standby ends the pool's connections. The errors of change stay as they are.
	var sqlErr, changeErr error
	keep := func(err error) error {
		sqlErr = cmp.Or(sqlErr, err)
		return err
	}
	tx := &Tx{codec: s.codec, now: s.now()}
	err := statedb.Transact(ctx, s.db.pool, nil, func(sqlTx *sql.Tx) error {
		tx.db = database{querier: sqlTx, wrap: keep}
		if !s.isSQLite { // A process that freezes here must not keep the lock from the others.
			if err := tx.db.exec(ctx, `SET LOCAL idle_in_transaction_session_timeout = '5s'`); err != nil {
				return err
			}
		}
		// This statement also takes the lock that puts changes in order.
		err := tx.db.query(ctx, into(&tx.generation), `UPDATE couchflow_desired SET generation = generation + 1 RETURNING generation`)
		if err != nil {
			return err
		}
		changeErr = change(tx)
		return changeErr
	})
	if changeErr != nil && sqlErr == nil {
		return 0, changeErr
	}
	return tx.generation, s.db.wrap(err)
}
