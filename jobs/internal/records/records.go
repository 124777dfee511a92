// Package records keeps what the API was told, in the table couchflow_records of a
// PostgreSQL or SQLite database.
package records

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/couchflow/couchflow/internal/encoding/wire"
	"github.com/couchflow/couchflow/internal/state/sqltable"
	"github.com/couchflow/couchflow/internal/tables/sqlerr"
)

const formatVersion = 1

// stored is a record's text.
type stored struct {
	Version int             `json:"version"`
	Body    json.RawMessage `json:"body"`
}

// A Record has either its body, or the reason that it cannot be read.
type Record struct {
	Kind, ID string
	Body     json.RawMessage
	Err      error
}

// A Store has records of several kinds, each with its own ids.
type Store struct{ table sqltable.Table }

// New does no I/O. The table is created when it is first written to.
func New(db *sql.DB) *Store {
	return &Store{sqltable.Table{
		DB: db, Owner: "jobs", Name: "couchflow_records",
		Columns: "kind TEXT NOT NULL, id TEXT NOT NULL, record TEXT NOT NULL, PRIMARY KEY (kind, id)",
	}}
}

// List returns those of some kinds as they are at one moment, in the order of their ids.
func (s *Store) List(ctx context.Context, kinds ...string) ([]Record, error) {
	args, marks := make([]any, len(kinds)), make([]string, len(kinds))
	for i, kind := range kinds {
		args[i], marks[i] = kind, fmt.Sprint("$", i+1)
	}
	return s.query(ctx, "kind IN ("+strings.Join(marks, ", ")+") ORDER BY id", args...)
}

// Get returns one, which has neither a body nor an error if it is not there.
func (s *Store) Get(ctx context.Context, kind, id string) (Record, error) {
	list, err := s.query(ctx, "kind = $1 AND id = $2", kind, id)
	return append(list, Record{ID: id})[0], err
}

func (s *Store) query(ctx context.Context, condition string, args ...any) (list []Record, err error) {
	rows, err := s.table.DB.QueryContext(ctx, "SELECT kind, id, record FROM couchflow_records WHERE "+condition, args...)
	if sqlerr.MissingTable(err) {
		return nil, nil
	} else if err != nil {
		return nil, s.table.Wrap(err)
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		var kind, id, text string
		if err := rows.Scan(&kind, &id, &text); err != nil {
			return nil, s.table.Wrap(err)
		}
		var record stored
		if err := wire.DecodeRecord([]byte(text), formatVersion, &record); err != nil {
			list = append(list, Record{Kind: kind, ID: id, Err: s.table.Wrap(fmt.Errorf("%s %q: %w", kind, id, err))})
		} else {
			list = append(list, Record{Kind: kind, ID: id, Body: record.Body})
		}
	}
	return list, s.table.Wrap(rows.Err())
}

// Write puts the records that have a body and deletes the others, all or none.
func (s *Store) Write(ctx context.Context, kind string, changes ...Record) error {
	return s.table.Write(ctx, func() error {
		return sqltable.Transact(ctx, s.table.DB, nil, func(tx *sql.Tx) error {
			for _, r := range changes {
				if err := write(ctx, tx, kind, r); err != nil {
					return err
				}
			}
			return nil
		})
	})
}

// Replace writes a record only if its body is still the old one.
func (s *Store) Replace(ctx context.Context, kind string, old json.RawMessage, r Record) (isDone bool, _ error) {
	was, wasErr := wire.EncodeRecord(stored{formatVersion, old})
	text, err := wire.EncodeRecord(stored{formatVersion, r.Body})
	if err = cmp.Or(wasErr, err); err != nil {
		return false, err
	}
	result, err := s.table.DB.ExecContext(ctx, `UPDATE couchflow_records SET record = $1 WHERE kind = $2 AND id = $3 AND record = $4`, string(text), kind, r.ID, string(was))
	if err != nil {
		return false, s.table.Wrap(err)
	}
	rows, err := result.RowsAffected()
	return rows == 1, s.table.Wrap(err)
}

func write(ctx context.Context, tx *sql.Tx, kind string, r Record) error {
	if r.Body == nil {
		_, err := tx.ExecContext(ctx, `DELETE FROM couchflow_records WHERE kind = $1 AND id = $2`, kind, r.ID)
		return err
	}
	text, err := wire.EncodeRecord(stored{formatVersion, r.Body})
	if err == nil {
		_, err = tx.ExecContext(ctx, `
			INSERT INTO couchflow_records (kind, id, record) VALUES ($1, $2, $3)
			ON CONFLICT (kind, id) DO UPDATE SET record = excluded.record`, kind, r.ID, string(text))
	}
	return err
}

// Exposed returns the path of a SQLite file that other users can read, or else nothing.
func (s *Store) Exposed(ctx context.Context) (path string) {
	if !sqltable.IsSQLite(s.table.DB) || runtime.GOOS == "windows" {
		return ""
	}
	_ = s.table.DB.QueryRowContext(ctx, `SELECT file FROM pragma_database_list WHERE name = 'main'`).Scan(&path) // Then there is no path.
	if info, err := os.Stat(path); err != nil || info.Mode().Perm()&0o004 == 0 {
		return ""
	}
	for inner, folder := path, filepath.Dir(path); folder != inner; inner, folder = folder, filepath.Dir(folder) {
		if info, err := os.Stat(folder); err == nil && info.Mode().Perm()&0o001 == 0 {
			return ""
		}
	}
	return path
}

// Size returns the bytes of a SQLite database, or in PostgreSQL those of our tables.
func (s *Store) Size(ctx context.Context) (bytes int64, _ error) {
	query := `SELECT coalesce(sum(pg_total_relation_size(to_regclass(name))), 0)::bigint
		FROM unnest(ARRAY['couchflow_records', 'couchflow_checkpoints', 'couchflow_dead_letters']) AS name`
	if sqltable.IsSQLite(s.table.DB) {
		query = `SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()`
	}
	err := s.table.DB.QueryRowContext(ctx, query).Scan(&bytes)
	return bytes, s.table.Wrap(err)
}
